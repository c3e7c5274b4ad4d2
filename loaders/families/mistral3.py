"""Mistral 3: Mistral under a picture tower, and Ministral 3, whose queries grow with the position."""

from dataclasses import replace

from halfbyte.kernels.ops import QueryGrowth
from halfbyte.loaders.config import Config
from halfbyte.loaders.families.decoder import (
    decoder_layout,
    decoder_spec,
    read_attention,
    read_mlp,
    read_window,
)
from halfbyte.loaders.families.family import Family, Layout, layer_count
from halfbyte.loaders.families.rope import rope_section
from halfbyte.loaders.spec import DecoderSpec, LayerSpec

DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8}
MINISTRAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16,
    "original_max_position_embeddings": 16384,
    "attention_factor": 1,
    "llama_4_scaling_beta": 0.1,
}


def describe(config: Config, model_type: str) -> tuple[DecoderSpec, Layout]:
    decoder_type = config.text("model_type", "ministral3" if model_type == "ministral3" else "mistral")
    if decoder_type == "ministral3":
        config = config.with_defaults({"head_dim": 128, "rms_norm_eps": 1e-5})
        if not rope_section(config).values:
            config = config.with_values(rope_parameters=MINISTRAL_ROPE)
    elif decoder_type == "mistral":
        config = config.with_defaults({"sliding_window": 4096})
    else:
        raise config.unsupported("model_type", "mistral or ministral3")
    attention, positions = read_attention(config)
    attention = replace(attention, sliding_window=read_window(config, positions))
    if (rope := rope_section(config)).get("llama_4_scaling_beta"):
        growth = QueryGrowth(
            rope.number("llama_4_scaling_beta"), rope.count("original_max_position_embeddings")
        )
        attention = replace(attention, query_growth=growth)
    layers = (LayerSpec(attention, read_mlp(config)),) * layer_count(config)
    return decoder_spec(config, "mistral3", layers, positions), decoder_layout(config)


FAMILY = Family("mistral3", ("mistral3", "ministral3"), describe, DEFAULTS, nested=("mistral3",))
