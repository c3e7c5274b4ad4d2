"""LLaMA and the architectures closest to it: Mistral, Mixtral, SmolLM3, Qwen2 and Qwen3."""

from dataclasses import replace

import numpy as np

from halfbyte.loaders.sources.gguf import rope
from halfbyte.loaders.sources.gguf.architectures import common
from halfbyte.loaders.sources.gguf.architectures.architecture import Description, Fields
from halfbyte.loaders.sources.gguf.modules import Module, Modules, linear
from halfbyte.loaders.sources.gguf.settings import Settings
from halfbyte.loaders.sources.gguf.sizes import ExpertSizes, Sizes
from halfbyte.loaders.sources.gguf.stored import StoredTensors

MIXTRAL_EXPERTS, MIXTRAL_PROJECTIONS = "block_sparse_moe.experts", ("w1", "w3", "w2")
UNROTATED_PERIOD = 4  # SmolLM3's


def llama_fields(settings: Settings, sizes: Sizes, stored: StoredTensors) -> Fields:
    rope.require_whole_heads(settings, sizes)
    return {
        **common.decoder_fields(settings, sizes, stored),
        "rope_theta": rope.rope_theta(settings),
        "rope_scaling": rope.rope_scaling(settings, sizes, stored, sizes.head_dim),
    }


def dense(
    config: Fields, mixer: Modules, settings: Settings, sizes: Sizes, stored: StoredTensors
) -> Description:
    """A model whose layers are all this mixer and a gated feed-forward."""
    width = settings.count("feed_forward_length")
    config = config | {"intermediate_size": width, "mlp_bias": stored.in_any_layer("ffn_up.bias")}
    layer = {**common.norms(sizes), **mixer, **common.mlp(sizes, width)}
    return Description(config, common.outer(sizes), lambda _: layer)


def mixtral_fields(experts: ExpertSizes) -> Fields:
    return {
        "intermediate_size": experts.width,
        "num_local_experts": experts.count,
        "num_experts_per_tok": experts.chosen,
    }


def _window(settings: Settings, sizes: Sizes) -> Fields:
    """The sliding window's fields, if any."""
    window, slides = settings.count(common.WINDOW, 0, least=0), common.sliding_layers(settings, sizes)
    if not 0 < window < sizes.positions:
        return {}
    return {"use_sliding_window": True, "sliding_window": window, "layer_types": common.layer_types(slides)}


def _one_window(settings: Settings, sizes: Sizes) -> Fields:
    """For a family that has one window in all of its layers, or none."""
    fields = _window(settings, sizes)
    if "full_attention" in fields.get("layer_types", ()):
        raise settings.wrong(f"{common.WINDOW}_pattern", "true in every layer")
    return {"use_sliding_window": bool(fields), "sliding_window": fields.get("sliding_window")}


def llama(settings: Settings, sizes: Sizes, stored: StoredTensors) -> Description:
    if settings.get("expert_count", 0):
        return _mixtral(settings, sizes, stored)
    window = _window(settings, sizes)
    model = common.model("mistral", "Mistral") if window else common.model("llama", "Llama")
    config = model | llama_fields(settings, sizes, stored) | window
    return dense(config, common.paired_attention(sizes), settings, sizes, stored)


def _mixtral(settings: Settings, sizes: Sizes, stored: StoredTensors) -> Description:
    experts = ExpertSizes.read(settings, sizes)
    config = common.model("mixtral", "Mixtral") | llama_fields(settings, sizes, stored)
    config |= mixtral_fields(experts) | _one_window(settings, sizes)
    routed = common.routed(sizes, experts, "block_sparse_moe.gate", MIXTRAL_EXPERTS, MIXTRAL_PROJECTIONS)
    if stored.in_any_layer("ffn_gate.0.weight"):
        routed = {"ffn_gate_inp": routed["ffn_gate_inp"], **_experts_apart(sizes, experts)}
    layer = common.norms(sizes) | common.paired_attention(sizes) | routed
    return Description(config, common.outer(sizes), lambda _: layer)


def _experts_apart(sizes: Sizes, experts: ExpertSizes) -> dict[str, Module]:
    """The first Mixtral files have a tensor for each expert."""
    modules: dict[str, Module] = {}
    for index in range(experts.count):
        prefix = f"{MIXTRAL_EXPERTS}.{index}"
        modules |= common.mlp(sizes, experts.width, prefix, MIXTRAL_PROJECTIONS, suffix=f".{index}")
    return modules


