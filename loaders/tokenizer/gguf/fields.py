"""Typed access to a GGUF's metadata, with errors that name the file and the key."""

import math
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from halfbyte.loaders.errors import LoadError

WAY_OUT = "download the file again, or add --tokenizer with the original model's name, folder or id"


@dataclass(frozen=True, slots=True)
class Fields:
    """The keys that start with `prefix`."""

    metadata: Mapping[str, Any]
    path: Path
    prefix: str = "tokenizer.ggml."

    def __contains__(self, key: str) -> bool:
        return self.prefix + key in self.metadata

    def under(self, prefix: str) -> "Fields":
        return Fields(self.metadata, self.path, prefix)

    def names(self) -> list[str]:
        return [key.removeprefix(self.prefix) for key in self.metadata if key.startswith(self.prefix)]

    def require(self, key: str) -> Any:
        if key not in self:
            raise self.fault(f"{self.prefix}{key} is missing")
        return self.metadata[self.prefix + key]

    def text(self, key: str) -> str:
        """A string, which is empty if the key is absent."""
        value = self.metadata.get(self.prefix + key, "")
        if not isinstance(value, str):
            raise self.wrong(key, "a string")
        return value

    def flag(self, key: str, default: bool) -> bool:
        value = self.metadata.get(self.prefix + key, default)
        if not isinstance(value, int) or value not in (0, 1):
            raise self.wrong(key, "true or false")
        return bool(value)

    def token_id(self, key: str, tokens: int) -> int | None:
        """An id below `tokens`. Converters write -1, signed or not, for none."""
        value = self.metadata.get(self.prefix + key, -1)
        if type(value) is int and value in (-1, 2**32 - 1):
            return None
        if type(value) is not int or not 0 <= value < tokens:
            raise self.wrong(key, f"the id of one of its {tokens} tokens")
        return value

    def token_ids(self, key: str, tokens: int) -> list[int]:
        value = self.metadata.get(self.prefix + key, [])
        if not isinstance(value, list) or not all(type(each) is int and 0 <= each < tokens for each in value):
            raise self.wrong(key, f"an array of ids of its {tokens} tokens")
        return value

    def strings(self, key: str) -> list[str]:
        value = self.require(key)
        if not isinstance(value, list) or set(map(type, value)) - {str}:
            raise self.wrong(key, "an array of strings")
        return value

    def numbers(self, key: str, tokens: int, default: int) -> list[Any]:
        """One number for each token. Spare ones are ignored, as llama.cpp ignores them."""
        if key not in self:
            return [default] * tokens
        value = self.require(key)
        if not isinstance(value, list) or set(map(type, value)) - {int, float} or any(map(math.isnan, value)):
            raise self.wrong(key, "an array of numbers")
        if len(value) < tokens:
            raise self.fault(f"{self.prefix}{key} has {len(value)} entries for {tokens} tokens")
        return value[:tokens]

    def wrong(self, key: str, expected: str) -> LoadError:
        name, found = f"{self.prefix}{key}"[:80], reprlib.repr(self.metadata[self.prefix + key])
        return self.fault(f"{repr(name)[1:-1]} is {found}, but should be {expected}")

    def fault(self, cause: str) -> LoadError:
        return LoadError(f"{self.path}: {cause}; {WAY_OUT}")

    def unsupported(self, what: str, key: str) -> LoadError:
        return LoadError(
            f"{self.path}: the {what} {reprlib.repr(self.text(key))} ({self.prefix}{key}) is not supported; "
            "add --tokenizer with the original model's name, folder or id"
        )
