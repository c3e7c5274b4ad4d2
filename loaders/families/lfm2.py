"""LFM2 and its mixtures of experts: most mixers are short convolutions."""

from dataclasses import replace

from halfbyte.loaders.blocks import Block, MixtureOfExperts, Mlp, SelfAttention, ShortConvolution
from halfbyte.loaders.config import Config
from halfbyte.loaders.families.decoder import (
    ATTENTION,
    FULL,
    decoder_layout,
    decoder_spec,
    expert_names,
    layer_kinds,
    mlp_names,
    read_attention,
    read_expert_counts,
    stacked,
)
from halfbyte.loaders.families.family import BlockNames, Family, Layout
from halfbyte.loaders.spec import DecoderSpec, LayerSpec

CONVOLUTION = "conv"
PARTS = ("w1", "w3", "w2")
NAMES: dict[type[Block], BlockNames] = {
    SelfAttention: BlockNames(
        norm="operator_norm",
        linears={**ATTENTION.linears, "output": "self_attn.out_proj"},
        norms={"query": "self_attn.q_layernorm", "key": "self_attn.k_layernorm"},
    ),
    ShortConvolution: BlockNames(
        norm="operator_norm",
        linears={
            **dict.fromkeys(("input_gate", "output_gate", "input"), "conv.in_proj"),
            "output": "conv.out_proj",
        },
        tensors={"taps": "conv.conv.weight", "bias": "conv.conv.bias"},
    ),
    Mlp: BlockNames(norm="ffn_norm", linears=mlp_names("feed_forward", PARTS)),
    MixtureOfExperts: BlockNames(
        norm="ffn_norm",
        linears={"router": "feed_forward.gate", **expert_names("feed_forward.experts", PARTS)},
        alternatives=(expert_names("feed_forward.experts"),),
        tensors={"choice_bias": "feed_forward.expert_bias"},
        stacks=(stacked("feed_forward.experts"),),
    ),
}
DEFAULTS = {
    "block_ffn_dim_multiplier": 1.0,
    "max_position_embeddings": 128000,
    "num_key_value_heads": 8,
    "rope_theta": 1e6,
}


def describe(config: Config, model_type: str) -> tuple[DecoderSpec, Layout]:
    attention, positions = read_attention(config)
    convolution = ShortConvolution(
        channels=config.count("hidden_size"),
        taps=config.count("conv_L_cache", 3),
        bias=config.flag("conv_bias", False),
    )
    mixers: dict[str, Block] = {FULL: replace(attention, qk_norm=True), CONVOLUTION: convolution}
    kinds = layer_kinds(config, CONVOLUTION)
    if "full_attn_idxs" in config and "layer_types" not in config:
        attending = set(config.ids("full_attn_idxs"))
        kinds = [FULL if index in attending else CONVOLUTION for index in range(len(kinds))]
    feed_forward = _sparse if model_type == "lfm2_moe" else _dense
    layers = (LayerSpec(mixers[kind], feed_forward(config, index)) for index, kind in enumerate(kinds))
    spec = replace(decoder_spec(config, "lfm2", layers, positions), norm_eps=config.number("norm_eps", 1e-5))
    tied = config.flag(config.spelling("tie_embedding", "tie_word_embeddings"), True)
    return spec, replace(decoder_layout(config, NAMES), final_norm="embedding_norm", tied=tied)


def _dense(config: Config, index: int) -> Block:
    """The stated size is that of an MLP with no gate, which has as many weights."""
    size = config.count(config.spelling("block_ff_dim", "intermediate_size"))
    if config.flag("block_auto_adjust_ff_dim", True):
        size = 2 * size // 3
        if "block_ffn_dim_multiplier" in config:
            multiple = config.count("block_multiple_of", 256)
            size = -(-int(size * config.number("block_ffn_dim_multiplier")) // multiple) * multiple
    return Mlp(size, "silu", gated=True)


def _sparse(config: Config, index: int) -> Block:
    if index < config.count("num_dense_layers", 2, minimum=0):
        return Mlp(config.count("intermediate_size"), "silu", gated=True)
    count, chosen = read_expert_counts(config, "num_experts")
    return MixtureOfExperts(
        num_experts=count,
        num_experts_per_tok=chosen,
        intermediate_size=config.count("moe_intermediate_size"),
        scoring="sigmoid",
        normalize=config.flag("norm_topk_prob", True),
        scale=config.number("routed_scaling_factor", 1.0),
        choice_bias=config.flag("use_expert_bias", True),
    )


FAMILY = Family("lfm2", ("lfm2", "lfm2_moe"), describe, DEFAULTS)
