"""Named sets of sampler values: ours, and text-generation-webui's YAML and `key=value` files."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path, PurePath

from halfbyte.modules.engine.request import Sampling
from halfbyte.modules.library.document_folder import DocumentFolder, unique_name
from halfbyte.modules.library.documents import (
    VERSION_KEY,
    Document,
    boolean_field,
    naming_file,
    number_field,
    parse,
    text_field,
)
from halfbyte.modules.library.errors import ActionError, NotFound
from halfbyte.modules.library.text import decode

Values = dict[str, float]  # by the names of Sampling's fields

# Sampling's numbers and switches, at the values that turn them off.
NEUTRAL: Mapping[str, float] = {
    field.name: field.default
    for field in dataclasses.fields(Sampling)
    if isinstance(field.default, int | float)
}
DEFAULT_PRESET = "Balanced"
BUILT_IN: Mapping[str, Values] = {
    "Balanced": {"temperature": 0.7, "top_k": 40, "top_p": 0.9, "repetition_penalty": 1.05},
    "Creative": {"temperature": 1.0, "min_p": 0.05, "dry_multiplier": 0.8},
    "Precise": {"temperature": 0.2, "top_p": 0.9},
    "Deterministic": {"temperature": 0.0},
    "Model defaults": {},
}
ALIASES = {
    "temp": "temperature",
    "typical": "typical_p",
    "rep_pen": "repetition_penalty",
    "rep_pen_range": "repetition_penalty_range",
    "presence_pen": "presence_penalty",
    "freq_pen": "frequency_penalty",
}
# Samplers that we lack go unmentioned when they are off, which for these is 1 and for the others 0.
OFF_AT_ONE = ("num_beams", "length_penalty", "encoder_repetition_penalty", "tfs", "guidance_scale")


class Presets:
    def __init__(self, user_data: Path) -> None:
        self._files = DocumentFolder(user_data / "presets", lambda name, data: read_preset(name, data)[:2])

    def names(self) -> list[str]:
        return list(self._all())

    def get(self, name: str) -> Values:
        presets = self._all()
        if name not in presets:
            raise NotFound(f"There is no preset called {name!r}; choose one of {', '.join(presets)}")
        return dict(presets[name])

    def save(self, name: str, values: Document) -> None:
        """Saves a preset. It hides a built-in preset of the same name until it is deleted."""
        self._files.save(name, {"name": name, **sampler_values(values)})

    def is_saved(self, name: str) -> bool:
        return name in self._files.entries()

    def delete(self, name: str) -> None:
        entry = self._files.entries().get(name)
        if entry is None:
            self.get(name)
            raise ActionError(f"{name} is built in, so it cannot be deleted")
        self._files.delete(entry[0])

    def add_file(self, file_name: str, data: bytes) -> tuple[str, list[str]]:
        """Returns the name that it got, which replaces nothing, and the keys that were left out."""
        name, values, unused = read_preset(file_name, data)
        with self._files.lock:
            presets = self._all()
            name = unique_name(name, [other for other, held in presets.items() if held != values])
            if name not in presets:
                self.save(name, values)
        return name, unused

    def _all(self) -> dict[str, Values]:
        return {**BUILT_IN, **{name: values for name, (_, values) in self._files.entries().items()}}


def read_preset(file_name: str, data: bytes) -> tuple[str, Values, list[str]]:
    """Its name, its values, and the keys that are set but mean nothing here."""
    with naming_file(file_name):
        text = decode(data)
        assignments = re.match(r"(\s*#.*\n)*\s*\w+\s*=", text)  # by its first line that is no comment
        document = _assignments(text) if assignments else parse(text)
        document = {ALIASES.get(key, key): value for key, value in document.items()}
        if VERSION_KEY not in document and not document.keys() & {*NEUTRAL, "do_sample"}:
            raise ValueError("it is not a preset, since it sets no sampler value such as temperature")
        if assignments:
            values = sampler_values({"top_k": 50, **document})
            values["temperature"] = min(values.get("temperature", 1.0), 1.99)
        elif VERSION_KEY not in document and "repetition_penalty" in document:
            values = sampler_values({"repetition_penalty_range": 1024, **document})
        else:
            values = sampler_values(document)
        name = (VERSION_KEY in document and text_field(document, "name")) or PurePath(file_name).stem
        known = {*NEUTRAL, "do_sample", "name", "tokens", VERSION_KEY}
        return name, values, [key for key in document if key not in known and not _is_off(key, document[key])]


def sampler_values(document: Document) -> Values:
    """The sampler fields that it has, as numbers that the engine takes."""
    values = {
        key: boolean_field(document, key, neutral)
        if isinstance(neutral, bool)
        else number_field(document, key, neutral)
        for key, neutral in NEUTRAL.items()
        if key in document
    }
    if not boolean_field(document, "do_sample", True):
        values["temperature"] = 0.0
    to_sampling(values)
    return values


def to_sampling(values: Values, seed: int | None = None) -> Sampling:
    return Sampling(**values, seed=seed)  # type: ignore[arg-type]


def _assignments(text: str) -> Document:
    """The values stay text: the files' first reader ran them as code."""
    document = {}
    for index, line in enumerate(text.split("\n"), 1):
        line = line.partition("#")[0].strip().rstrip(",")
        key, equals, value = line.partition("=")
        if line and not equals:
            raise ValueError(f"line {index} should be `key=value`")
        if line:
            document[key.strip()] = value.strip()
    return document


def _is_off(key: str, value: object) -> bool:
    off = ("1", "1.0") if key in OFF_AT_ONE else ("0", "0.0", "false", "")
    return not isinstance(value, list | dict) and str(value).lower() in off
