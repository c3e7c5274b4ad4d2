"""Qwen3.5 and Qwen3-Next: three layers of gated DeltaNet to one of gated attention, dense or with experts."""

from dataclasses import replace

from halfbyte.loaders.blocks import Block, DeltaNet, MixtureOfExperts, SelfAttention
from halfbyte.loaders.config import Config
from halfbyte.loaders.families.decoder import (
    ATTENTION,
    EXPERTS,
    decoder_layout,
    decoder_spec,
    layer_kinds,
    mlp_names,
    read_attention,
    read_mlp,
)
from halfbyte.loaders.families.family import BlockNames, Family, Layout, activation, even_share
from halfbyte.loaders.families.qwen3_moe import qwen_feed_forwards
from halfbyte.loaders.families.qwen3_vl import with_grid
from halfbyte.loaders.spec import DecoderSpec, LayerSpec

LINEAR = "linear_attention"
QKVZ, BA = "linear_attn.in_proj_qkvz", "linear_attn.in_proj_ba"  # Qwen3-Next's, each in order of key heads
DELTA_NAMES = BlockNames(
    norm=ATTENTION.norm,
    linears={
        **dict.fromkeys(("query", "key", "value"), "linear_attn.in_proj_qkv"),
        "gate": "linear_attn.in_proj_z",
        "write": "linear_attn.in_proj_b",
        "forget": "linear_attn.in_proj_a",
        "output": "linear_attn.out_proj",
    },
    alternatives=(dict.fromkeys(("query", "key", "value", "gate"), QKVZ), {"write": BA, "forget": BA}),
    norms={"output": "linear_attn.norm"},
    plain_norms=True,
    tensors={
        "taps": "linear_attn.conv1d.weight",
        "log_decay": "linear_attn.A_log",
        "decay_bias": "linear_attn.dt_bias",
    },
)
EXPERT_NAMES = replace(
    EXPERTS,
    linears={**EXPERTS.linears, **mlp_names("mlp.shared_expert"), "shared_gate": "mlp.shared_expert_gate"},
)
DEFAULTS = {"head_dim": 256, "max_position_embeddings": 32768}
USUAL_SECTIONS = (11, 11, 10)
DENSE_TYPES = ("qwen3_5", "qwen3_5_text")


def describe(config: Config, model_type: str) -> tuple[DecoderSpec, Layout]:
    attention, positions = read_attention(config, default_fraction=0.25)
    attention = replace(attention, qk_norm=True, gated=config.flag("attn_output_gate", True))
    if model_type != "qwen3_next":
        attention = with_grid(attention, config, USUAL_SECTIONS)
    delta = _delta_net(config)
    kinds = layer_kinds(config, LINEAR, config.count("full_attention_interval", 4))
    feed_forwards: list[Block]
    if model_type in DENSE_TYPES:
        feed_forwards = [read_mlp(config)] * len(kinds)
    else:
        shared = read_mlp(config, "shared_expert_intermediate_size")
        feed_forwards = qwen_feed_forwards(config, normalize=True, shared=shared)
    layers = map(LayerSpec, (delta if kind == LINEAR else attention for kind in kinds), feed_forwards)
    query = ATTENTION.linears["query"]  # each head's query, and then its gate
    names: dict[type[Block], BlockNames] = {
        SelfAttention: replace(
            ATTENTION,
            linears={**ATTENTION.linears, "gate": query},
            interleave={query: attention.num_attention_heads},
        ),
        DeltaNet: replace(DELTA_NAMES, interleave=dict.fromkeys((QKVZ, BA), delta.key_heads)),
        MixtureOfExperts: EXPERT_NAMES,
    }
    layout = decoder_layout(config, names, norms_less_one=True)
    layout = replace(layout, draft_layer=LayerSpec(attention, feed_forwards[-1]))
    return decoder_spec(config, "qwen3_5", layers, positions), layout


def _delta_net(config: Config) -> DeltaNet:
    if activation(config, "output_gate_type", "silu") != "silu":
        raise config.unsupported("output_gate_type", "silu")
    value_heads = config.count("linear_num_value_heads")
    even_share(config, value_heads, "linear_num_key_heads")
    return DeltaNet(
        key_heads=config.count("linear_num_key_heads"),
        value_heads=value_heads,
        key_dim=config.count("linear_key_head_dim", 128),
        value_dim=config.count("linear_value_head_dim", 128),
        taps=config.count("linear_conv_kernel_dim", 4),
        activation=activation(config, "hidden_act", "silu"),
        cycled=config.flag("linear_value_heads_cycled", False),
    )


FAMILY = Family(
    "qwen3_5",
    (*DENSE_TYPES, "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next"),
    describe,
    DEFAULTS,
    nested=("qwen3_5", "qwen3_5_moe"),
)
