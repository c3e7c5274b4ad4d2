"""Granite, dense or with experts: LLaMA with four multipliers."""

from halfbyte.loaders.sources.gguf.architectures import common, llama
from halfbyte.loaders.sources.gguf.architectures.architecture import Description
from halfbyte.loaders.sources.gguf.settings import Settings
from halfbyte.loaders.sources.gguf.sizes import ExpertSizes, Sizes
from halfbyte.loaders.sources.gguf.stored import StoredTensors


def granite(settings: Settings, sizes: Sizes, stored: StoredTensors) -> Description:
    settings.require("rope.scaling.finetuned", True, "true, since in Granite false turns the rotation off")
    config = {
        **llama.llama_fields(settings, sizes, stored),
        "attention_multiplier": settings.nonzero("attention.scale") or sizes.head_dim**-0.5,
        "embedding_multiplier": settings.nonzero("embedding_scale") or 1.0,
        "residual_multiplier": settings.nonzero("residual_scale") or 1.0,
        "logits_scaling": settings.number("logit_scale", above=1e-6, most=1e6),
    }
    mixer = common.paired_attention(sizes)
    if not settings.get("expert_count", 0):
        return llama.dense(common.model("granite", "Granite") | config, mixer, settings, sizes, stored)
    settings.require("expert_shared_feed_forward_length", 0, "0, since Granite's shared experts do not run")
    experts = ExpertSizes.read(settings, sizes)
    config = common.model("granitemoe", "GraniteMoe") | config | llama.mixtral_fields(experts)
    routed = common.routed(sizes, experts, "block_sparse_moe.router.layer", "block_sparse_moe.experts")
    layer = common.norms(sizes) | mixer | routed
    return Description(config, common.outer(sizes), lambda _: layer)
