"""Typed access to a GGUF's metadata, with errors that name the file and the key."""

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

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

    def text(self, key: str) -> str:
        """A string, which is empty if the key is absent."""
        value = self.metadata.get(self.prefix + key, "")
        if not isinstance(value, str):
            raise self.wrong(key, "a string")
        return value

    def flag(self, key: str, default: bool) -> bool:
        value = self.metadata.get(self.prefix + key, default)
        if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
            raise self.wrong(key, "true or false")
        return bool(value)

    def token_id(self, key: str, tokens: int) -> int | None:
        """An id below `tokens`. Converters write -1, signed or not, for none."""
        value = self.metadata.get(self.prefix + key, -1)
        if isinstance(value, bool) or not isinstance(value, int | np.integer):
            raise self.wrong(key, "a token's id")
        if value in (-1, 2**32 - 1):
            return None
        if not 0 <= value < tokens:
            raise self.wrong(key, f"the id of one of its {tokens} tokens")
        return int(value)

    def strings(self, key: str) -> list[str]:
        value = self._required(key)
        if not isinstance(value, list | np.ndarray) or set(map(type, value)) - {str}:
            raise self.wrong(key, "an array of strings")
        return list(value)

    def numbers(self, key: str, tokens: int, default: int) -> list[Any]:
        """One number for each token. Spare ones are ignored, as llama.cpp ignores them."""
        if key not in self:
            return [default] * tokens
        value = self._required(key)
        is_text = isinstance(value, str) or (isinstance(value, list) and str in map(type, value[:1]))
        if is_text or (array := np.asarray(value)).ndim != 1 or array.dtype.kind not in "iuf":
            raise self.wrong(key, "an array of numbers")
        if len(array) < tokens:
            raise self.fault(f"{self.prefix}{key} has {len(array)} entries for {tokens} tokens")
        if np.isnan(array[:tokens]).any():
            raise self.fault(f"{self.prefix}{key} holds NaN")
        return array[:tokens].tolist()

    def wrong(self, key: str, expected: str) -> LoadError:
        value = self.metadata[self.prefix + key]
        found = "an array" if isinstance(value, list | np.ndarray) else reprlib.repr(value)
        return self.fault(f"{self.prefix}{key} is {found}, but should be {expected}")

    def fault(self, cause: str) -> LoadError:
        return LoadError(f"{self.path}: {cause}; {WAY_OUT}")

    def unsupported(self, what: str, key: str) -> LoadError:
        return LoadError(
            f"{self.path}: the {what} {reprlib.repr(self.text(key))} ({self.prefix}{key}) is not supported; "
            "add --tokenizer with the original model's name, folder or id"
        )

    def _required(self, key: str) -> Any:
        if key not in self:
            raise self.fault(f"{self.prefix}{key} is missing")
        return self.metadata[self.prefix + key]
