"""LLaMA, and Mistral, Qwen2 and Qwen3, which add sliding windows, QKV biases and QK norms to it."""

from dataclasses import replace

from halfbyte.loaders.config import Config
from halfbyte.loaders.families.decoder import decoder_layout, decoder_spec, read_attention, read_mlp
from halfbyte.loaders.families.family import Family, Layout, layer_count
from halfbyte.loaders.spec import DecoderSpec, LayerSpec


def describe(config: Config, model_type: str) -> tuple[DecoderSpec, Layout]:
    is_qwen3 = model_type == "qwen3"
    # March 2023 configs have only max_sequence_length; some scaled models give their context there.
    positions = max(config.count("max_position_embeddings", 1), config.count("max_sequence_length", 1))
    config = config.with_values(max_position_embeddings=positions if positions > 1 else 2048)
    if is_qwen3 and "head_dim" not in config:
        config = config.with_values(head_dim=128)
    attention, positions = read_attention(config)
    mlp, windows = read_mlp(config), _sliding_windows(config, model_type, layer_count(config))
    layers = (LayerSpec(replace(attention, qk_norm=is_qwen3, sliding_window=size), mlp) for size in windows)
    layout = replace(decoder_layout(config), biased_role="query" if model_type == "qwen2" else None)
    return decoder_spec(config, "llama", layers, positions), layout


def _sliding_windows(config: Config, model_type: str, layers: int) -> tuple[int | None, ...]:
    is_mistral = model_type == "mistral"
    enabled = is_mistral or (model_type != "llama" and config.flag("use_sliding_window", False))
    if not enabled or config.values.get("sliding_window", 4096) is None:  # null is no window; absent is 4096
        return (None,) * layers
    window = config.count("sliding_window", 4096)
    if kinds := config.items("layer_types"):
        if len(kinds) != layers or any(kind not in ("full_attention", "sliding_attention") for kind in kinds):
            raise config.wrong(
                "layer_types", f"full_attention or sliding_attention for each of {layers} layers"
            )
        return tuple(window if kind == "sliding_attention" else None for kind in kinds)
    first = 0 if is_mistral else config.count("max_window_layers", 28, minimum=0)
    return tuple(window if index >= first else None for index in range(layers))


FAMILY = Family("llama", ("llama", "mistral", "qwen2", "qwen3"), describe, falls_back=False)
