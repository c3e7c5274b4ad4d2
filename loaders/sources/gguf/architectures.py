"""The architectures that a GGUF may name: for each, its tensors and its config in Hugging Face's words."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from types import MappingProxyType
from typing import Any

from halfbyte.loaders.sources.gguf import rope
from halfbyte.loaders.sources.gguf.modules import (
    Modules,
    from_adjacent_pairs,
    from_whole_qkv,
    head,
    layer_norm,
    linear,
    rms_norm,
    table,
)
from halfbyte.loaders.sources.gguf.settings import Settings, Sizes
from halfbyte.loaders.sources.gguf.stored import StoredTensors

Fields = dict[str, Any]


@dataclass(frozen=True, slots=True, kw_only=True)
class Architecture:
    config: Callable[[Settings, Sizes, StoredTensors], Fields]
    outer: Modules
    layers: str  # what Hugging Face has for `blk`
    layer: Modules


def _model(model_type: str, class_name: str) -> Fields:
    return {"model_type": model_type, "architectures": [class_name]}


def _sizes(sizes: Sizes) -> Fields:
    return {
        "hidden_size": sizes.hidden,
        "intermediate_size": sizes.intermediate,
        "num_hidden_layers": sizes.layers,
        "num_attention_heads": sizes.heads,
        "max_position_embeddings": sizes.positions,
    }


def _llama_like(settings: Settings, sizes: Sizes, stored: StoredTensors) -> Fields:
    rope.require_whole_heads(settings, sizes)
    return {
        **_sizes(sizes),
        "num_key_value_heads": sizes.kv_heads,
        "head_dim": sizes.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": settings.number("attention.layer_norm_rms_epsilon", most=1),
        "rope_theta": rope.rope_theta(settings),
        "rope_scaling": rope.rope_scaling(settings, sizes, stored.take_divisors(sizes.pairs)),
        "attention_bias": stored.has_bias("attn_q", "attn_qkv"),
        "mlp_bias": stored.has_bias("ffn_up"),
    }


def _window(settings: Settings, sizes: Sizes) -> Fields:
    """The sliding window's fields, if any. A pattern is a flag for each layer, or a period."""
    window, key = settings.count("attention.sliding_window", 0, least=0), "attention.sliding_window_pattern"
    pattern = settings.get(key, True)
    if isinstance(pattern, bool):
        pattern = [pattern] * sizes.layers
    elif not isinstance(pattern, list):
        period = settings.count(key, least=0)
        pattern = [not period or (index + 1) % period > 0 for index in range(sizes.layers)]
    if len(pattern) != sizes.layers or not set(pattern) <= {True, False}:
        raise settings.wrong(key, f"true or false for each of {sizes.layers} layers")
    if not 0 < window < sizes.positions:
        return {}
    kinds = ["sliding_attention" if slides else "full_attention" for slides in pattern]
    return {"use_sliding_window": True, "sliding_window": window, "layer_types": kinds}


def _llama(settings: Settings, sizes: Sizes, stored: StoredTensors) -> Fields:
    window = _window(settings, sizes)
    model = _model("mistral", "MistralForCausalLM") if window else _model("llama", "LlamaForCausalLM")
    return model | _llama_like(settings, sizes, stored) | window


def _qwen(model: Fields, settings: Settings, sizes: Sizes, stored: StoredTensors) -> Fields:
    return model | _llama_like(settings, sizes, stored) | _window(settings, sizes)


def _require_plain_heads(settings: Settings, sizes: Sizes) -> None:
    if sizes.kv_heads != sizes.heads:
        raise settings.wrong("attention.head_count_kv", f"the number of heads, {sizes.heads}")
    if sizes.queries != sizes.hidden:
        raise settings.wrong("attention.key_length", "the width divided by the number of heads")


def _gptneox(settings: Settings, sizes: Sizes, stored: StoredTensors) -> Fields:
    _require_plain_heads(settings, sizes)
    return {
        **_model("gpt_neox", "GPTNeoXForCausalLM"),
        **_sizes(sizes),
        "hidden_act": "gelu",  # a file does not say which GELU; this is Pythia's
        "layer_norm_eps": settings.number("attention.layer_norm_epsilon", most=1),
        "use_parallel_residual": settings.flag("use_parallel_residual", True),
        "attention_bias": stored.has_bias("attn_qkv"),
        "rotary_pct": rope.rotated_fraction(settings, sizes),
        "rotary_emb_base": rope.rope_theta(settings),
        "rope_scaling": rope.rope_scaling(settings, sizes, None),
    }


