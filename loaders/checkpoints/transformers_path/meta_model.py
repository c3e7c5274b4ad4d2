"""A meta model: a transformers model whose parameters have shapes and no values.

It is built from transformers' own classes, and never from a repository's.
"""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM, DynamicCache

from halfbyte.loaders.config import Config
from halfbyte.loaders.errors import LoadError

# The cache layers that hold one key and one value for each token, or nothing.
PAGEABLE_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer")
# Keys that choose code to run, or that make a layer reach into its linears' weights.
DROPPED_KEYS = ("auto_map", "quantization_config", "slow_but_exact", "return_dict", "output_attentions")


@dataclass(frozen=True, slots=True)
class TransformersSpec:
    """The ModelShape of a model that runs through transformers."""

    family: str
    vocab_size: int
    max_position_embeddings: int
    kv_bytes_per_token: int


def read_config(model_config: Config, folder_name: str) -> Any:
    """transformers' config of the text decoder. Raises LoadError for a model that cannot be served."""
    model_type = model_config.text("model_type")
    if model_type not in CONFIG_MAPPING:
        raise LoadError(
            f"{folder_name} holds a {model_type} model, which neither halfbyte nor transformers knows; "
            "a repository's own code is never run, so upgrade transformers or choose another model"
        )
    try:
        config = CONFIG_MAPPING[model_type](**_cleaned(dict(model_config.values)))
        is_seq2seq = config.is_encoder_decoder
        if getattr(config, "text_config", None) is not None:
            config = config.text_config
        is_decoder = not is_seq2seq and getattr(config, "is_decoder", True)
        model_class = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None) if is_decoder else None
        layers = DynamicCache(config=config).layers if model_class else []
    except Exception as error:  # each config class checks its fields in its own way
        raise failure(f"{model_config.source} does not describe a {model_type} model", error) from error
    if model_class is None:
        raise LoadError(
            f"{folder_name} holds a {model_type} model, which is not a decoder-only language model"
        )
    if any(type(layer).__name__ not in PAGEABLE_LAYERS for layer in layers):
        raise LoadError(
            f"{folder_name} holds a {model_type} model, whose layers keep other state than keys and values; "
            "halfbyte runs attention-only models"
        )
    return config


def build_meta_model(config: Any) -> Any:
    """The model with its parameters on the meta device. Its buffers, such as rotary frequencies, are real."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), requires_grad=False)

    # SDPA leaves out soft-capping without a word.
    fused = getattr(MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], "_supports_sdpa", False)
    attention = "sdpa" if fused and not getattr(config, "attn_logit_softcapping", None) else "eager"
    try:
        with register_module_parameter_registration_hook(to_meta), warnings.catch_warnings(action="ignore"):
            return AutoModelForCausalLM.from_config(
                config, dtype=torch.float32, attn_implementation=attention, trust_remote_code=False
            ).eval()
    except Exception as error:
        raise failure(f"transformers cannot build this {config.model_type} model", error) from error


def describe(config: Any, family: str, vocab_size: int) -> TransformersSpec:
    """The model's shape.

    The KV size is an estimate: the pages take their shapes from what the model stores.
    """

    def first(*keys: str, default: int) -> int:
        return next((value for key in keys if isinstance(value := getattr(config, key, None), int)), default)

    heads = first("num_attention_heads", default=1)
    one_head = getattr(config, "multi_query", False) and not getattr(
        config, "new_decoder_architecture", False
    )
    kv_heads = 1 if one_head else first("num_key_value_heads", default=heads)
    head_dim = first("head_dim", default=first("hidden_size", default=heads) // heads)
    positions = first("max_position_embeddings", "max_seq_len", "seq_length", default=2048)
    kv_bytes = 4 * first("num_hidden_layers", default=1) * kv_heads * head_dim
    return TransformersSpec(family, vocab_size, positions, kv_bytes)


def failure(what: str, error: Exception) -> LoadError:
    reason = " ".join(str(error).split())[:200] or type(error).__name__
    return LoadError(f"{what} ({reason}); check config.json against the original's")


def _cleaned(values: dict[str, Any]) -> dict[str, Any]:
    """A config without the keys that choose code: an attention implementation may name a kernel to fetch."""
    return {
        key: _cleaned(value) if isinstance(value, dict) else value
        for key, value in values.items()
        if not (key.startswith("_") or key.endswith("_implementation") or key in DROPPED_KEYS)
    }
