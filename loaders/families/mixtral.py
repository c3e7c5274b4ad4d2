"""Mixtral: Mistral with experts."""

from dataclasses import replace

from halfbyte.loaders.blocks import MixtureOfExperts
from halfbyte.loaders.config import Config
from halfbyte.loaders.families.decoder import (
    EXPERTS,
    decoder_layout,
    decoder_spec,
    expert_names,
    read_attention,
    read_expert_counts,
    read_window,
)
from halfbyte.loaders.families.family import Family, Layout, activation, layer_count
from halfbyte.loaders.spec import DecoderSpec, LayerSpec

NAMES = replace(
    EXPERTS,
    linears={
        "router": "block_sparse_moe.gate",
        **expert_names("block_sparse_moe.experts", ("w1", "w3", "w2")),
    },
    alternatives=(
        {"router": "mlp.gate"},
        expert_names("mlp.experts"),
        expert_names("block_sparse_moe.experts"),
    ),
)
DEFAULTS = {
    "max_position_embeddings": 131072,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
}


def describe(config: Config, model_type: str) -> tuple[DecoderSpec, Layout]:
    attention, positions = read_attention(config)
    count, chosen = read_expert_counts(config, "num_local_experts", "num_experts")
    experts = MixtureOfExperts(
        num_experts=count,
        num_experts_per_tok=chosen,
        intermediate_size=config.count("intermediate_size"),
        activation=activation(config, "hidden_act", "silu"),
    )
    layer = LayerSpec(replace(attention, sliding_window=read_window(config, positions)), experts)
    spec = decoder_spec(config, "mixtral", (layer,) * layer_count(config), positions)
    return spec, decoder_layout(config, {MixtureOfExperts: NAMES})


FAMILY = Family("mixtral", ("mixtral",), describe, DEFAULTS)
