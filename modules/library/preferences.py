"""A user's settings: the defaults, under the settings file, under what they changed in the page."""

import dataclasses
import json
import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from halfbyte.modules.engine.request import LARGE, MAX_STRING_CHARACTERS, MAX_STRINGS
from halfbyte.modules.library.documents import (
    VERSION_KEY,
    Document,
    boolean_field,
    naming_file,
    number_field,
    one_line,
    parse,
    text_field,
)
from halfbyte.modules.library.presets import DEFAULT_PRESET, NEUTRAL, Values, sampler_values
from halfbyte.modules.library.text import decode

logger = logging.getLogger(__name__)

THEMES = ("system", "light", "dark")
LARGEST_SEED = 2**53 - 1  # a larger one would be rounded, here and in the page


@dataclass(frozen=True, slots=True, kw_only=True)
class Preferences:
    """One user's settings. The names are text-generation-webui's, where it has the setting."""

    name1: str = "User"
    name2: str = "Assistant"  # in a chat with no character
    custom_system_message: str = ""
    character: str = ""  # of a new chat
    mode: str = "instruct"  # "chat" uses named speakers even if the model has a chat template
    max_new_tokens: int = 2048  # 0 is until the context is full
    truncation_length: int = 0  # 0 is the model's context
    seed: int = -1  # random
    stopping_strings: list[str] = field(default_factory=list)
    theme: str = "system"
    preset: str = DEFAULT_PRESET
    sampling: Values = field(default_factory=dict)  # in place of the preset's values

    def document(self) -> Document:
        fields = dataclasses.asdict(self)
        return {**{key: value for key, value in fields.items() if key != "sampling"}, **self.sampling}


def load_defaults(file: Path | None, user_data: Path) -> Preferences:
    """The default settings, from `file` or the one in the user-data folder. Neither is ever written."""
    usual = (user_data / name for name in ("settings.yaml", "settings.json"))
    file = file or next((path for path in usual if path.is_file()), None)
    if file is None:
        return Preferences()
    changes, unused = read_settings(str(file), file.read_bytes())
    if unused:
        logger.warning("%s has settings that halfbyte does not use: %s", file, ", ".join(unused))
    return Preferences(**changes)


def read_settings(file_name: str, data: bytes) -> tuple[dict[str, Any], list[str]]:
    """The fields of Preferences that the file sets, and the keys that mean nothing here."""
    with naming_file(file_name):
        document = parse(decode(data))
        known = {*_READERS, *NEUTRAL, "do_sample", "stop_at_newline", VERSION_KEY}
        return parse_preferences(document), [key for key in document if key not in known]


def parse_preferences(document: Document) -> dict[str, Any]:
    """Raises ValueError or RequestError for a value that cannot be used."""
    changes = {name: read(document, key) for key, (name, read) in _READERS.items() if key in document}
    if boolean_field(document, "stop_at_newline", False):
        changes["stopping_strings"] = [*changes.get("stopping_strings", []), "\n"]
    stops = changes.get("stopping_strings", [])
    if len(stops) > MAX_STRINGS or any(len(stop) > MAX_STRING_CHARACTERS for stop in stops):
        raise ValueError(
            f"stopping_strings may be at most {MAX_STRINGS} strings of {MAX_STRING_CHARACTERS} characters"
        )
    sampling = sampler_values(document)
    if sampling or "preset" in changes:
        changes["sampling"] = sampling
    return changes


def _name(document: Document, key: str) -> str:
    return one_line(text_field(document, key)) or getattr(Preferences(), key)


def _between(minimum: int, maximum: int = LARGE) -> Callable[[Document, str], int]:
    def read(document: Document, key: str) -> int:
        value = int(number_field(document, key, 0))
        if not minimum <= value <= maximum:
            raise ValueError(f"{key} is {value}, but must be between {minimum} and {maximum}")
        return value

    return read


def _one_of(meanings: dict[str, str]) -> Callable[[Document, str], str]:
    def read(document: Document, key: str) -> str:
        word = text_field(document, key)
        if word.lower() not in meanings:
            raise ValueError(f"{key} is {word!r}, but should be one of {', '.join(meanings)}")
        return meanings[word.lower()]

    return read


def _strings(document: Document, key: str) -> list[str]:
    strings = document[key]
    if isinstance(strings, str):
        try:
            strings = json.loads(f"[{strings.strip().rstrip(',')}]", strict=False)
        except json.JSONDecodeError:
            strings = None
    if not isinstance(strings, list):
        raise ValueError(f'{key} should be quoted strings between commas, such as "\\nYou:", "END"')
    return [text for string in strings if (text := text_field({key: string}, key))]


def _default_entry(document: Document, key: str) -> str:
    entries = document[key]
    return (isinstance(entries, dict) and text_field(entries, "default")) or DEFAULT_PRESET


_MODES = {"instruct": "instruct", "chat-instruct": "instruct", "chat": "chat", "cai-chat": "chat"}
# A file's key -> the field that it sets, and how to read it. Of two keys for one field, the later wins.
_READERS: dict[str, tuple[str, Callable[[Document, str], Any]]] = {
    "name1": ("name1", _name),
    "name2": ("name2", _name),
    "context": ("custom_system_message", text_field),
    "custom_system_message": ("custom_system_message", text_field),
    "character": ("character", text_field),
    "mode": ("mode", _one_of(_MODES)),
    "max_new_tokens": ("max_new_tokens", _between(0)),
    "chat_prompt_size": ("truncation_length", _between(0)),
    "truncation_length": ("truncation_length", _between(0)),
    "seed": ("seed", _between(-1, LARGEST_SEED)),
    "custom_stopping_strings": ("stopping_strings", _strings),
    "stopping_strings": ("stopping_strings", _strings),
    "dark_theme": ("theme", lambda document, key: "dark" if boolean_field(document, key, False) else "light"),
    "theme": ("theme", _one_of({theme: theme for theme in THEMES})),
    "presets": ("preset", _default_entry),
    "preset": ("preset", text_field),
}
