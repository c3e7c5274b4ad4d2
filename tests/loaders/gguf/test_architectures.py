"""The architectures that have no file from llama.cpp's converter, against transformers on their folders."""

import pytest

from tests.gguf_writer import from_folder
from tests.loaders.families.models import assert_runs_natively, transformers_logits
from tests.tiny_models import build_model

pytestmark = pytest.mark.slow

EXPERTS = {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 64}
SPARSE = {**EXPERTS, "leading_dense_block_count": 1, "expert_gating_func": 2}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 16.0,
    "original_max_position_embeddings": 32,
    "mscale": 1.0,
    "mscale_all_dim": 0.5,
    "llama_4_scaling_beta": 0.3,
}
YARN_KEYS = {"rope.scaling.type": "yarn", "rope.scaling.factor": 16.0}
YARN_KEYS |= {"rope.scaling.original_context_length": 32}
# A folder's type and config, and the settings that the converter writes for it.
MODELS = {
    "smollm3": ("smollm3", {"num_hidden_layers": 4, "no_rope_layer_interval": 4}, {}),
    "smollm3-listed": ("smollm3", {}, {"attention.rope_pattern": [True, False]}),
    "mistral3": (
        "ministral3",
        {"rope_parameters": YARN},
        YARN_KEYS | {"rope.scaling.yarn_log_multiplier": 0.5, "attention.temperature_scale": 0.3},
    ),
    "mistral3-ollama": (
        "ministral3",
        {"rope_parameters": YARN | {"beta_fast": 2.0}},
        YARN_KEYS
        | {"rope.scaling.mscale_all_dim": 0.5, "rope.scaling_beta": 0.3, "rope.scaling.beta_fast": 2.0},
    ),
    "glm4": ("glm4", {}, {}),
    "glm4moe": (
        "glm4_moe",
        {"use_qk_norm": True, "attention_bias": True, "routed_scaling_factor": 2.5, "n_group": 2},
        SPARSE
        | {"expert_shared_count": 1, "expert_weights_scale": 2.5, "expert_weights_norm": True}
        | {"expert_group_count": 2, "expert_group_used_count": 1},
    ),
    "lfm2moe": ("lfm2_moe", {}, SPARSE | {"attention.head_count_kv": [0, 2], "shortconv.l_cache": 3}),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_file_gives_its_folders_logits(tmp_path, path, caplog, name):
    model_type, config, settings = MODELS[name]
    folder = build_model(tmp_path / "folder", model_type, **config)
    contents = from_folder(folder)
    architecture = contents.metadata["general.architecture"]
    contents.metadata |= {f"{architecture}.{key}": value for key, value in settings.items()}
    assert_runs_natively(contents.write(path), transformers_logits(folder))
    assert "not applied" not in caplog.text


def test_glm4s_pairs_are_put_back_in_the_decoder_of_a_picture_model(tmp_path, path):
    folder = build_model(tmp_path / "folder", "glm4")
    contents = from_folder(folder, "F32")
    contents.metadata["glm4.rope.dimension_sections"] = [2, 3, 3, 0]
    stored_order = [*range(0, 16, 2), *range(1, 16, 2), *range(16, 32)]
    for name, tensor in contents.tensors.items():
        if ".attn_q." in name or ".attn_k." in name:
            values = tensor if name.endswith("bias") else tensor.data
            contents.tensors[name] = values.reshape(len(values) // 32, 32, -1)[:, stored_order].reshape(
                values.shape
            )
    assert_runs_natively(contents.write(path), transformers_logits(folder))
