"""GLM-4, which norms after each branch too, and its mixtures of experts, which do not. Half a head turns."""

from dataclasses import replace

from halfbyte.loaders.blocks import Block, MixtureOfExperts, Mlp, SelfAttention
from halfbyte.loaders.config import Config
from halfbyte.loaders.families.decoder import (
    ATTENTION,
    EXPERTS,
    FUSED_MLP,
    decoder_layout,
    decoder_spec,
    mlp_names,
    read_attention,
    read_expert_counts,
    read_mlp,
)
from halfbyte.loaders.families.family import BlockNames, Family, Layout, layer_count
from halfbyte.loaders.spec import DecoderSpec, LayerSpec

DENSE_NAMES: dict[type[Block], BlockNames] = {
    SelfAttention: replace(ATTENTION, branch_norm="post_self_attn_layernorm"),
    Mlp: replace(FUSED_MLP, branch_norm="post_mlp_layernorm"),
}
EXPERT_NAMES = replace(
    EXPERTS,
    linears={**EXPERTS.linears, **mlp_names("mlp.shared_experts")},
    tensors={"choice_bias": "mlp.gate.e_score_correction_bias"},
)
DENSE_DEFAULTS = {
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "num_key_value_heads": 2,
    "rms_norm_eps": 1.5625e-7,
}
SPARSE_DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5}


def describe_dense(config: Config, model_type: str) -> tuple[DecoderSpec, Layout]:
    attention, positions = read_attention(config, default_fraction=0.5)
    assert attention.rotary
    attention = replace(attention, rotary=replace(attention.rotary, interleaved=True))
    layers = (LayerSpec(attention, read_mlp(config)),) * layer_count(config)
    spec = replace(decoder_spec(config, "glm4", layers, positions), branch_norms=True)
    return spec, decoder_layout(config, DENSE_NAMES)


def describe_sparse(config: Config, model_type: str) -> tuple[DecoderSpec, Layout]:
    attention, positions = read_attention(config, default_fraction=0.5)
    attention = replace(attention, qk_norm=config.flag("use_qk_norm", False))
    count, dense = layer_count(config), config.count("first_k_dense_replace", 1, minimum=0)
    layers = (
        LayerSpec(attention, read_mlp(config) if index < dense else _experts(config))
        for index in range(count)
    )
    # The layers that draft further tokens are numbered on from the last.
    drafts = config.count(config.spelling("num_nextn_predict_layers", "num_mtp_layers"), 1, minimum=0)
    spare = tuple(f"{count + index}." for index in range(min(drafts, count)))
    layout = replace(decoder_layout(config, {MixtureOfExperts: EXPERT_NAMES}), spare=spare)
    return decoder_spec(config, "glm4_moe", layers, positions), layout


def _experts(config: Config) -> MixtureOfExperts:
    count, chosen = read_expert_counts(config, "n_routed_experts", "num_local_experts")
    groups, chosen_groups = config.count("n_group", 1), config.count("topk_group", 1)
    if count % groups or (groups > 1 and count < 2 * groups):
        raise config.wrong("n_group", f"a divisor of {count} that leaves two experts or more in a group")
    if chosen_groups > groups or chosen_groups * count // groups < chosen:
        raise config.wrong("topk_group", f"at most {groups}, and enough groups to hold {chosen} experts")
    one = read_mlp(config, "moe_intermediate_size")
    shared_size = one.intermediate_size * config.count("n_shared_experts", 1, minimum=0)
    return MixtureOfExperts(
        num_experts=count,
        num_experts_per_tok=chosen,
        intermediate_size=one.intermediate_size,
        activation=one.activation,
        scoring="sigmoid",
        normalize=config.flag("norm_topk_prob", True),
        scale=config.number("routed_scaling_factor", 1.0),
        choice_bias=True,
        groups=groups,
        chosen_groups=chosen_groups,
        shared=replace(one, intermediate_size=shared_size) if shared_size else None,
    )


FAMILIES = (
    Family("glm4", ("glm4",), describe_dense, DENSE_DEFAULTS),
    Family("glm4_moe", ("glm4_moe",), describe_sparse, SPARSE_DEFAULTS),
)
