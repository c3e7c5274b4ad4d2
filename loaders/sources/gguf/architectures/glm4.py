"""GLM-4 and its mixture of experts."""

from dataclasses import replace

import numpy as np

from halfbyte.loaders.sources.gguf import rope
from halfbyte.loaders.sources.gguf.architectures import common
from halfbyte.loaders.sources.gguf.architectures.architecture import Description
from halfbyte.loaders.sources.gguf.modules import Module, rms_norm, vector
from halfbyte.loaders.sources.gguf.settings import Settings
from halfbyte.loaders.sources.gguf.sizes import ExpertSizes, Sizes
from halfbyte.loaders.sources.gguf.stored import StoredTensors


def dense(settings: Settings, sizes: Sizes, stored: StoredTensors) -> Description:
    width = settings.count("feed_forward_length")
    config = {
        **common.model("glm4", "Glm4"),
        **common.decoder_fields(settings, sizes, stored),
        "intermediate_size": width,
        "rope_parameters": rope.part_of_heads(settings, sizes, stored),
    }
    mixer, sections = common.attention(sizes), settings.get("rope.dimension_sections", 0)
    if all(sections[:2]) if isinstance(sections, list) else sections:
        rotated = rope.rotated_dimensions(settings, sizes)
        mixer |= {role: _from_halves(mixer[role], sizes.head_dim, rotated) for role in ("attn_q", "attn_k")}
    layer = {
        **common.norms(sizes),
        **mixer,
        "post_attention_norm": rms_norm("post_self_attn_layernorm", sizes.hidden),
        **common.fused_mlp(sizes, width),
        "post_ffw_norm": rms_norm("post_mlp_layernorm", sizes.hidden),
    }
    return Description(config, common.outer(sizes), lambda _: layer)


def _from_halves(module: Module, head_dim: int, rotated: int) -> Module:
    """In the decoder of a picture model, the converter has moved each pair's rows apart."""

    def order() -> np.ndarray:
        in_head = np.append(np.arange(rotated).reshape(2, -1).T, np.arange(rotated, head_dim))
        return np.arange(module.shape[0]).reshape(-1, head_dim)[:, in_head].flatten()

    return replace(module, row_order=order)


def moe(settings: Settings, sizes: Sizes, stored: StoredTensors) -> Description:
    common.require_sigmoid(settings)
    experts, width = ExpertSizes.read(settings, sizes), settings.count("feed_forward_length")
    shared = settings.count("expert_shared_count", least=0, most=experts.count)
    dense_layers = settings.count("leading_dense_block_count", 0, least=0)
    groups = settings.count("expert_group_count", 1, least=0, most=experts.count) or 1
    has_qk_norms = stored.in_any_layer("attn_q_norm.weight")
    config = {
        **common.model("glm4_moe", "Glm4Moe"),
        **common.decoder_fields(settings, sizes, stored),
        "rope_parameters": rope.part_of_heads(settings, sizes, stored),
        "use_qk_norm": has_qk_norms,
        "intermediate_size": width,
        "first_k_dense_replace": dense_layers,
        "moe_intermediate_size": experts.width,
        "n_routed_experts": experts.count,
        "n_shared_experts": shared,
        "num_experts_per_tok": experts.chosen,
        "n_group": groups,
        "topk_group": settings.count("expert_group_used_count", 1, least=0, most=groups) or 1,
        "norm_topk_prob": settings.flag("expert_weights_norm", False),
        "routed_scaling_factor": settings.nonzero("expert_weights_scale") or 1.0,
    }
    mixer = common.norms(sizes, "post_attention_norm") | common.attention(sizes)
    if has_qk_norms:
        mixer |= common.qk_norms(sizes)
    routed = common.routed(sizes, experts)
    routed["exp_probs_b.bias"] = vector("mlp.gate.e_score_correction_bias", experts.count)
    if shared:
        routed |= common.mlp(sizes, shared * experts.width, "mlp.shared_experts", suffix="_shexp")
    plain = common.mlp(sizes, width)
    return Description(
        config, common.outer(sizes), lambda index: mixer | (plain if index < dense_layers else routed)
    )
