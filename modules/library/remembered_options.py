"""Reads and writes models.yaml: the loading options that each model was last given in the page."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from halfbyte.modules.library.documents import (
    Document,
    boolean_field,
    naming_file,
    number_field,
    parse,
    text_field,
    to_yaml,
    write_atomically,
)
from halfbyte.modules.library.text import decode
from halfbyte.modules.model.options import checked_kv_bits

FILE_NAME = "models.yaml"
# LoadOptions' fields, and their other spellings in text-generation-webui's config-user.yaml.
SPELLINGS = {
    "bits": ("wbits",),
    "group_size": ("groupsize",),
    "context_size": ("ctx_size", "n_ctx", "max_seq_len"),
    "threads": (),
}
FIELDS = (*SPELLINGS, "family", "cpu_moe", "kv_bits")


def remembered(model: str, model_dirs: Sequence[Path], user_data: Path) -> dict[str, Any]:
    ours = user_data / FILE_NAME
    with naming_file(ours):
        models = _models(ours)
        for name in (model, model.replace("/", "_")):  # the folder of a Hub id
            if name in models:
                return _choices(models[name])
    for theirs in (folder / "config-user.yaml" for folder in model_dirs):
        with naming_file(theirs):
            if matching := [entry for pattern, entry in _read(theirs).items() if _matches(pattern, model)]:
                # It writes 0 for "not set".
                return {key: value for entry in matching for key, value in _choices(entry).items() if value}
    return {}


def remember(model: str, choices: Document, user_data: Path) -> None:
    path = user_data / FILE_NAME
    with naming_file(path):
        write_atomically(path, to_yaml({"models": {**_models(path), model: _choices(choices)}}))


def _read(path: Path) -> Document:
    return parse(decode(path.read_bytes())) if path.is_file() else {}


def _models(path: Path) -> dict[str, dict[str, Any]]:
    models = _read(path).get("models", {})
    if not isinstance(models, dict):
        raise ValueError("models should map each model's name to its options")
    return {name: _choices(entry) for name, entry in models.items()}


def _choices(entry: object) -> dict[str, Any]:
    if not isinstance(entry, dict):
        raise ValueError("a model's options should be lines of `key: value`")
    entry = {key: value for key, value in entry.items() if value not in (None, "None", "")}
    choices: dict[str, Any] = {
        field: number_field(entry, key, 0)
        for field, others in SPELLINGS.items()
        for key in (*others, field)
        if key in entry
    }
    if family := text_field(entry, "family", "model_type"):
        choices["family"] = family
    if boolean_field(entry, "cpu_moe", False):
        choices["cpu_moe"] = True
    if "kv_bits" in entry:
        choices["kv_bits"] = checked_kv_bits(int(number_field(entry, "kv_bits", 0)))
    return choices


def _matches(pattern: str, model: str) -> bool:
    """A key is a regular expression, but is saved as the name and `$` with nothing escaped."""
    try:
        return pattern == f"{model}$" or bool(re.match(pattern, model, re.IGNORECASE))
    except re.error:
        return False
