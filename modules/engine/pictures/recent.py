"""A cache of the most recently used values, within a budget of bytes."""

from collections import OrderedDict
from threading import Lock
from typing import Generic, TypeVar

T = TypeVar("T")


class Recent(Generic[T]):
    """The newest value stays even if it alone is over the budget. Any thread may use it."""

    def __init__(self, budget_bytes: int) -> None:
        self._budget_bytes = budget_bytes
        self._held_bytes = 0
        self._entries: OrderedDict[bytes, tuple[T, int]] = OrderedDict()  # least recently used first
        self._lock = Lock()

    def get(self, key: bytes) -> T | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def pop(self, key: bytes) -> T | None:
        with self._lock:
            return self._remove(key)

    def put(self, key: bytes, value: T, size: int) -> None:
        with self._lock:
            self._remove(key)
            self._entries[key] = value, size
            self._held_bytes += size
            while self._held_bytes > self._budget_bytes and len(self._entries) > 1:
                self._remove(next(iter(self._entries)))

    def _remove(self, key: bytes) -> T | None:
        value, size = self._entries.pop(key, (None, 0))
        self._held_bytes -= size
        return value
