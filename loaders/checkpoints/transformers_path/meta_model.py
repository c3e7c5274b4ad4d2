"""A meta model: a transformers model whose parameters have shapes and no values.

It is built from transformers' own classes, and never from a repository's.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
)

from halfbyte.loaders.cache_shape import CacheShape
from halfbyte.loaders.config import Config
from halfbyte.loaders.errors import LoadError

# Keys that choose code to run, or that make a layer reach into its linears' weights.
DROPPED_KEYS = ("auto_map", "quantization_config", "slow_but_exact", "return_dict", "output_attentions")


@dataclass(frozen=True, slots=True)
class TransformersSpec:
    """The ModelShape of a model that runs through transformers."""

    family: str
    vocab_size: int
    max_position_embeddings: int
    measure_cache: Callable[[], CacheShape]  # runs the model, which converting it has no need of

    @property
    def cache(self) -> CacheShape:
        return self.measure_cache()

    @property
    def kv_bytes_per_token(self) -> int:
        return self.cache.full_bytes


def read_config(model_config: Config, folder_name: str) -> Any:
    """transformers' config of the text decoder, or of the whole model if that has no class of its own.

    Raises LoadError for a model that cannot be served.
    """
    model_type = model_config.text("model_type")
    if model_type not in CONFIG_MAPPING:
        raise LoadError(
            f"{folder_name} holds a {model_type} model, which neither halfbyte nor transformers knows; "
            "a repository's own code is never run, so upgrade transformers or choose another model"
        )
    try:
        config = CONFIG_MAPPING[model_type](**_cleaned(dict(model_config.values)))
        text = getattr(config, "text_config", None) or config
        is_tied = any(getattr(one, "tie_word_embeddings", False) for one in (config, text))
        # Older files state is_decoder for every model, and it means something only to those that declare it.
        is_decoder = not config.is_encoder_decoder and (
            not hasattr(type(text), "is_decoder") or text.is_decoder
        )
        if type(text) in MODEL_FOR_CAUSAL_LM_MAPPING:
            config = text
        elif text is config or type(config) not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            is_decoder = False
        config.tie_word_embeddings = is_tied
    except Exception as error:  # each config class checks its fields in its own way
        raise failure(f"{model_config.source} does not describe a {model_type} model", error) from error
    if not is_decoder:
        raise LoadError(
            f"{folder_name} holds a {model_type} model, which is not a decoder-only language model"
        )
    return config


def is_wrapped(config: Any) -> bool:
    """Whether a result of `read_config` is that of a model with towers, and not that of its decoder."""
    return type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING


def build_meta_model(config: Any) -> Any:
    """The model with its parameters on the meta device. Its buffers, such as rotary frequencies, are real."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), requires_grad=False)

    classes, builder = (
        (MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoModelForImageTextToText)
        if is_wrapped(config)
        else (MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM)
    )
    try:
        # SDPA leaves out soft-capping without a word.
        is_capped = getattr(config.get_text_config(), "attn_logit_softcapping", None)
        fused = getattr(classes[type(config)], "_supports_sdpa", False) and not is_capped
        with register_module_parameter_registration_hook(to_meta), warnings.catch_warnings(action="ignore"):
            model = builder.from_config(
                config,
                dtype=torch.float32,
                attn_implementation="sdpa" if fused else "eager",
                trust_remote_code=False,
            )
        if is_wrapped(config):
            _drop_towers(model)
        return model.eval()
    except Exception as error:
        raise failure(f"transformers cannot build this {config.model_type} model", error) from error


def _drop_towers(model: Any) -> None:
    decoder, base = model.get_decoder(), model.base_model
    if decoder not in base.children():
        raise ValueError("its text decoder is not a part of its own")
    for name, part in list(base.named_children()):
        if part is not decoder:
            setattr(base, name, nn.Identity())


def describe(
    config: Any, family: str, vocab_size: int, measure_cache: Callable[[], CacheShape]
) -> TransformersSpec:
    keys = "max_position_embeddings", "max_seq_len", "seq_length"
    stated = (getattr(config.get_text_config(), key, None) for key in keys)
    positions = next((value for value in stated if isinstance(value, int)), 2048)
    return TransformersSpec(family, vocab_size, positions, measure_cache)


def failure(what: str, error: Exception) -> LoadError:
    reason = " ".join(str(error).split())[:200] or type(error).__name__
    return LoadError(f"{what} ({reason}); check config.json against the original's")


def _cleaned(value: Any) -> Any:
    """A config without the keys that choose code: an attention implementation may name a kernel to fetch."""
    if isinstance(value, list):
        return list(map(_cleaned, value))
    if not isinstance(value, dict):
        return value
    if list(value) == ["__float__"]:  # how transformers writes an infinity
        return float(value["__float__"])
    return {
        key: _cleaned(inner)
        for key, inner in value.items()
        if not (key.startswith("_") or key.endswith("_implementation") or key in DROPPED_KEYS)
    }
