"""Granite and its mixtures of experts: LLaMA with multipliers on embeddings, scores, branches and logits."""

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
    read_mlp,
    stacked,
)
from halfbyte.loaders.families.family import Family, Layout, Stacks, activation, layer_count
from halfbyte.loaders.spec import DecoderSpec, LayerSpec

NAMES = replace(
    EXPERTS,
    linears={"router": "block_sparse_moe.router.layer", **expert_names("block_sparse_moe.experts")},
    alternatives=({"router": "block_sparse_moe.router"},),
    stacks=(
        Stacks("block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"),
        stacked("block_sparse_moe.experts"),
    ),
)
DEFAULTS = {"max_position_embeddings": 2048}


def describe(config: Config, model_type: str) -> tuple[DecoderSpec, Layout]:
    attention, positions = read_attention(config)
    attention = replace(attention, scale=config.number("attention_multiplier", 1.0))
    layer = LayerSpec(attention, _experts(config) if model_type == "granitemoe" else read_mlp(config))
    spec = decoder_spec(config, "granite", (layer,) * layer_count(config), positions)
    # In place of multiplying every branch, the residual stream is held divided. Only norms read it, and
    # they give the same with their eps divided by the square.
    residual = config.number("residual_multiplier", 1.0)
    spec = replace(
        spec,
        embedding_scale=config.number("embedding_multiplier", 1.0) / residual,
        norm_eps=spec.norm_eps / residual / residual,
        logit_scale=1 / config.number("logits_scaling", 1.0),
    )
    return spec, decoder_layout(config, {MixtureOfExperts: NAMES})


def _experts(config: Config) -> MixtureOfExperts:
    count, chosen = read_expert_counts(config, "num_local_experts")
    return MixtureOfExperts(
        num_experts=count,
        num_experts_per_tok=chosen,
        intermediate_size=config.count("intermediate_size"),
        activation=activation(config, "hidden_act", "silu"),
    )


FAMILY = Family("granite", ("granite", "granitemoe"), describe, DEFAULTS)
