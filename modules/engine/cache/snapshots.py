"""The points at which a windowed or recurrent model can resume a text that it has seen.

A boundary is a count of whole pages. A snapshot holds the recurrent state there, and the window before it.
"""

from collections import OrderedDict
from dataclasses import dataclass
from itertools import filterfalse

from halfbyte.kernels.batch import PAGE_TOKENS
from halfbyte.modules.engine.cache.pages import PagePool
from halfbyte.modules.engine.cache.sequence import Sequence
from halfbyte.modules.engine.cache.shared_pool import SharedPool


def first_seen_page(position: int, window: int) -> int:
    """The first page in the window of the token at `position`."""
    return max(0, position + 1 - window) // PAGE_TOKENS


@dataclass(slots=True, eq=False)
class Snapshot:
    key: bytes  # of the page that ends at it
    boundary: int
    window_keys: list[bytes]
    slot: int | None
    passing: bool = False  # its sequence will drop it for a later one
    fork: bool = False  # different prompts have parted here
    superseded: bool = False  # its text has been resumed from a later one


class Snapshots:
    """Holds snapshots within a budget of bytes. Those of little use go first, then the least recently used.

    Snapshots that lie close together share their window pages.
    """

    def __init__(
        self, pool: PagePool, window_pages: SharedPool, slots: SharedPool, window: int, budget_bytes: int
    ) -> None:
        self.budget_bytes = budget_bytes
        self.short_bytes: int | None = None  # a lower budget, while memory is short
        self._pool, self._window_pages, self._slots, self._window = pool, window_pages, slots, window
        self._by_key: OrderedDict[bytes, Snapshot] = OrderedDict()  # least recently used first
        self._window_page_by_key: dict[bytes, int] = {}

    @property
    def retained_bytes(self) -> int:
        return sum(pool.retained * pool.item_bytes for pool in (self._window_pages, self._slots))

    def find(self, sequence: Sequence, boundary: int) -> Snapshot | None:
        return self._by_key.get(sequence.page_key(boundary - 1))

    def along(self, sequence: Sequence, boundary: int) -> list[Snapshot]:
        """Those of the sequence's text up to `boundary`, in its order."""
        near = (each for each in self._by_key.values() if each.boundary <= boundary)
        own = (each for each in near if each.key == sequence.page_key(each.boundary - 1))
        return sorted(own, key=lambda each: each.boundary)

    def window_before(self, boundary: int) -> range:
        """The indices of the window pages that a sequence needs to go on from there."""
        first = first_seen_page(boundary * PAGE_TOKENS, self._window) if self._window else boundary
        return range(first, boundary)

    def window_page(self, sequence: Sequence, index: int) -> int | None:
        return self.window_page_of(sequence.page_key(index))

    def window_page_of(self, key: bytes) -> int | None:
        return self._window_page_by_key.get(key)

    def slot_of(self, key: bytes) -> int | None:
        return self._by_key[key].slot if key in self._by_key else None

    def add(self, sequence: Sequence, boundary: int, window_pages: list[int], slot: int | None) -> Snapshot:
        """Keeps a slot, and the window from a sequence's table. Nothing may write to them afterwards."""
        keys = []
        for index in self.window_before(boundary):
            keys.append(sequence.page_key(index))
            self._window_pages.keep(self._window_page_by_key.setdefault(keys[-1], window_pages[index]))
        key = sequence.page_key(boundary - 1)
        assert key not in self._by_key
        self._by_key[key] = Snapshot(key, boundary, keys, None if slot is None else self._slots.keep(slot))
        return self._by_key[key]

    def renew(self, snapshot: Snapshot) -> None:
        """Makes it the last to go, if it is still there."""
        if self._by_key.get(snapshot.key) is snapshot:
            snapshot.superseded = False
            self._by_key.move_to_end(snapshot.key)

    def drop(self, snapshot: Snapshot) -> None:
        if self._by_key.get(snapshot.key) is not snapshot:
            return
        del self._by_key[snapshot.key]
        if snapshot.slot is not None:
            self._slots.discard(snapshot.slot)
        for key in snapshot.window_keys:
            page = self._window_page_by_key[key]
            self._window_pages.discard(page)
            if not self._window_pages.is_kept(page):
                del self._window_page_by_key[key]

    def take(self, pool: SharedPool, spared: int = 0) -> int | None:
        """A window page or a slot, for which snapshots go as long as more than `spared` are retained.

        No fresh window page is touched for the sake of snapshots of little use, or the windows of a chat's
        turns would add up to all of its pages.
        """
        if pool is self._window_pages and not pool.has_empty:
            for snapshot in list(filterfalse(self._is_useful, self._by_key.values())):
                if not pool.has_empty and self._retains(snapshot, pool):
                    self.drop(snapshot)
        while not pool.free and pool.retained > spared:
            self._evict(pool)
        return pool.take() if pool.free else None

    def trim(self) -> None:
        while self.retained_bytes > min(self.budget_bytes, self.short_bytes or self.budget_bytes):
            self._evict(self._window_pages, self._slots)

    def _evict(self, *pools: SharedPool) -> None:
        """Drops a snapshot that retains something of these pools."""
        ranked = sorted(self._by_key.values(), key=self._is_useful)
        self.drop(next(each for each in ranked if self._retains(each, *pools)))

    def _is_useful(self, snapshot: Snapshot) -> bool:
        return not snapshot.superseded and self._pool.holds(snapshot.key)

    def _retains(self, snapshot: Snapshot, *pools: SharedPool) -> bool:
        if self._slots in pools and snapshot.slot is not None and not self._slots.is_used(snapshot.slot):
            return True
        pages = map(self._window_page_by_key.__getitem__, snapshot.window_keys)
        return self._window_pages in pools and not all(map(self._window_pages.is_used, pages))
