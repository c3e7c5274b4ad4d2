"""Gemma 2 and 3: norms after each branch too, windows in most layers, and soft caps or QK norms."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from halfbyte.loaders.blocks import Mlp, SelfAttention
from halfbyte.loaders.config import Config
from halfbyte.loaders.families.decoder import (
    ATTENTION,
    FULL,
    MLP,
    SLIDING,
    decoder_layout,
    decoder_spec,
    layer_kinds,
    read_attention,
    read_window,
)
from halfbyte.loaders.families.family import Family, Layout, activation
from halfbyte.loaders.spec import DecoderSpec, LayerSpec

ATTENTION_NAMES = replace(ATTENTION, branch_norm="post_attention_layernorm")
MLP_NAMES = replace(MLP, norm="pre_feedforward_layernorm", branch_norm="post_feedforward_layernorm")
# The configs of the sizes that have a picture tower leave out every default.
DEFAULTS = {
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "max_position_embeddings": 131072,
    "num_attention_heads": 8,
    "num_hidden_layers": 26,
    "num_key_value_heads": 4,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
    "vocab_size": 262208,
}
GEMMA2_DEFAULTS = DEFAULTS | {
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
    "max_position_embeddings": 8192,
    "vocab_size": 256000,
}


def gemma_spec(config: Config, family: str, layers: list[LayerSpec], positions: int) -> DecoderSpec:
    if config.get("use_bidirectional_attention") not in (None, False, "vision"):
        raise config.wrong("use_bidirectional_attention", "false, since such a model does not write text")
    spec = decoder_spec(config, family, layers, positions)
    cap = _cap(config, "final_logit_softcapping")
    return replace(spec, branch_norms=True, embedding_scale=spec.hidden_size**0.5, logit_cap=cap)


def gemma_mlp(config: Config) -> Mlp:
    function = activation(config, "hidden_activation", "gelu_pytorch_tanh")
    return Mlp(config.count("intermediate_size"), function, gated=True)


def rope_of_kind(config: Config, key: str, kind: str) -> Mapping[str, Any]:
    """One kind of layer's part of the rotary settings at `key`, which must have none for all layers."""
    stated = config.section(key)
    others = {
        name: value for name, value in stated.values.items() if name in stated and name not in (FULL, SLIDING)
    }
    if others not in ({}, {"rope_type": "default"}):
        raise config.unsupported(key, f"settings for {FULL} and for {SLIDING}")
    return stated.section(kind).values


def describe(config: Config, model_type: str) -> tuple[DecoderSpec, Layout]:
    is_gemma3 = model_type != "gemma2"
    mixers, positions = {}, {}
    for kind in (FULL, SLIDING):
        attention, positions[kind] = read_attention(_with_rope_of(config, kind) if is_gemma3 else config)
        mixers[kind] = replace(
            attention,
            scale=config.number("query_pre_attn_scalar", 256) ** -0.5,
            sliding_window=read_window(config, positions[FULL]) if kind == SLIDING else None,
            qk_norm=is_gemma3,
            both_ways=is_gemma3,
            softcap=_cap(config, "attn_logit_softcapping"),
        )
    kinds = layer_kinds(config, SLIDING, config.count("sliding_window_pattern", 6) if is_gemma3 else 2)
    layers = [LayerSpec(mixers[kind], gemma_mlp(config)) for kind in kinds]
    layout = decoder_layout(config, {SelfAttention: ATTENTION_NAMES, Mlp: MLP_NAMES}, norms_less_one=True)
    return gemma_spec(config, "gemma3" if is_gemma3 else "gemma2", layers, positions[FULL]), layout


def _cap(config: Config, key: str) -> float | None:
    return config.number(key) if key in config else None


def _with_rope_of(config: Config, kind: str) -> Config:
    """Gemma 3's config with one kind of layer's rotation as its only one."""
    stated = rope_of_kind(config, "rope_parameters", kind)
    if kind == SLIDING:
        rope = {"rope_theta": config.number("rope_local_base_freq", 1e4), **stated}
    else:
        rope = {
            "rope_theta": config.number("rope_theta", 1e6),
            **stated,
            **config.section("rope_scaling").values,
        }
    return config.with_values(rope_scaling=None, rope_parameters=rope)


FAMILIES = (
    Family("gemma2", ("gemma2",), describe, GEMMA2_DEFAULTS),
    Family("gemma3", ("gemma3", "gemma3_text"), describe, DEFAULTS, nested=("gemma3",)),
)
