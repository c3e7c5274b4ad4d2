"""The config and tokenizer files of a converted model, brought up to date where today's readers need it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from halfbyte.loaders.checkpoints.checkpoint import Checkpoint
from halfbyte.loaders.checkpoints.native import NativeCheckpoint
from halfbyte.loaders.config import Config
from halfbyte.loaders.tokenizer.tokenizer import load_tokenizer
from halfbyte.modules.convert.shards import write_json


def write_config_files(
    model: Checkpoint,
    folder: Path,
    quantization: Mapping[str, Any] | None,
    dtype: str | None,
) -> None:
    """Writes all but the weights. `dtype` is as a config spells it; None keeps the source's."""
    model.source.save_tokenizer(folder)
    config = dict(model.source.config.values)
    for key in ("quantization_config", "compression_config"):  # the second is early compressed-tensors'
        config.pop(key, None)
    if isinstance(model, NativeCheckpoint) and "model_type" not in model.source.config:
        config["model_type"] = model.model_type
    if dtype:
        config |= {key: dtype for key in ("dtype", "torch_dtype") if key in config} or {"torch_dtype": dtype}
    if quantization:
        config["quantization_config"] = quantization
        write_json(folder / "quantize_config.json", quantization)
    write_json(folder / "config.json", config)
    if isinstance(model, NativeCheckpoint):
        _repair_early_llama(folder, model.spec.max_position_embeddings)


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
