"""Gemma 2 and 3. A file leaves the scale of the scores and the pattern of the windows unsaid."""

from halfbyte.loaders.sources.gguf import rope
from halfbyte.loaders.sources.gguf.architectures import common
from halfbyte.loaders.sources.gguf.architectures.architecture import Description, Fields
from halfbyte.loaders.sources.gguf.modules import Module, Modules, rms_norm, with_ones_added
from halfbyte.loaders.sources.gguf.settings import Settings
from halfbyte.loaders.sources.gguf.sizes import Sizes
from halfbyte.loaders.sources.gguf.stored import StoredTensors

GEMMA2_27B_LAYERS, GEMMA3_27B_LAYERS = 46, 62
STRETCHED_CONTEXT, STRETCH = 131072, 8.0  # of Gemma 3 4B and up
OLLAMA_KEYS = ("mm.tokens_per_image", "vision.block_count", "rope.local.freq_base", "rope.global.freq_base")


def gemma_fields(settings: Settings, sizes: Sizes) -> Fields:
    return {
        **common.size_fields(sizes),
        "hidden_activation": "gelu_pytorch_tanh",
        "rms_norm_eps": settings.number(common.EPSILON, 1e-6, most=1),
    }


def four_norms(sizes: Sizes) -> dict[str, Module]:
    return {
        **common.norms(sizes, "post_attention_norm"),
        "ffn_norm": rms_norm("pre_feedforward_layernorm", sizes.hidden),
        "post_ffw_norm": rms_norm("post_feedforward_layernorm", sizes.hidden),
    }


def local_rope(settings: Settings) -> Fields:
    """The rotation of the sliding layers in Gemma 3 and 4."""
    return {"rope_type": "default", "rope_theta": rope.rope_theta(settings, "rope.freq_base_swa")}


def gemma2(settings: Settings, sizes: Sizes, stored: StoredTensors) -> Description:
    rotary = rope.whole_heads(settings, sizes, stored)
    settings.require("rope.freq_base_swa", rotary["rope_theta"], "the same as in the other layers")
    config = {
        **common.model("gemma2", "Gemma2"),
        "rope_parameters": rotary,
        "sliding_window": settings.count(common.WINDOW, 4096),
        "layer_types": common.layer_types(common.sliding_layers(settings, sizes, period=2)),
    }
    for key, usual in (("attn_logit_softcapping", 50.0), ("final_logit_softcapping", 30.0)):
        config[key] = settings.nonzero(key) if key in settings else usual
    return _gemma(config, common.attention(sizes), GEMMA2_27B_LAYERS, settings, sizes)


def gemma3(settings: Settings, sizes: Sizes, stored: StoredTensors) -> Description:
    window = settings.count(common.WINDOW, 0, least=0)
    slides = [slides and window > 0 for slides in common.sliding_layers(settings, sizes, period=6)]
    rotary, cap = rope.whole_heads(settings, sizes, stored), settings.nonzero("final_logit_softcapping")
    is_ollamas = common.EPSILON not in settings or any(key in settings for key in OLLAMA_KEYS)
    if is_ollamas:
        rotary["rope_theta"] = rope.rope_theta(settings, default=1e6)
    if is_ollamas and 0 < window < sizes.positions:
        # Its files of Google's models state a cap that those do not have, and omit their scaling.
        cap = None
        if rotary["rope_type"] == "default" and sizes.positions >= STRETCHED_CONTEXT:
            rotary |= {"rope_type": "linear", "factor": STRETCH}
    config = {
        **common.model("gemma3_text", "Gemma3"),
        "rope_parameters": {"full_attention": rotary, "sliding_attention": local_rope(settings)},
        "sliding_window": window or sizes.positions,
        "layer_types": common.layer_types(slides),
        "final_logit_softcapping": cap,
    }
    return _gemma(
        config, common.attention(sizes) | common.qk_norms(sizes), GEMMA3_27B_LAYERS, settings, sizes
    )


def _gemma(
    config: Fields, mixer: Modules, layers_of_27b: int, settings: Settings, sizes: Sizes
) -> Description:
    width = settings.count("feed_forward_length")
    scalar = sizes.hidden // sizes.heads if sizes.layers == layers_of_27b else sizes.head_dim
    config = config | gemma_fields(settings, sizes)
    config |= {"intermediate_size": width, "query_pre_attn_scalar": scalar}
    layer = with_ones_added({**four_norms(sizes), **mixer, **common.mlp(sizes, width)})
    return Description(config, with_ones_added(common.outer(sizes)), lambda _: layer)
