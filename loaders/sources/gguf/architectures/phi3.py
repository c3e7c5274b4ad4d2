"""Phi-3 and Phi-4, whose fused matrices a file keeps as they are."""

from halfbyte.loaders.sources.gguf import rope
from halfbyte.loaders.sources.gguf.architectures import common
from halfbyte.loaders.sources.gguf.architectures.architecture import Description
from halfbyte.loaders.sources.gguf.modules import linear
from halfbyte.loaders.sources.gguf.settings import Settings
from halfbyte.loaders.sources.gguf.sizes import Sizes
from halfbyte.loaders.sources.gguf.stored import StoredTensors


def phi3(settings: Settings, sizes: Sizes, stored: StoredTensors) -> Description:
    width, window = settings.count("feed_forward_length"), settings.count(common.WINDOW, 0, least=0)
    config = {
        **common.model("phi3", "Phi3"),
        **common.decoder_fields(settings, sizes, stored),
        "intermediate_size": width,
        "rope_parameters": rope.part_of_heads(settings, sizes, stored),
        "original_max_position_embeddings": rope.trained_positions(settings, sizes),
        "sliding_window": window if 0 < window < sizes.positions else None,
    }
    layer = {
        **common.norms(sizes),
        "attn_qkv": linear("self_attn.qkv_proj", sizes.queries + 2 * sizes.keys, sizes.hidden),
        "attn_output": linear("self_attn.o_proj", sizes.hidden, sizes.queries),
        **common.fused_mlp(sizes, width),
    }
    return Description(config, common.outer(sizes), lambda _: layer)
