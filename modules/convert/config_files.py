"""The config and tokenizer files of a converted model, brought up to date where today's readers need it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from halfbyte.loaders.checkpoints.checkpoint import Checkpoint
from halfbyte.loaders.checkpoints.native import NativeCheckpoint
from halfbyte.loaders.config import Config
from halfbyte.loaders.tokenizer.tokenizer import load_tokenizer
from halfbyte.modules.convert.shards import write_json
from halfbyte.modules.convert.towers import carry_over
from halfbyte.modules.convert.transformers_layout import CYCLED

DTYPE_KEYS = ("dtype", "torch_dtype")


def write_config_files(
    model: Checkpoint,
    folder: Path,
    quantization: Mapping[str, Any] | None,
    dtype: str | None,
) -> None:
    """Writes all but the weights. `dtype` is as a config spells it; None keeps the source's."""
    model.source.save_tokenizer(folder)
    carry_over(model, folder)
    # The second key is early compressed-tensors'. Only floats can have their value heads put in order.
    dropped = {"quantization_config", "compression_config", *(() if quantization else (CYCLED,))}
    config = _updated(model.source.config.values, dropped, dtype)
    for key, inner in config.items():  # those of a decoder and its towers
        if key.endswith("_config") and isinstance(inner, dict):
            config[key] = _updated(inner, dropped, dtype)
    if isinstance(model, NativeCheckpoint) and "model_type" not in model.source.config:
        config["model_type"] = model.model_type
    if dtype and not config.keys() & DTYPE_KEYS:
        config["torch_dtype"] = dtype
    if quantization:
        config["quantization_config"] = quantization
        write_json(folder / "quantize_config.json", quantization)
    write_json(folder / "config.json", config)
    if isinstance(model, NativeCheckpoint):
        _repair_early_llama(folder, model.spec.max_position_embeddings)


def stated_dtype(config: Config) -> object:
    """The type that a config gives its weights, or else its decoder's."""
    values = (one.get(key) for one in (config, config.section("text_config")) for key in DTYPE_KEYS)
    return next(filter(None, values), None)


def _updated(values: Mapping[str, Any], dropped: set[str], dtype: str | None) -> dict[str, Any]:
    kept = {key: value for key, value in values.items() if key not in dropped}
    return kept | {key: dtype for key in DTYPE_KEYS if dtype and key in kept}


def _repair_early_llama(folder: Path, positions: int) -> None:
    """Corrects a March 2023 folder's misspelled classes, wrong token ids and missing special tokens."""
    if Config.read(folder / "config.json").get("architectures") == ["LLaMAForCausalLM"]:
        _update(folder / "config.json", architectures=["LlamaForCausalLM"], max_position_embeddings=positions)
    settings = folder / "tokenizer_config.json"
    stated = Config.read(settings, optional=True)
    name = stated.get("tokenizer_class")  # many people have corrected this, and nothing else
    if name != "LLaMATokenizer" and (name, stated.get("bos_token")) != ("LlamaTokenizer", ""):
        return
    tokenizer = load_tokenizer(folder)
    named = tokenizer.named_tokens
    _update(settings, tokenizer_class="LlamaTokenizer", add_bos_token=tokenizer.adds_bos, **named)
    ids = {
        f"{key}_id": tokenizer.backend.token_to_id(named.get(key, "")) for key in ("bos_token", "pad_token")
    }
    ends = sorted(tokenizer.eos_ids)
    for path in filter(Path.exists, [folder / "config.json", folder / "generation_config.json"]):
        _update(path, **ids, eos_token_id=ends[0] if len(ends) == 1 else ends)


def _update(path: Path, **changes: object) -> None:
    write_json(path, {**Config.read(path).values, **changes})
