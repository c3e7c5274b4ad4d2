"""Idefics3 and SmolVLM, which are LLaMA beside a tower."""

from halfbyte.loaders.config import Config
from halfbyte.loaders.families import llama
from halfbyte.loaders.families.family import Family, Layout
from halfbyte.loaders.spec import DecoderSpec

MODEL_TYPES = ("idefics3", "smolvlm")
DEFAULTS = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "vocab_size": 32000,
}


def describe(config: Config, model_type: str) -> tuple[DecoderSpec, Layout]:
    if config.text("model_type", "llama") != "llama":
        raise config.unsupported("model_type", "llama")
    return llama.describe(config, "llama")


FAMILY = Family("llama", MODEL_TYPES, describe, DEFAULTS, nested=MODEL_TYPES)
