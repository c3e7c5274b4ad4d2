"""The registry of model families. Each turns a config into a DecoderSpec and a Layout of tensor names."""

import re
from typing import NamedTuple

from halfbyte.loaders.config import Config
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.families import (
    gemma,
    gemma4,
    glm4,
    gpt2,
    gpt_oss,
    gptj,
    gptneox,
    granite,
    idefics3,
    lfm2,
    llama,
    mistral3,
    mixtral,
    opt,
    phi3,
    qwen3_5,
    qwen3_moe,
    qwen3_vl,
    smollm3,
)
from halfbyte.loaders.families.family import Family, Layout
from halfbyte.loaders.spec import DecoderSpec

FAMILIES = (
    llama.FAMILY,
    opt.FAMILY,
    gptneox.FAMILY,
    gptj.FAMILY,
    gpt2.FAMILY,
    *gemma.FAMILIES,
    gemma4.FAMILY,
    *glm4.FAMILIES,
    gpt_oss.FAMILY,
    granite.FAMILY,
    idefics3.FAMILY,
    lfm2.FAMILY,
    mistral3.FAMILY,
    mixtral.FAMILY,
    phi3.FAMILY,
    qwen3_5.FAMILY,
    qwen3_moe.FAMILY,
    qwen3_vl.FAMILY,
    smollm3.FAMILY,
)


class Architecture(NamedTuple):
    spec: DecoderSpec
    layout: Layout
    model_type: str


def describe_model(config: Config, folder_name: str, requested: str | None = None) -> Architecture:
    """A model's architecture, by the family that its config names, or else `requested` or its folder."""
    known = ", ".join(model_type for family in FAMILIES for model_type in family.model_types)
    asked = _find(requested) if requested else None
    if requested and not asked:
        raise LoadError(f"--gptq-model-type {requested} is not one of {known}")
    architecture = next((str(name) for name in config.items("architectures")), "")
    stated = config.text("model_type", re.sub("(ForCausalLM|LMHeadModel|Model)$", "", architecture))
    found = _find(stated) if stated else asked or _find(folder_name.partition("-")[0])
    if not found and stated:
        raise LoadError(f"{folder_name} holds a {stated} model, and this works only for {known}")
    if not found:
        raise LoadError(f"{config.source} has no model_type; give --gptq-model-type, one of {known}")
    family, model_type = found
    if asked and asked[0] is not family:
        raise LoadError(f"{folder_name} holds a {stated} model, not {requested}; drop --gptq-model-type")
    if model_type in family.nested and "text_config" in config:
        config = _text_config(config)
    if not config.flag("is_causal", True):
        raise config.wrong("is_causal", "true, since such a model does not write text")
    return Architecture(*family.describe(config.with_defaults(family.defaults), model_type), model_type)


def falls_back(config: Config) -> bool:
    """Whether transformers may run a model whose family does not support its config."""
    found = _find(config.text("model_type", ""))
    return found is not None and found[0].falls_back


def has_no_family(config: Config, folder_name: str, requested: str | None = None) -> bool:
    """Whether the config names another architecture. `requested` must then name the same one."""
    stated = config.text("model_type", "")
    if not stated or _find(stated):
        return False
    if requested and _letters(requested) != _letters(stated):
        raise LoadError(f"{folder_name} holds a {stated} model, not {requested}; drop --gptq-model-type")
    return True


def _text_config(config: Config) -> Config:
    """The decoder's config in that of a model with towers. Either may say that the embeddings are tied."""
    text = config.section("text_config")
    if config.flag("tie_word_embeddings", False):
        return text.with_values(tie_word_embeddings=True)
    return text.with_defaults({"tie_word_embeddings": False}) if "tie_word_embeddings" in config else text


def _letters(name: str) -> str:
    """Without letter case and punctuation, so GPT-NeoX is gpt_neox."""
    return re.sub(r"[\W_]", "", name.lower())


def _find(name: str) -> tuple[Family, str] | None:
    for family in FAMILIES:
        for model_type in family.model_types:
            if _letters(name) == _letters(model_type):
                return family, model_type
    return None
