"""A GGUF's keys and values. Arrays and long strings stay in the file until they are asked for."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from halfbyte.loaders.sources.gguf.cursor import Cursor, damaged, open_cursor, shown

MAX_NAME_BYTES = 1024
LONG_STRING_BYTES = 1 << 16
MAX_ARRAY_ITEMS = 4_000_000  # in all; Gemma's tokens, scores, types and merges come to 1.3 million

# Value types by their ids: the numbers' `struct` letters and sizes, and the two others.
NUMBERS = {
    0: ("B", 1),
    1: ("b", 1),
    2: ("H", 2),
    3: ("h", 2),
    4: ("I", 4),
    5: ("i", 4),
    6: ("f", 4),
    7: ("?", 1),
    10: ("Q", 8),
    11: ("q", 8),
    12: ("d", 8),
}
STRING, ARRAY = 8, 9


@dataclass(frozen=True, slots=True)
class StoredArray:
    item_type: int
    count: int
    offset: int


@dataclass(frozen=True, slots=True)
class StoredString:
    offset: int


class Metadata(Mapping[str, Any]):
    """Numbers, booleans, strings and lists of them. A list is read from the file anew on each access."""

    def __init__(
        self, path: Path, values: Mapping[str, Any], starts: Mapping[str, int] | None = None
    ) -> None:
        """`starts` has the offset of each value's type in the file."""
        self._path, self._values, self._starts = path, values, starts or {}

    def __getitem__(self, key: str) -> Any:
        value = self._values[key]
        if not isinstance(value, StoredArray | StoredString):
            return value
        with open_cursor(self._path, value.offset) as cursor:
            if isinstance(value, StoredString):
                return cursor.string(shown(key))
            if value.item_type == STRING:
                return cursor.strings(value.count, shown(key))
            return list(cursor.numbers(f"{value.count}{NUMBERS[value.item_type][0]}", shown(key)))

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def array_length(self, key: str) -> int | None:
        """How many items an array has, without reading it. None if the key is absent or no array."""
        value = self._values.get(key)
        return value.count if isinstance(value, StoredArray) else None

    def as_stored(self, key: str) -> tuple[Any, int, int | None]:
        """A value with its strings as bytes, which need not be UTF-8; its type; and its items' type."""
        with open_cursor(self._path, self._starts[key]) as cursor:
            value_type, array = _read_type(cursor, key), self._values[key]
            if value_type == STRING:
                return cursor.raw_string(shown(key)), STRING, None
            if not isinstance(array, StoredArray):
                return array, value_type, None
            if array.item_type != STRING:
                return self[key], ARRAY, array.item_type
            cursor.position = array.offset
            return [cursor.raw_string(key) for _ in range(array.count)], ARRAY, STRING

    def text(self, key: str) -> str | None:
        """The value, if it is a string."""
        return self[key] if isinstance(self._values.get(key), str | StoredString) else None

    def integer(self, key: str) -> int | None:
        """The value, if it is an integer."""
        value = self._values.get(key)
        return value if type(value) is int else None


def read_metadata(cursor: Cursor, count: int, until: str | None = None) -> Metadata:
    """`count` keys, or those before the first that starts with `until`."""
    values: dict[str, Any] = {}
    starts: dict[str, int] = {}
    items = 0
    for index in range(count):
        key = cursor.string(f"the name of key {index + 1}", MAX_NAME_BYTES)
        if until and key.startswith(until):
            break
        if key in values:
            raise damaged(cursor.path, f"it has the key {shown(key)} twice")
        starts[key] = cursor.position
        values[key] = value = _read_value(cursor, shown(key), MAX_ARRAY_ITEMS - items)
        items += value.count if isinstance(value, StoredArray) else 0
    return Metadata(cursor.path, values, starts)


def _read_value(cursor: Cursor, key: str, items_left: int) -> Any:
    value_type = _read_type(cursor, key)
    if value_type == STRING:
        return _read_string(cursor, key)
    if value_type != ARRAY:
        return cursor.numbers(NUMBERS[value_type][0], key)[0]
    if (item_type := _read_type(cursor, key)) == ARRAY:
        raise damaged(cursor.path, f"{key} is an array of arrays")
    (count,) = cursor.numbers("Q", key)
    array, what = StoredArray(item_type, count, cursor.position), f"the {count:,} items of {key}"
    least_bytes = count * (8 if item_type == STRING else NUMBERS[item_type][1])
    cursor.require(least_bytes, what)
    if count > items_left:
        raise damaged(cursor.path, f"with {what}, its arrays pass {MAX_ARRAY_ITEMS:,} items")
    if item_type == STRING:
        cursor.skip_strings(count, what)
    else:
        cursor.skip(least_bytes, what)
    return array


def _read_string(cursor: Cursor, key: str) -> str | StoredString:
    start = cursor.position
    cursor.skip_strings(1, key)
    if cursor.position - start > LONG_STRING_BYTES:
        return StoredString(start)
    cursor.position = start
    return cursor.string(key)


def _read_type(cursor: Cursor, key: str) -> int:
    value_type: int = cursor.numbers("I", key)[0]
    if value_type not in (*NUMBERS, STRING, ARRAY):
        raise damaged(cursor.path, f"{key} has the unknown value type {value_type}")
    return value_type
