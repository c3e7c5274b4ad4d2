"""LFM2 and its mixture of experts. A layer with no KV heads is a short convolution."""

from collections.abc import Callable

from halfbyte.loaders.sources.gguf import rope
from halfbyte.loaders.sources.gguf.architectures import common
from halfbyte.loaders.sources.gguf.architectures.architecture import Description, Fields
from halfbyte.loaders.sources.gguf.modules import Modules, convolution, linear, rms_norm, vector
from halfbyte.loaders.sources.gguf.settings import Settings
from halfbyte.loaders.sources.gguf.sizes import ExpertSizes, Sizes
from halfbyte.loaders.sources.gguf.stored import StoredTensors

PROJECTIONS = ("w1", "w3", "w2")
OLLAMA_LAST_NORM = "output_norm"


def dense(settings: Settings, sizes: Sizes, stored: StoredTensors) -> Description:
    width = settings.count("feed_forward_length")
    if f"{OLLAMA_LAST_NORM}.weight" in stored:  # such a file states the width before its adjustment
        width = stored.entry("blk.0.ffn_gate.weight").shape[0]
    config = common.model("lfm2", "Lfm2") | {"intermediate_size": width, "block_auto_adjust_ff_dim": False}
    plain = common.mlp(sizes, width, "feed_forward", PROJECTIONS)
    return _hybrid(config, lambda _: plain, settings, sizes, stored)


def moe(settings: Settings, sizes: Sizes, stored: StoredTensors) -> Description:
    common.require_sigmoid(settings)
    experts, width = ExpertSizes.read(settings, sizes), settings.count("feed_forward_length")
    dense_layers = settings.count("leading_dense_block_count", 0, least=0)
    config = {
        **common.model("lfm2_moe", "Lfm2Moe"),
        "intermediate_size": width,
        "num_dense_layers": dense_layers,
        "moe_intermediate_size": experts.width,
        "num_experts": experts.count,
        "num_experts_per_tok": experts.chosen,
        "use_expert_bias": stored.in_any_layer("exp_probs_b.bias"),
        "norm_topk_prob": settings.flag("expert_weights_norm", True),
        "routed_scaling_factor": settings.nonzero("expert_weights_scale") or 1.0,
    }
    plain = common.mlp(sizes, width, "feed_forward", PROJECTIONS)
    routed = common.routed(sizes, experts, "feed_forward.gate", "feed_forward.experts", PROJECTIONS)
    if config["use_expert_bias"]:
        routed["exp_probs_b.bias"] = vector("feed_forward.expert_bias", experts.count)
    return _hybrid(config, lambda index: plain if index < dense_layers else routed, settings, sizes, stored)


def _hybrid(
    config: Fields,
    feed_forward: Callable[[int], Modules],
    settings: Settings,
    sizes: Sizes,
    stored: StoredTensors,
) -> Description:
    settings.require(common.WINDOW, 0, "0, since halfbyte runs LFM2 with no window")
    hidden, taps = sizes.hidden, settings.count("shortconv.l_cache")
    convolves = common.layers_without_kv(settings, sizes)
    config = config | {
        **common.size_fields(sizes),
        "norm_eps": settings.number(common.EPSILON, most=1),
        "rope_parameters": rope.whole_heads(settings, sizes, stored),
        "layer_types": common.layer_types(convolves, "conv"),
        "conv_L_cache": taps,
        "conv_bias": False,
    }
    outer = common.outer(sizes)
    del outer["output_norm"]
    last_norm = OLLAMA_LAST_NORM if f"{OLLAMA_LAST_NORM}.weight" in stored else "token_embd_norm"
    outer[last_norm] = rms_norm("model.embedding_norm", hidden)
    norms = {"attn_norm": rms_norm("operator_norm", hidden), "ffn_norm": rms_norm("ffn_norm", hidden)}
    attention = common.attention(sizes) | common.qk_norms(sizes, "layernorm")
    attention["attn_output"] = linear("self_attn.out_proj", hidden, sizes.queries)
    short_convolution = {
        "shortconv.in_proj": linear("conv.in_proj", 3 * hidden, hidden),
        "shortconv.conv": convolution("conv.conv", hidden, taps),
        "shortconv.out_proj": linear("conv.out_proj", hidden, hidden),
    }

    def layer(index: int) -> Modules:
        return {**norms, **(short_convolution if convolves[index] else attention), **feed_forward(index)}

    return Description(config, outer, layer)