def mistral3(settings: Settings, sizes: Sizes, stored: StoredTensors) -> Description:
    rotary = rope.whole_heads(settings, sizes, stored)
    stated, divided = (settings.nonzero(f"rope.scaling.{key}") for key in ("mscale", "yarn_log_multiplier"))
    if rotary["rope_type"] == "yarn" and divided:
        plain, above, below = (
            rope.yarn_magnitude(rotary["factor"], one) for one in (1, stated or 1, divided)
        )
        rotary["attention_factor"] *= above / (plain * below)
    model = common.model("mistral", "Mistral")
    if growth := settings.nonzero("attention.temperature_scale"):
        model = common.model("ministral3", "Ministral3")
        rotary["llama_4_scaling_beta"] = growth
        rotary["original_max_position_embeddings"] = rope.trained_positions(settings, sizes)
    config = model | common.decoder_fields(settings, sizes, stored) | _one_window(settings, sizes)
    return dense(
        config | {"rope_parameters": rotary}, common.paired_attention(sizes), settings, sizes, stored
    )


def smollm3(settings: Settings, sizes: Sizes, stored: StoredTensors) -> Description:
    usual = [(index + 1) % UNROTATED_PERIOD > 0 for index in range(sizes.layers)]
    rotates = settings.by_layer("attention.rope_pattern", sizes.layers, usual)
    config = common.model("smollm3", "SmolLM3") | llama_fields(settings, sizes, stored)
    config |= _window(settings, sizes) | {"no_rope_layers": [int(bool(flag)) for flag in rotates]}
    return dense(config, common.paired_attention(sizes), settings, sizes, stored)


def qwen2(settings: Settings, sizes: Sizes, stored: StoredTensors) -> Description:
    config = common.model("qwen2", "Qwen2") | llama_fields(settings, sizes, stored) | _window(settings, sizes)
    return dense(config, common.attention(sizes), settings, sizes, stored)


def qwen3(settings: Settings, sizes: Sizes, stored: StoredTensors) -> Description:
    config = common.model("qwen3", "Qwen3") | llama_fields(settings, sizes, stored) | _window(settings, sizes)
    description = dense(config, common.attention(sizes) | common.qk_norms(sizes), settings, sizes, stored)
    if "cls.output.weight" not in stored:
        return description
    # A reranker's rows are those of yes and of no, where a classifier has its positive label last.
    score = replace(linear("score", 2, sizes.hidden), row_order=lambda: np.array([1, 0]))
    return replace(description, outer={**description.outer, "cls.output": score})


def qwen3_moe(settings: Settings, sizes: Sizes, stored: StoredTensors) -> Description:
    experts = ExpertSizes.read(settings, sizes)
    if "expert_feed_forward_length" not in settings:  # Ollama's converter states only the unused dense width
        experts = replace(experts, width=stored.entry("blk.0.ffn_down_exps.weight").shape[-1])
    config = {
        **common.model("qwen3_moe", "Qwen3Moe"),
        **llama_fields(settings, sizes, stored),
        **_one_window(settings, sizes),
        "intermediate_size": settings.count("feed_forward_length", 0, least=0) or experts.width,
        "moe_intermediate_size": experts.width,
        "num_experts": experts.count,
        "num_experts_per_tok": experts.chosen,
        "norm_topk_prob": settings.flag("expert_weights_norm", True),
    }
    mixer = common.attention(sizes) | common.qk_norms(sizes)
    layer = common.norms(sizes) | mixer | common.routed(sizes, experts)
    return Description(config, common.outer(sizes), lambda _: layer)


def qwen3_vl(settings: Settings, sizes: Sizes, stored: StoredTensors) -> Description:
    return _with_grid(qwen3(settings, sizes, stored), common.model("qwen3_vl_text", "Qwen3VL"), settings)


def qwen3_vl_moe(settings: Settings, sizes: Sizes, stored: StoredTensors) -> Description:
    model = common.model("qwen3_vl_moe_text", "Qwen3VLMoe")
    return _with_grid(qwen3_moe(settings, sizes, stored), model, settings)


def _with_grid(plain: Description, model: Fields, settings: Settings) -> Description:
    scaling = {"rope_type": "default", **(plain.config["rope_scaling"] or {}), **rope.grid_sections(settings)}
    return replace(plain, config={**plain.config, **model, "rope_scaling": scaling})
