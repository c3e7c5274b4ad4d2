"""Qwen3's mixtures of experts."""

from dataclasses import replace

from halfbyte.loaders.blocks import Block, MixtureOfExperts, Mlp
from halfbyte.loaders.config import Config
from halfbyte.loaders.families.decoder import (
    EXPERTS,
    decoder_layout,
    decoder_spec,
    read_attention,
    read_expert_counts,
    read_mlp,
    read_window,
)
from halfbyte.loaders.families.family import Family, Layout, activation, layer_count
from halfbyte.loaders.spec import DecoderSpec, LayerSpec

DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 4, "sliding_window": 4096}


def qwen_feed_forwards(config: Config, *, normalize: bool, shared: Mlp | None = None) -> list[Block]:
    """Each layer's: experts, but for those that the config keeps dense. A `shared` expert has a gate."""
    count, chosen = read_expert_counts(config, "num_experts", "num_local_experts")
    experts = MixtureOfExperts(
        num_experts=count,
        num_experts_per_tok=chosen,
        intermediate_size=config.count("moe_intermediate_size"),
        activation=activation(config, "hidden_act", "silu"),
        normalize=config.flag("norm_topk_prob", normalize),
        shared=shared,
        shared_gate=shared is not None,
    )
    dense, step = set(config.ids("mlp_only_layers")), config.count("decoder_sparse_step", 1)
    layers = range(layer_count(config))
    return [read_mlp(config) if index in dense or (index + 1) % step else experts for index in layers]


def describe(config: Config, model_type: str) -> tuple[DecoderSpec, Layout]:
    attention, positions = read_attention(config)
    window = read_window(config, positions) if config.flag("use_sliding_window", False) else None
    attention = replace(attention, qk_norm=True, sliding_window=window)
    layers = (LayerSpec(attention, block) for block in qwen_feed_forwards(config, normalize=False))
    spec = decoder_spec(config, "qwen3_moe", layers, positions)
    return spec, decoder_layout(config, {MixtureOfExperts: EXPERTS})


FAMILY = Family("qwen3_moe", ("qwen3_moe",), describe, DEFAULTS)
