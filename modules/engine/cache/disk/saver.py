"""Decides which pages and snapshots go to the disk, and copies them out between steps."""

import time
from collections import OrderedDict
from typing import TYPE_CHECKING

from halfbyte.kernels.batch import PAGE_TOKENS
from halfbyte.kernels.transfer import Kept
from halfbyte.modules.engine.cache.pages import PagePool
from halfbyte.modules.engine.cache.sequence import Sequence
from halfbyte.modules.engine.cache.snapshots import Snapshots

if TYPE_CHECKING:
    from halfbyte.modules.engine.cache.disk.store import DiskStore

TURN_BYTES = 2 << 20  # are copied at a time while a stream or a new request may be waiting
MOST_NOTED = 2**17
WAIT_SECONDS = 0.01
PAGE_NANOSECONDS = 100  # by which a stamp is older than that of the page before it, which it needs


class Saver:
    """Notes keys, and copies an item only when the disk has room for it in its queue.

    So a slow disk costs no memory and stalls nothing. What has left memory by its turn is not saved.
    """

    def __init__(self, store: "DiskStore", pool: PagePool, snapshots: Snapshots) -> None:
        self._store, self._snapshots = store, snapshots
        self._find = {
            Kept.PAGE: pool.page_of,
            Kept.WINDOW_PAGE: snapshots.window_page_of,
            Kept.SLOT: snapshots.slot_of,
        }
        self._noted: OrderedDict[tuple[Kept, bytes], int] = OrderedDict()  # with their stamps
        self._began: dict[Sequence, int] = {}

    def note_step(self, sequence: Sequence, first_page: int) -> None:
        """Notes what a step has added to a prompt. A reply waits for its end, so a lone one never pays."""
        if sequence not in self._began:
            self._began[sequence] = time.time_ns()
            self._note(sequence, 0, self._began[sequence])
        elif first_page < sequence.prompt_tokens // PAGE_TOKENS:
            self._note(sequence, first_page, self._began[sequence])

    def note_end(self, sequence: Sequence) -> None:
        self._began.pop(sequence, None)
        self._note(sequence, 0, time.time_ns())

    def save(self, is_brief: bool = False) -> None:
        """Hands the disk what its queue has room for, or if it must be brief, a little of that."""
        copied = 0
        while self._noted and not (is_brief and copied >= TURN_BYTES) and self._store.has_room():
            (kind, key), stamp = self._noted.popitem(last=False)
            if (index := self._find[kind](key)) is not None:
                copied += self._store.save(kind, key, index, stamp)

    def save_while_idle(self) -> bool:
        """Waits a moment for the disk if it must, and saves a little. Says whether anything is left."""
        if self._noted and self._store.has_room(WAIT_SECONDS):
            self.save(is_brief=True)
        return bool(self._noted)

    def finish(self) -> None:
        """Returns once all that was noted is in files."""
        while self.save_while_idle():
            pass
        self._store.flush()

    def _note(self, sequence: Sequence, first_page: int, now: int) -> None:
        end = sequence.cached_tokens // PAGE_TOKENS
        items = [(Kept.PAGE, sequence.page_key(index), index) for index in range(first_page, end)]
        for each in self._snapshots.along(sequence, end):
            if each.boundary > first_page and not each.passing and not each.superseded:
                items += [(Kept.WINDOW_PAGE, key, each.boundary) for key in each.window_keys]
                items.append((Kept.SLOT, each.key, each.boundary))
        for kind, key, depth in items:
            if self._store.transfer.size(kind) and len(self._noted) < MOST_NOTED:
                stamp = now - depth * PAGE_NANOSECONDS
                self._noted[kind, key] = max(stamp, self._noted.get((kind, key), 0))
