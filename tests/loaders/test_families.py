"""Every family and variant against transformers, on tiny random models."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from halfbyte.loaders.errors import LoadError
from tests.tiny_models import build_model, edit_json, edit_tensors, load, logit_error, logits_of

TOKENS = torch.randint(384, (70,), generator=torch.Generator().manual_seed(0)).tolist()
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
WINDOW = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
VARIANTS = {
    "llama": ("llama", {}),
    "llama-tied-biased": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "llama-wide-heads": ("llama", {"head_dim": 48, "num_key_value_heads": 1, "rms_norm_eps": 1e-2}),
    "llama-bf16": ("llama", {"dtype": torch.bfloat16}),
    "rope-linear": (
        "llama",
        {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}},
    ),
    "rope-dynamic": ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}}),
    "rope-llama3": ("llama", {"rope_parameters": LLAMA3}),
    "rope-yarn": ("llama", {"rope_parameters": YARN}),
    "rope-yarn-tuned": (
        "llama",
        {
            "rope_parameters": {
                **YARN,
                "beta_fast": 8,
                "truncate": False,
                "mscale": 2.0,
                "mscale_all_dim": 0.5,
            }
        },
    ),
    "mistral": ("mistral", {"sliding_window": 9}),
    "mistral-no-window": ("mistral", {"sliding_window": None}),
    "qwen2": ("qwen2", {"sliding_window": 9}),
    "qwen2-window": ("qwen2", WINDOW),
    "qwen3": ("qwen3", {}),
    "qwen3-window": ("qwen3", {**WINDOW, "layer_types": ["sliding_attention", "full_attention"]}),
    "opt": ("opt", {}),
    "opt-350m": ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 64}),
    "opt-no-final-norm": ("opt", {"_remove_final_layer_norm": True, "tie_word_embeddings": False}),
    "opt-galactica": (
        "opt",
        {"enable_bias": False, "layer_norm_elementwise_affine": False, "activation_function": "gelu"},
    ),
    "neox": ("gpt_neox", {}),
    "neox-sequential": (
        "gpt_neox",
        {"use_parallel_residual": False, "rotary_pct": 1.0, "hidden_act": "gelu_fast"},
    ),
    "gptj": ("gptj", {}),
    "gpt2": ("gpt2", {}),
    "gpt2-by-layer": ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
    "gpt2-unscaled": ("gpt2", {"scale_attn_weights": False}),
}


@torch.no_grad()
def transformers_logits(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return model(torch.tensor([TOKENS])).logits[0]


def assert_matches(folder, expected):
    assert logit_error(logits_of(load(folder), TOKENS), expected) < 1e-4


@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match_transformers(tmp_path, variant):
    model_type, config = VARIANTS[variant]
    folder = build_model(tmp_path, model_type, **config)
    assert_matches(folder, transformers_logits(folder))


@pytest.mark.parametrize(
    ("model_type", "old"),
    [
        ("llama", {"rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 2.0}}),
        ("gpt_neox", {"rotary_emb_base": 500, "rotary_pct": 0.5}),
        ("qwen2", WINDOW),
    ],
)
def test_old_config_spellings_match_transformers(tmp_path, model_type, old):
    folder = build_model(tmp_path, model_type)
    edit_json(folder / "config.json", drop=["rope_parameters", "layer_types"], **old)
    assert_matches(folder, transformers_logits(folder))


@pytest.mark.parametrize(("model_type", "base"), [("gpt2", "transformer."), ("opt", "model.")])
def test_a_file_saved_from_the_bare_decoder_loads(tmp_path, model_type, base):
    folder = build_model(tmp_path, model_type)
    expected, file = transformers_logits(folder), folder / "model.safetensors"
    save_file({name.removeprefix(base): tensor.clone() for name, tensor in load_file(file).items()}, file)
    assert_matches(folder, expected)


def test_tied_embeddings_may_be_stored_under_the_heads_name(tmp_path):
    folder = build_model(tmp_path, "opt")
    expected, file = transformers_logits(folder), folder / "model.safetensors"
    name = "model.decoder.embed_tokens.weight"
    edit_tensors(file, {name: None, "lm_head.weight": load_file(file)[name].clone()})
    assert_matches(folder, expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rope_parameters": {"rope_type": "longrope"}}, 'rope_type is "longrope"'),
        ({"rope_scaling": {"type": "su"}}, 'type is "su"'),
        ({"rope_parameters": {"full_attention": {"rope_theta": 5}}}, "from layer to layer"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"hidden_act": "relu2"}, 'hidden_act is "relu2"'),
        ({"model_type": "t5"}, "holds a t5 model"),
        ({"num_key_value_heads": 3}, "num_key_value_heads is 3"),
        ({"hidden_size": "wide"}, 'hidden_size is "wide"'),
        ({"vocab_size": None}, "has no vocab_size"),
        ({"num_hidden_layers": 1}, r"model\.layers\.1\..* has no place"),
        ({"num_hidden_layers": 3}, r"no weights for model\.layers\.2\."),
        ({"intermediate_size": 64}, r"has shape \[256, 128\], but config.json calls for \[64, 128\]"),
    ],
)
@pytest.mark.slow
def test_a_config_that_cannot_be_run_is_refused_by_name(tmp_path, change, message):
    folder = build_model(tmp_path)
    edit_json(folder / "config.json", **change)
    with pytest.raises(LoadError, match=message):
        load(folder)
