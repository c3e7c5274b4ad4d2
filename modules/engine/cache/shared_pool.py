"""An allocator of window pages or of recurrent slots, which sequences use and snapshots keep."""

import heapq
from collections import Counter


class SharedPool:
    """An item is in use by sequences, retained (for snapshots alone), empty, or fresh (never handed out).

    On the CPU an item costs memory only once it is touched, so a fresh one goes out only if none is empty.
    """

    def __init__(self, size: int, item_bytes: int) -> None:
        self.size = size
        self.item_bytes = item_bytes
        self.touched = 0
        self._users = Counter[int]()
        self._keepers = Counter[int]()
        self._empty: list[int] = []  # a heap

    @property
    def used(self) -> int:
        return len(self._users)

    @property
    def retained(self) -> int:
        return self.touched - len(self._empty) - self.used

    @property
    def free(self) -> int:
        return self.size - self.touched + len(self._empty)

    @property
    def has_empty(self) -> bool:
        return bool(self._empty)

    def is_used(self, item: int) -> bool:
        return item in self._users

    def is_kept(self, item: int) -> bool:
        return item in self._keepers

    def is_private(self, item: int) -> bool:
        """Whether its one user may write to it."""
        return self._users[item] == 1 and not self.is_kept(item)

    def take(self) -> int:
        assert self.free
        if self._empty:
            return self.use(heapq.heappop(self._empty))
        self.touched += 1
        return self.use(self.touched - 1)

    def use(self, item: int) -> int:
        self._users[item] += 1
        return item

    def keep(self, item: int) -> int:
        self._keepers[item] += 1
        return item

    def release(self, item: int) -> None:
        """The reverse of `take` or `use`."""
        self._let_go(self._users, item)

    def discard(self, item: int) -> None:
        """The reverse of `keep`."""
        self._let_go(self._keepers, item)

    def _let_go(self, holders: Counter[int], item: int) -> None:
        assert item in holders
        holders[item] -= 1
        if not holders[item]:
            del holders[item]
            if not self.is_used(item) and not self.is_kept(item):
                heapq.heappush(self._empty, item)
