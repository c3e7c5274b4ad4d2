"""A tiny model for each way in which a GGUF is written."""

from halfbyte.loaders.checkpoints.selection import open_native_checkpoint
from halfbyte.modules.convert.gguf.plan import plan_file
from tests.loaders.families.models import TOKENS
from tests.tiny_models import (
    CHATML,
    GEMMA4_EXPERTS,
    GEMMA4_SHARED_KV,
    build_model,
    load,
    logit_error,
    logits_of,
)
from tests.tiny_seers import SEERS, build_seer

YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 16.0, "original_max_position_embeddings": 32}
LLAMA3 = {**YARN, "rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
GROWING = {**YARN, "mscale": 1.0, "mscale_all_dim": 0.5, "beta_fast": 2.0, "llama_4_scaling_beta": 0.3}
GROWING["original_max_position_embeddings"] = 4
WINDOW = {"sliding_window": 4}
GEMMA = {**WINDOW, "query_pre_attn_scalar": 32}
# By the name of a case: a model type, and its config.
MODELS = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3}),
    "llama-tied": ("llama", {"tie_word_embeddings": True, "head_dim": 16, "rope_parameters": YARN}),
    "mistral": ("mistral", {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 500.0}}),
    "ministral3": ("ministral3", {"rope_parameters": GROWING}),
    "smollm3": ("smollm3", {"num_hidden_layers": 4, "no_rope_layer_interval": 4}),
    "gpt_neox": ("gpt_neox", {}),
    "gpt_neox-tied": (
        "gpt_neox",
        {"tie_word_embeddings": True, "attention_bias": False, "use_parallel_residual": False},
    ),
    "gpt2": ("gpt2", {}),
    "gpt_oss": ("gpt_oss", {**WINDOW, "rope_parameters": YARN}),
    "glm4": ("glm4", {}),
    "glm4_moe": (
        "glm4_moe",
        {"use_qk_norm": True, "attention_bias": True, "routed_scaling_factor": 2.5, "n_group": 2},
    ),
    "lfm2_moe": ("lfm2_moe", {}),
    "gemma2": ("gemma2", GEMMA),
    "gemma3_text": ("gemma3_text", GEMMA),
    "gemma4-shared": ("gemma4_text", WINDOW | GEMMA4_SHARED_KV),
    "gemma4-experts": ("gemma4_text", WINDOW | GEMMA4_EXPERTS),
    "qwen3_5_text": ("qwen3_5_text", {"linear_key_head_dim": 32}),
    "qwen3_next": ("qwen3_next", {"linear_key_head_dim": 32}),
    "granitemoe": ("granitemoe", {}),
    "idefics3": ("idefics3", {}),
    "qwen3_vl": ("qwen3_vl", {}),
    "qwen3_vl_moe": ("qwen3_vl_moe", {}),
}
# The folders of shared/families, each of which has llama.cpp's own conversion beside it.
CONVERTED = (
    *("gemma2", "gemma3", "gemma4", "gemma4-moe", "gpt_oss", "granite", "granitemoe", "lfm2", "mixtral"),
    *("phi3", "qwen2", "qwen3", "qwen3_5", "qwen3_5_moe", "qwen3_moe", "qwen3_next"),
)


def build_case(folder, case, **changes):
    model_type, config = MODELS[case]
    if model_type in SEERS:
        return build_seer(folder, model_type)
    return build_model(folder, model_type, chat_template=CHATML, **(config | changes))


def assert_same_logits(path, source):
    """The tokens are in every vocabulary, and more than the cases' windows."""
    tokens = [token % 300 for token in TOKENS[:7]]
    assert (
        logit_error(logits_of(load(path, threads=1), tokens), logits_of(load(source, threads=1), tokens))
        < 1e-4
    )


def plan_of(path):
    return plan_file(open_native_checkpoint(path))
