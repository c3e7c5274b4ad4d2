"""Reads JSON and YAML as people save them, and writes files whole or not at all."""

import contextlib
import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.modules.library.errors import BadFile
from halfbyte.modules.library.pauses import PAUSES

VERSION_KEY = "halfbyte"  # in every document that we write
FIRST_VERSION = 1  # a document states the oldest version that reads all of it

Document = Mapping[str, Any]


@contextlib.contextmanager
def naming_file(name: object) -> Iterator[None]:
    """Puts the file's name before any complaint about its contents."""
    try:
        yield
    except BadFile:
        raise
    except (ValueError, HalfbyteError) as error:
        raise BadFile(f"{name}: {error}") from None
    except RecursionError:
        raise BadFile(f"{name}: it is nested too deeply") from None


def parse(text: str, newest: int = FIRST_VERSION) -> Document:
    """A JSON or YAML map; no text is an empty one. A version of ours after `newest` is refused."""
    document = _load(strip_paste_artifacts(text))
    if document is None:
        return {}
    if not isinstance(document, dict):
        raise ValueError("it should be a JSON object or YAML lines of `key: value`")
    version = number_field(document, VERSION_KEY, FIRST_VERSION)
    if version > newest:
        raise ValueError(f"a newer halfbyte wrote it (format {version:g}, not {newest}); upgrade to read it")
    return {str(key): value for key, value in document.items() if value is not None}


def text_field(document: Document, *keys: str) -> str:
    """The first of these fields that holds text."""
    for key in keys:
        value = document.get(key)
        if isinstance(value, list | dict):
            raise ValueError(f"{key} should be text, not a list or a map; put quotes around it")
        if value is not None and value != "":
            return replace_lone_surrogates(str(value)).replace("\r\n", "\n")
    return ""


def text_list(document: Document, key: str) -> tuple[str, ...]:
    """The texts in a list, without the blank ones. A single text is a list of one."""
    value = document.get(key)
    texts = (text_field({key: each}, key).strip() for each in (value if isinstance(value, list) else [value]))
    return tuple(filter(None, texts))


def replace_lone_surrogates(text: str) -> str:
    """JSON can spell half of a surrogate pair, which can be neither stored nor tokenized."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def one_line(text: str) -> str:
    """The text on one line, for a name or a title that has to survive in a page's fields."""
    return " ".join(re.sub(r"[\x00-\x1f\x7f]", " ", replace_lone_surrogates(text)).split())


def number_field(document: Document, key: str, default: float) -> float:
    """An integer if `default` is one."""
    value = document.get(key, default)
    try:
        result = float(value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not math.isfinite(result) or (isinstance(default, int) and not result.is_integer()):
        shown = "a list or a map" if isinstance(value, list | dict) else repr(value)
        kind = "a whole number" if isinstance(default, int) else "a number such as 0.5"
        raise ValueError(f"{key} is {shown}, but should be {kind}")
    return int(result) if isinstance(default, int) else result


def boolean_field(document: Document, key: str, default: bool) -> bool:
    word = (text_field(document, key) or str(default)).lower()
    if word not in ("true", "yes", "on", "1", "false", "no", "off", "0"):
        raise ValueError(f"{key} is {word!r}, but should be true or false")
    return word in ("true", "yes", "on", "1")


def to_yaml(document: Document) -> bytes:
    fields = {VERSION_KEY: FIRST_VERSION, **document}
    text = yaml.safe_dump(fields, allow_unicode=True, sort_keys=False)
    # PyYAML reads an unescaped U+0085 back as a space.
    return (yaml.safe_dump(fields, sort_keys=False) if "\x85" in text else text).encode()


def write_atomically(path: Path, data: bytes) -> None:
    from fsspec.utils import atomic_write  # slow to import, and a command that only reads needs none of it

    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(str(path)) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def strip_paste_artifacts(text: str) -> str:
    """Without what copying from a chat or a web page adds. Every line keeps its number."""
    text = re.sub(r"\A(\s*)```\w*(\n.*\n)```\s*\Z", r"\1\2", text, flags=re.DOTALL)
    text = re.sub(r"\A(\s*//.*\n)+", lambda comments: "\n" * comments[0].count("\n"), text)
    return re.sub(r"^(\w+):\xa0", r"\1: ", text, flags=re.MULTILINE) if "\xa0" in text else text


def _load(text: str) -> object:
    if text.lstrip().startswith("{"):
        try:
            return json.loads(text, strict=False, **PAUSES)
        except json.JSONDecodeError as error:
            if not re.match(r"\s*\{\s*\w+:", text):  # which is YAML's spelling
                raise ValueError(f"line {error.lineno} is not valid JSON ({error.msg})") from None
    try:
        return yaml.load(text, _PlainLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise ValueError(f"line {line} is not valid YAML ({error.problem})") from None
    except yaml.YAMLError as error:
        raise ValueError(f"it is not valid YAML ({str(error).splitlines()[0]})") from None


class _PlainLoader(yaml.SafeLoader):
    """A YAML loader that leaves scalars as text, so that a character may be called No or 007."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        tag = super().resolve(kind, value, implicit)
        guessed = tag.rpartition(":")[2] in ("bool", "int", "float", "timestamp", "value")
        return self.DEFAULT_SCALAR_TAG if guessed else tag
