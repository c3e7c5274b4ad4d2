"""The registry of model families. Each turns a config into a DecoderSpec and a Layout of tensor names."""

import re
from typing import NamedTuple

from halfbyte.loaders.config import Config
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.families import gpt2, gptj, gptneox, llama, opt
from halfbyte.loaders.families.family import Family, Layout
from halfbyte.loaders.spec import DecoderSpec

FAMILIES = (llama.FAMILY, opt.FAMILY, gptneox.FAMILY, gptj.FAMILY, gpt2.FAMILY)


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
    return Architecture(*family.describe(config, model_type), model_type)


def has_no_family(config: Config, folder_name: str, requested: str | None = None) -> bool:
    """Whether the config names another architecture. `requested` must then name the same one."""
    stated = config.text("model_type", "")
    if not stated or _find(stated):
        return False
    if requested and _letters(requested) != _letters(stated):
        raise LoadError(f"{folder_name} holds a {stated} model, not {requested}; drop --gptq-model-type")
    return True


def _letters(name: str) -> str:
    """Without letter case and punctuation, so GPT-NeoX is gpt_neox."""
    return re.sub(r"[\W_]", "", name.lower())


def _find(name: str) -> tuple[Family, str] | None:
    for family in FAMILIES:
        for model_type in family.model_types:
            if _letters(name) == _letters(model_type):
                return family, model_type
    return None
