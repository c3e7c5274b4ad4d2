"""SmolLM3: LLaMA with no rotation in every fourth layer."""

from dataclasses import replace

from halfbyte.loaders.config import Config
from halfbyte.loaders.families.decoder import (
    FULL,
    SLIDING,
    decoder_layout,
    decoder_spec,
    layer_kinds,
    read_attention,
    read_mlp,
    read_window,
)
from halfbyte.loaders.families.family import Family, Layout, layer_count
from halfbyte.loaders.spec import DecoderSpec, LayerSpec

DEFAULTS = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "rope_theta": 2e6,
    "tie_word_embeddings": True,
}


def describe(config: Config, model_type: str) -> tuple[DecoderSpec, Layout]:
    attention, positions = read_attention(config)
    count, period = layer_count(config), config.count("no_rope_layer_interval", 4)
    # Despite its name, the list has 1 for a layer that rotates.
    rotates = config.ids("no_rope_layers") or [(index + 1) % period for index in range(count)]
    if len(rotates) < count:
        raise config.wrong("no_rope_layers", f"0 or 1 for each of {count} layers")
    kinds = [FULL if rotates[index] else SLIDING for index in range(count)]
    if "layer_types" in config:
        kinds = layer_kinds(config, SLIDING)
    window = read_window(config, positions) if config.flag("use_sliding_window", False) else None
    mixers = (
        replace(
            attention,
            rotary=attention.rotary if rotates[index] else None,
            sliding_window=window if kind == SLIDING else None,
        )
        for index, kind in enumerate(kinds)
    )
    layers = (LayerSpec(mixer, read_mlp(config)) for mixer in mixers)
    return decoder_spec(config, "smollm3", layers, positions), decoder_layout(config)


FAMILY = Family("smollm3", ("smollm3",), describe, DEFAULTS)
