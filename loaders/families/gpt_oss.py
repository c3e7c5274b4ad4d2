"""gpt-oss: attention sinks, a window in every other layer, and experts with biases and a clamped gate."""

from dataclasses import replace

from halfbyte.loaders.blocks import MixtureOfExperts, SelfAttention
from halfbyte.loaders.config import Config
from halfbyte.loaders.families.decoder import (
    ATTENTION,
    EXPERTS,
    FULL,
    SLIDING,
    decoder_layout,
    decoder_spec,
    layer_kinds,
    read_attention,
    read_expert_counts,
    read_window,
    stacked,
)
from halfbyte.loaders.families.family import Family, Layout
from halfbyte.loaders.families.rope import rope_section
from halfbyte.loaders.spec import DecoderSpec, LayerSpec

ATTENTION_NAMES = replace(ATTENTION, tensors={"sinks": "self_attn.sinks"})
EXPERT_NAMES = replace(
    EXPERTS,
    linears={**EXPERTS.linears, "router": "mlp.router"},
    stacks=(stacked("mlp.experts")._replace(alternating=True),),
)
YARN = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}
DEFAULTS = {
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000,
    "sliding_window": 128,
}
GATE_SLOPE = 1.702


def describe(config: Config, model_type: str) -> tuple[DecoderSpec, Layout]:
    if abs(config.number("swiglu_alpha", GATE_SLOPE) - GATE_SLOPE) > 1e-6:
        raise config.unsupported("swiglu_alpha", str(GATE_SLOPE))
    if not rope_section(config).values:
        config = config.with_values(rope_parameters=YARN)
    attention, positions = read_attention(config)
    count, chosen = read_expert_counts(config, "num_local_experts", "num_experts")
    experts = MixtureOfExperts(
        num_experts=count,
        num_experts_per_tok=chosen,
        intermediate_size=config.count("intermediate_size"),
        limit=config.number("swiglu_limit", 7.0),
    )
    windows = {FULL: None, SLIDING: read_window(config, positions)}
    layers = (
        LayerSpec(replace(attention, sinks=True, sliding_window=windows[kind]), experts)
        for kind in layer_kinds(config, SLIDING, 2)
    )
    layout = decoder_layout(config, {SelfAttention: ATTENTION_NAMES, MixtureOfExperts: EXPERT_NAMES})
    return decoder_spec(config, "gpt_oss", layers, positions), layout


FAMILY = Family("gpt_oss", ("gpt_oss",), describe, DEFAULTS)
