"""Hands out KV pages, and remembers what the full ones hold so that a later prompt can share them."""

import hashlib
import heapq
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile


def page_key(previous_key: bytes, tokens: bytes) -> bytes:
    """Names a page by its own tokens and all that came before them."""
    return hashlib.blake2b(previous_key + tokens, digest_size=16).digest()


class PagePool:
    """The KV pages' allocator and prefix cache.

    A page is in use, idle (unused, but findable by its key), empty, or fresh (never handed out).

    A page costs memory only once it is touched. So fresh pages go out in ascending order, and only
    while fewer than `idle_pages_kept` pages are idle and memory `spares` so many pages in all;
    past that the oldest idle one is recycled.
    """

    def __init__(
        self, pages: int, idle_pages_kept: int, spares: Callable[[int], bool] = lambda pages: True
    ) -> None:
        self.pages = pages
        self.touched_pages = 0
        self.idle_pages_kept = idle_pages_kept
        self._spares = spares
        self._users: dict[int, int] = {}
        self._idle: OrderedDict[int, None] = OrderedDict()  # oldest first
        self._empty: list[int] = []  # a heap
        self._page_by_key: dict[bytes, int] = {}
        self._key_by_page: dict[int, bytes] = {}

    @property
    def free_pages(self) -> int:
        return self.pages - len(self._users)

    @property
    def used_pages(self) -> int:
        return len(self._users)

    def take(self) -> int:
        assert self.free_pages
        # An empty page may never have been written, if its prompt was cancelled.
        if self._empty and (not self._idle or self._spares(self._empty[0] + 1)):
            page = heapq.heappop(self._empty)
        elif self._idle and (
            self._empty
            or len(self._idle) >= self.idle_pages_kept
            or self.touched_pages == self.pages
            or not self._spares(self.touched_pages + 1)
        ):
            page, _ = self._idle.popitem(last=False)
            del self._page_by_key[self._key_by_page.pop(page)]
        else:
            page = self.touched_pages
            self.touched_pages += 1
        self._users[page] = 1
        return page

    def publish(self, page: int, key: bytes) -> None:
        """Makes a full page findable, in place of any idle copy. Nothing may write to it afterwards."""
        if (copy := self._page_by_key.get(key)) is not None:
            if copy not in self._idle:
                return
            del self._idle[copy], self._key_by_page[copy]
            heapq.heappush(self._empty, copy)
        self._page_by_key[key] = page
        self._key_by_page[page] = key

    def holds(self, key: bytes) -> bool:
        return key in self._page_by_key

    def page_of(self, key: bytes) -> int | None:
        return self._page_by_key.get(key)

    def match(self, keys: Iterable[bytes]) -> int:
        """How many of the first keys have a published page."""
        return sum(1 for _ in takewhile(self.holds, keys))

    def share(self, keys: Iterable[bytes]) -> list[int]:
        """Takes the published pages for as many of the first keys as have one."""
        pages = []
        for key in keys:
            page = self._page_by_key.get(key)
            if page is None:
                break
            self._idle.pop(page, None)
            self._users[page] = self._users.get(page, 0) + 1
            pages.append(page)
        return pages

    def release(self, pages: Sequence[int]) -> None:
        # Last page first, so it is also the first to be recycled: it is no use without the ones before it.
        for page in reversed(pages):
            self._users[page] -= 1
            if self._users[page]:
                continue
            del self._users[page]
            if page in self._key_by_page:
                self._idle[page] = None
            else:
                heapq.heappush(self._empty, page)