def _gpt2(settings: Settings, sizes: Sizes, stored: StoredTensors) -> Fields:
    _require_plain_heads(settings, sizes)
    return {
        **_model("gpt2", "GPT2LMHeadModel"),
        "n_embd": sizes.hidden,
        "n_inner": sizes.intermediate,
        "n_layer": sizes.layers,
        "n_head": sizes.heads,
        "n_positions": sizes.positions,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": settings.number("attention.layer_norm_epsilon", most=1),
    }


QWEN2 = Architecture(
    config=partial(_qwen, _model("qwen2", "Qwen2ForCausalLM")),
    outer={
        "token_embd": table("model.embed_tokens"),
        "output_norm": rms_norm("model.norm"),
        "output": head("lm_head"),
    },
    layers="model.layers",
    layer={
        "attn_norm": rms_norm("input_layernorm"),
        "attn_q": linear("self_attn.q_proj", "queries"),
        "attn_k": linear("self_attn.k_proj", "keys"),
        "attn_v": linear("self_attn.v_proj", "keys"),
        "attn_output": linear("self_attn.o_proj", "hidden", "queries"),
        "ffn_norm": rms_norm("post_attention_layernorm"),
        "ffn_gate": linear("mlp.gate_proj", "intermediate"),
        "ffn_up": linear("mlp.up_proj", "intermediate"),
        "ffn_down": linear("mlp.down_proj", "hidden", "intermediate"),
    },
)
QWEN3 = replace(
    QWEN2,
    config=partial(_qwen, _model("qwen3", "Qwen3ForCausalLM")),
    layer={
        **QWEN2.layer,
        "attn_q_norm": rms_norm("self_attn.q_norm", "head_dim"),
        "attn_k_norm": rms_norm("self_attn.k_norm", "head_dim"),
    },
)
LLAMA = replace(
    QWEN2,
    config=_llama,
    layer={
        **QWEN2.layer,
        "attn_q": linear("self_attn.q_proj", "queries", row_order=from_adjacent_pairs),
        "attn_k": linear("self_attn.k_proj", "keys", row_order=from_adjacent_pairs),
    },
)
GPTNEOX = Architecture(
    config=_gptneox,
    outer={
        "token_embd": table("gpt_neox.embed_in"),
        "output_norm": layer_norm("gpt_neox.final_layer_norm"),
        "output": head("embed_out"),
    },
    layers="gpt_neox.layers",
    layer={
        "attn_norm": layer_norm("input_layernorm"),
        "attn_qkv": linear("attention.query_key_value", "qkv", row_order=from_whole_qkv),
        "attn_output": linear("attention.dense", "hidden"),
        "ffn_norm": layer_norm("post_attention_layernorm"),
        "ffn_up": linear("mlp.dense_h_to_4h", "intermediate", bias="always"),
        "ffn_down": linear("mlp.dense_4h_to_h", "hidden", "intermediate", bias="always"),
    },
)
_conv1d = partial(linear, bias="always", transposed=True)
GPT2 = Architecture(
    config=_gpt2,
    outer={
        "token_embd": table("transformer.wte"),
        "position_embd": table("transformer.wpe", "positions"),
        "output_norm": layer_norm("transformer.ln_f"),
        "output": head("lm_head"),
    },
    layers="transformer.h",
    layer={
        "attn_norm": layer_norm("ln_1"),
        "attn_qkv": _conv1d("attn.c_attn", "qkv"),
        "attn_output": _conv1d("attn.c_proj", "hidden"),
        "ffn_norm": layer_norm("ln_2"),
        "ffn_up": _conv1d("mlp.c_fc", "intermediate"),
        "ffn_down": _conv1d("mlp.c_proj", "hidden", "intermediate"),
    },
)

# By general.architecture.
ARCHITECTURES: Mapping[str, Architecture] = MappingProxyType(
    {"llama": LLAMA, "qwen2": QWEN2, "qwen3": QWEN3, "gptneox": GPTNEOX, "gpt2": GPT2}
)
