"""Brings a waiting sequence's pages and snapshot back from the disk, to where admission finds them."""

import logging
import time
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from halfbyte.kernels.batch import PAGE_TOKENS
from halfbyte.kernels.transfer import Kept
from halfbyte.modules.engine.cache.headroom import Headroom
from halfbyte.modules.engine.cache.pages import PagePool
from halfbyte.modules.engine.cache.sequence import Sequence
from halfbyte.modules.engine.cache.shared_pool import SharedPool
from halfbyte.modules.engine.cache.state import StateCache

if TYPE_CHECKING:
    from halfbyte.modules.engine.cache.disk.store import DiskStore

logger = logging.getLogger(__name__)

STEP_PAGES = 16  # are read between two steps of other sequences


class Restorer:
    """Between its turns it holds nothing: what it has read is idle in the cache, like any prompt's pages."""

    def __init__(self, store: "DiskStore", pool: PagePool, state: StateCache, headroom: Headroom) -> None:
        self._store, self._pool, self._state, self._headroom = store, pool, state, headroom
        self._snapshots = state.snapshots
        self._has_pages = store.transfer.size(Kept.PAGE) > 0  # without full attention they have only keys
        # The boundary that memory had for each sequence that is under way, and the time then.
        self._began: WeakKeyDictionary[Sequence, tuple[int, float]] = WeakKeyDictionary()

    def restore(self, sequence: Sequence, reused_pages: int, at_once: bool) -> bool:
        """Reads what lets it start later than `reused_pages`, and says whether it has done with that.

        The pool must have room for all of the sequence's pages.
        """
        while boundary := self._best_boundary(sequence, reused_pages):
            first, began = self._began.setdefault(sequence, (reused_pages, time.perf_counter()))
            missing = [index for index in range(boundary) if not self._pool.holds(sequence.page_key(index))]
            now = missing if at_once or not self._has_pages else missing[:STEP_PAGES]
            if not self._read_pages(sequence, boundary, now):
                continue
            if len(now) < len(missing):
                return False
            if self._read_snapshot(sequence, boundary):
                tokens, seconds = (boundary - first) * PAGE_TOKENS, time.perf_counter() - began
                logger.info("Restored %d tokens from the prompt cache in %.2f seconds", tokens, seconds)
                break
            if self._has_snapshot(sequence, boundary):  # so it was memory that had no room
                break
        self._began.pop(sequence, None)
        return True

    def _best_boundary(self, sequence: Sequence, reused_pages: int) -> int | None:
        """The last that memory and the disk have all the parts of, if it is after `reused_pages`."""
        end = reused_pages
        for key in map(sequence.page_key, range(end, sequence.next_output // PAGE_TOKENS)):
            if self._has_pages and not self._pool.holds(key) and not self._store.holds(Kept.PAGE, key):
                break
            end += 1
        return next(
            (each for each in range(end, reused_pages, -1) if self._has_snapshot(sequence, each)), None
        )

    def _has_snapshot(self, sequence: Sequence, boundary: int) -> bool:
        key = sequence.page_key(boundary - 1)
        if self._snapshots.find(sequence, boundary):
            return True
        if self._store.transfer.size(Kept.SLOT) and not self._store.holds(Kept.SLOT, key):
            return False
        window = map(sequence.page_key, reversed(self._snapshots.window_before(boundary)))
        return all(
            self._snapshots.window_page_of(each) is not None or self._store.holds(Kept.WINDOW_PAGE, each)
            for each in window
        )

    def _read_pages(self, sequence: Sequence, boundary: int, indices: list[int]) -> bool:
        """Says whether all could be read. Those in memory are held meanwhile, or they might be recycled."""
        pool, keys = self._pool, [sequence.page_key(index) for index in range(boundary)]
        pages = {index: pool.share([key])[0] for index, key in enumerate(keys) if pool.holds(key)}
        items = self._store.load_each(Kept.PAGE, (keys[index] for index in indices))
        try:
            for index in indices:
                if (item := next(items) if self._has_pages else b"") is None:
                    return False
                page = pages[index] = pool.take()
                self._store.transfer.write(Kept.PAGE, page, item)
                self._headroom.note_written([page])
                pool.publish(page, keys[index])
            return True
        finally:
            pool.release([pages[index] for index in sorted(pages)])

    def _read_snapshot(self, sequence: Sequence, boundary: int) -> bool:
        state, snapshots = self._state, self._snapshots
        if not state.is_needed or snapshots.find(sequence, boundary):
            return True
        window, slot = snapshots.window_before(boundary), None
        known = {index: snapshots.window_page(sequence, index) for index in window}
        pages = {index: state.window_pages.use(page) for index, page in known.items() if page is not None}
        try:
            for index in (each for each in window if known[each] is None):
                page = self._read(Kept.WINDOW_PAGE, sequence.page_key(index), state.window_pages)
                if page is None:
                    return False
                pages[index] = page
            if self._store.transfer.size(Kept.SLOT):
                slot = self._read(Kept.SLOT, sequence.page_key(boundary - 1), state.slots)
                if slot is None:
                    return False
            snapshots.add(sequence, boundary, [pages.get(index, 0) for index in range(boundary)], slot)
            return True
        finally:
            for page in pages.values():
                state.window_pages.release(page)
            if slot is not None:
                state.slots.release(slot)

    def _read(self, kind: Kept, key: bytes, pool: SharedPool) -> int | None:
        if (item := self._store.load(kind, key)) is None or (index := self._snapshots.take(pool)) is None:
            return None
        self._store.transfer.write(kind, index, item)
        return index
