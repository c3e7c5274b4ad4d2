"""gpt-oss, as llama.cpp and as Ollama write it."""

from dataclasses import replace

from halfbyte.loaders.sources.gguf import rope
from halfbyte.loaders.sources.gguf.architectures import common, llama
from halfbyte.loaders.sources.gguf.architectures.architecture import Description
from halfbyte.loaders.sources.gguf.modules import Fusion, vector
from halfbyte.loaders.sources.gguf.settings import Settings
from halfbyte.loaders.sources.gguf.sizes import ExpertSizes, Sizes
from halfbyte.loaders.sources.gguf.stored import StoredTensors

SWIGLU_LIMIT = 7.0


def gpt_oss(settings: Settings, sizes: Sizes, stored: StoredTensors) -> Description:
    experts, rotary = ExpertSizes.read(settings, sizes), rope.whole_heads(settings, sizes, stored, "yarn")
    if rotary["rope_type"] == "yarn":
        rotary["truncate"] = settings.flag("rope.scaling.yarn_truncate", False)  # most files predate the key
    settings.require("rope.freq_base_swa", rotary["rope_theta"], "the same as in the other layers")
    config = {
        **common.model("gpt_oss", "GptOss"),
        **common.decoder_fields(settings, sizes, stored),
        **llama.mixtral_fields(experts),
        "rope_parameters": rotary,
        "sliding_window": settings.count(common.WINDOW),
        "layer_types": common.layer_types(common.sliding_layers(settings, sizes, period=2)),
        "swiglu_limit": SWIGLU_LIMIT,
    }
    # attn_out, ffn_norm and a bare attn_sinks are Ollama's names.
    mixer = common.attention(sizes)
    mixer[stored.spelling("attn_output", "attn_out")] = mixer.pop("attn_output")
    sinks = "attn_sinks" if stored.in_any_layer("attn_sinks") else "attn_sinks.weight"
    routed = common.routed(sizes, experts, "mlp.router")
    layer = {
        **common.norms(sizes, stored.spelling("post_attention_norm", "ffn_norm")),
        **mixer,
        sinks: vector("self_attn.sinks", sizes.heads),
        **{role: replace(module, bias="always") for role, module in routed.items()},
    }
    # Ollama may leave the gate's rows and the up's alternating, as the original has them.
    alternating = Fusion((("ffn_gate_exps", 1), ("ffn_up_exps", 1)), experts.width)
    return Description(
        config, common.outer(sizes), lambda _: layer, fusions={"ffn_gate_up_exps": alternating}
    )
