"""Phi-3 and Phi-4: LLaMA with fused matrices, a partial rotation, and LongRoPE's two tables."""

from dataclasses import replace

from halfbyte.loaders.blocks import Mlp, SelfAttention
from halfbyte.loaders.config import Config
from halfbyte.loaders.families.decoder import (
    ATTENTION,
    FUSED_MLP,
    decoder_layout,
    decoder_spec,
    read_attention,
    read_mlp,
    read_window,
)
from halfbyte.loaders.families.family import Family, Layout, layer_count
from halfbyte.loaders.families.rope import rope_section
from halfbyte.loaders.spec import DecoderSpec, LayerSpec, LongRotary

NAMES = replace(
    ATTENTION,
    linears={**ATTENTION.linears, **dict.fromkeys(("query", "key", "value"), "self_attn.qkv_proj")},
    alternatives=(ATTENTION.linears,),
)
DEFAULTS = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
LONGROPE_NAMES = ("longrope", "su", "yarn")  # the first configs used the last two
TRAINED = "original_max_position_embeddings"


def describe(config: Config, model_type: str) -> tuple[DecoderSpec, Layout]:
    rope, long_rotary = rope_section(config), None
    if rope.keyword(rope.spelling("rope_type", "type"), "default") in LONGROPE_NAMES:
        trained = config.count(TRAINED, rope.count(TRAINED, 4096))
        long, _ = read_attention(_with_table(config, "long_factor", trained), default_fraction=1.0)
        assert long.rotary
        config, long_rotary = _with_table(config, "short_factor", trained), LongRotary(trained, long.rotary)
    attention, positions = read_attention(config, default_fraction=1.0)
    layer = LayerSpec(replace(attention, sliding_window=read_window(config, positions)), read_mlp(config))
    spec = decoder_spec(config, "phi3", (layer,) * layer_count(config), positions)
    if long_rotary and long_rotary.rotary != attention.rotary:
        spec = replace(spec, long_rotary=long_rotary)
    return spec, decoder_layout(config, {SelfAttention: NAMES, Mlp: FUSED_MLP})


def _with_table(config: Config, key: str, trained: int) -> Config:
    """The config with one of LongRoPE's tables in the place of both."""
    rope = rope_section(config)
    if not rope.get(key):
        raise rope.wrong(key, "a list of numbers")
    tables = dict.fromkeys(("short_factor", "long_factor"), rope.get(key))
    return config.with_values(
        rope_scaling={**rope.values, **tables, "rope_type": "longrope", TRAINED: trained}
    )


FAMILY = Family("phi3", ("phi3",), describe, DEFAULTS)
