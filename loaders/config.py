"""A model folder's JSON files, with errors that name the file and the key."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from halfbyte.loaders.errors import LoadError, PointerFileError, UnsupportedError

LFS_POINTER = b"version https://git-lfs"


def read_file(path: Path, limit: int = -1) -> bytes:
    """A file's bytes, or the first `limit` of them. Refuses what an unfinished download leaves behind."""
    try:
        with path.open("rb") as file:
            data = file.read(limit)
    except FileNotFoundError:
        raise LoadError(f"{path} is missing; download it again") from None
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from error
    if data.startswith(LFS_POINTER):
        raise PointerFileError(f"{path} is a Git LFS pointer, not the file itself; run `git lfs pull` there")
    if not data:
        raise LoadError(f"{path} is empty; download it again")
    return data


@dataclass(frozen=True, slots=True)
class Config:
    """A JSON object. A null counts as absent, and a getter with no default requires its key."""

    source: str
    values: Mapping[str, Any]

    @classmethod
    def read(cls, path: Path, *, optional: bool = False) -> Self:
        if optional and not path.exists():
            return cls(str(path), {})
        try:
            values = json.loads(read_file(path))  # from bytes, so that a BOM or UTF-16 is understood
        except (ValueError, RecursionError) as error:
            raise LoadError(f"{path} is not valid JSON ({error}); correct it or download it again") from error
        if not isinstance(values, dict):
            raise LoadError(f"{path} should hold a JSON object; correct it or download it again")
        return cls(str(path), values)

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        return self.values[key] if key in self else default

    def spelling(self, *keys: str) -> str:
        """The first of these keys that is present, or else the first."""
        return next((key for key in keys if key in self), keys[0])

    def count(self, key: str, default: int | None = None, *, minimum: int = 1) -> int:
        value = _number(self._required(key, default))
        if value is None or value != int(value) or value < minimum:
            raise self.wrong(key, f"a whole number, {minimum} or more")
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        value = _number(self._required(key, default))
        if value is None or value <= 0:
            raise self.wrong(key, "a positive number")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self.get(key, default)
        if value not in (True, False):
            raise self.wrong(key, "true or false")
        return bool(value)

    def text(self, key: str, default: str | None = None) -> str:
        value = self._required(key, default)
        if not isinstance(value, str):
            raise self.wrong(key, "a string")
        return value

    def keyword(self, key: str, default: str) -> str:
        """A string that names a choice, in lower case. An empty one counts as absent."""
        return self.text(key, default).strip().lower() or default

    def ids(self, key: str) -> list[int]:
        """One whole number or a list of them. Negative ones, which stand for none, are left out."""
        ids = (Config(self.source, {key: item}).count(key, minimum=-100) for item in self.items(key))
        return [value for value in ids if value >= 0]

    def items(self, key: str) -> list[Any]:
        """A list. A lone value counts as a list of one."""
        value = self.get(key, [])
        return value if isinstance(value, list) else [value]

    def section(self, key: str) -> "Config":
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self.wrong(key, "a JSON object")
        return Config(f"{self.source} ({key})", value)

    def wrong(self, key: str, expected: str) -> LoadError:
        found = json.dumps(self.values.get(key))[:80]
        return LoadError(f"{self.source}: {key} is {found}, but should be {expected}")

    def unsupported(self, key: str, expected: str) -> UnsupportedError:
        """As `wrong`, for a value that another program may run."""
        return UnsupportedError(str(self.wrong(key, expected)))

    def with_values(self, **values: Any) -> "Config":
        return Config(self.source, {**self.values, **values})

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        """A key that is null stays null."""
        return Config(self.source, {**defaults, **self.values})

    def _required(self, key: str, default: Any) -> Any:
        if (value := self.get(key, default)) is None:
            raise UnsupportedError(f"{self.source} has no {key}; add it or download the file again")
        return value


def _number(value: Any) -> float | None:
    """A finite number, also if it is in quotes, as in configs that were edited by hand."""
    try:
        return float(value) if not isinstance(value, bool) and math.isfinite(float(value)) else None
    except (TypeError, ValueError, OverflowError):
        return None
