"""The families and settings that the manifest has no case of, against transformers on tiny random models."""

import copy
import logging

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from halfbyte.kernels.batch import Batch, Span
from tests.loaders.families.models import TOKENS, assert_runs_natively, transformers_logits
from tests.tiny_models import (
    DEFAULTS,
    GEMMA4_EXPERTS,
    GEMMA4_SHARED_KV,
    VOCAB_SIZE,
    build_model,
    edit_json,
    edit_tensors,
    load,
    logit_error,
    logits_of,
    randomize,
    write_tokenizer,
)

pytestmark = pytest.mark.slow

GROWING = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 32.0,
    "original_max_position_embeddings": 16,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
    "llama_4_scaling_beta": 0.3,
}
GROUPS = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
VARIANTS = {
    "smollm3": ("smollm3", {}),
    "smollm3-window": ("smollm3", {"use_sliding_window": True, "sliding_window": 9}),
    "ministral3": ("ministral3", {"rope_parameters": GROWING, "sliding_window": 40}),
    "glm4": ("glm4", {}),
    "glm4_moe-groups": (
        "glm4_moe",
        {**GROUPS, "routed_scaling_factor": 2.5, "n_shared_experts": 2, "use_qk_norm": True},
    ),
    "glm4_moe-plain-scores": ("glm4_moe", {"norm_topk_prob": False, "attention_bias": True}),
    "lfm2-biased": ("lfm2", {"conv_bias": True, "conv_L_cache": 4}),
    "lfm2_moe": ("lfm2_moe", {"routed_scaling_factor": 1.5}),
    "qwen3_moe-partly-dense": ("qwen3_moe", {"mlp_only_layers": [0], "norm_topk_prob": False}),
    "mixtral-window": ("mixtral", {"sliding_window": 9}),
    "gemma2-biased": ("gemma2", {"attention_bias": True, "attn_logit_softcapping": 1.0}),
    "gemma4_unified": ("gemma4_unified_text", {"attention_k_eq_v": True, "num_global_key_value_heads": 1}),
    "gemma4-everything": ("gemma4_text", GEMMA4_SHARED_KV | GEMMA4_EXPERTS),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers(tmp_path, variant):
    model_type, config = VARIANTS[variant]
    folder = build_model(tmp_path, model_type, **config)
    assert_runs_natively(folder, transformers_logits(folder))


@pytest.mark.parametrize("variant", ["lfm2_moe", "gemma4-everything"])
def test_a_prompt_in_chunks_gives_the_logits_of_its_last_rows_alone(tmp_path, variant):
    model_type, config = VARIANTS[variant]
    model = load(build_model(tmp_path, model_type, **config))
    whole, pages = logits_of(model, TOKENS), [0, 1, 2]
    assert len(model.runner.forward(Batch.of([Span(TOKENS[:37], 0, pages, outputs=0)]))) == 0
    last = model.runner.forward(Batch.of([Span(TOKENS[37:], 37, pages, outputs=2)]))
    assert logit_error(last, whole[-2:]) < 1e-4


TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWER |= {"image_size": 16, "patch_size": 8}


@pytest.mark.parametrize("hub_names", [True, False])
@pytest.mark.parametrize(("model_type", "text_type"), [("gemma3", "gemma3_text"), ("mistral3", "mistral")])
def test_a_model_with_a_tower_runs_its_decoder_in_silence(tmp_path, caplog, model_type, text_type, hub_names):
    text = copy.deepcopy(DEFAULTS[text_type]) | {"model_type": text_type, "vocab_size": VOCAB_SIZE}
    config = AutoConfig.for_model(
        model_type,
        text_config=text,
        vision_config=dict(TOWER),
        mm_tokens_per_image=4,
        tie_word_embeddings=model_type == "gemma3",
    )
    model = randomize(AutoModelForImageTextToText.from_config(config)).half()
    model.save_pretrained(write_tokenizer(tmp_path), save_original_format=hub_names)
    expected = transformers_logits(tmp_path, kind=AutoModelForImageTextToText)
    caplog.clear()
    assert_runs_natively(tmp_path, expected)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize(
    ("model_type", "config", "spare"),
    [
        ("glm4_moe", {}, "model.layers.2.eh_proj.weight"),
        ("gemma4_text", GEMMA4_SHARED_KV, "model.layers.3.self_attn.k_proj.weight"),
    ],
)
def test_a_draft_layer_and_a_borrowers_own_keys_are_passed_over(tmp_path, caplog, model_type, config, spare):
    folder = build_model(tmp_path, model_type, **config)
    expected = transformers_logits(folder)
    edit_tensors(folder / "model.safetensors", {spare: torch.ones(4, 4)})
    caplog.clear()
    assert_runs_natively(folder, expected)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize(
    ("model_type", "drop", "old"),
    [
        (
            "gemma3_text",
            ["rope_parameters", "layer_types", "tie_word_embeddings"],
            {
                "rope_theta": 5e4,
                "rope_local_base_freq": 300,
                "rope_scaling": {"rope_type": "linear", "factor": 8.0},
                "sliding_window_pattern": 2,
            },
        ),
        ("gemma4_text", ["per_layer_config", "rope_parameters"], {"global_head_dim": 64}),
        ("gpt_oss", ["rope_parameters", "layer_types"], {}),
        ("lfm2", ["rope_parameters", "layer_types"], {"full_attn_idxs": [1], "block_ff_dim": 256}),
        ("qwen3_next", ["rope_parameters", "layer_types"], {"full_attention_interval": 2}),
    ],
)
def test_earlier_spellings_and_defaults_match_transformers(tmp_path, model_type, drop, old):
    folder = build_model(tmp_path, model_type)
    edit_json(folder / "config.json", drop=drop, **old)
    assert_runs_natively(folder, transformers_logits(folder))


def test_the_context_chooses_longropes_table_and_is_short_by_default(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.5] * 16, "long_factor": [4.0] * 16}
    folder = build_model(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=32)
    short, long = transformers_logits(folder, TOKENS[:20]), transformers_logits(folder)[:20]
    assert logit_error(short, long) > 0.05
    assert assert_runs_natively(folder, short).info.context_size == 32
    assert_runs_natively(folder, long, context_size=33)
