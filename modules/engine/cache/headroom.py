"""Keeps the cache from growing into memory that has gone to other processes since the model loaded."""

import logging
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from halfbyte.kernels.backend import Limits, PageMemory

logger = logging.getLogger(__name__)

MARGIN_BYTES = 512 << 20  # stay free for steps and everyone else, or an eighth of what was free at first
SPARE_MARGINS = 4  # so many margins stay free before the cache grows only to remember old prompts
UNCHECKED_BYTES = 32 << 20  # of new pages, which are not worth asking the system about


class Headroom:
    """Says whether the cache may grow. It asks the system only for growth, and at most once in a step."""

    def __init__(self, limits: "Limits") -> None:
        self._limits = limits
        self._margins = {each: min(MARGIN_BYTES, each.free_bytes() // 8) for each in limits.memories}
        self._free_bytes: dict[PageMemory, int] = {}  # as they were in this step
        self._planned_pages = 0
        self._written: set[int] = set()
        self._granted_pages = 0
        self._has_warned = False

    def begin_step(self, touched_pages: int) -> None:
        """`touched_pages` have been handed out for earlier steps."""
        self._planned_pages, self._free_bytes = touched_pages, {}

    def note_written(self, pages: Iterable[int]) -> None:
        """A prompt's pages are handed out at once, but take main memory only as they are written."""
        self._written.update(pages)
        self._free_bytes.clear()

    def allows(self, pages: int) -> bool:
        """Whether so many pages in all may take memory, for requests that need them."""
        if self.spares(pages) or pages <= self.most_pages():
            return True
        if not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Memory is short, so the KV cache stops growing and requests may wait for each other; "
                "close other programs or unload a model"
            )
        return False

    def spares(self, pages: int) -> bool:
        """Whether so many pages in all may take memory, if only to remember old prompts."""
        if pages <= self._granted_pages:
            return True
        if pages > (most := self._most_pages(SPARE_MARGINS)):
            return False
        unchecked = UNCHECKED_BYTES // max([1, *(each.page_bytes for each in self._margins)])
        self._granted_pages = min(most, len(self._written) + unchecked)
        return True

    def most_pages(self) -> int:
        """How many pages in all there is memory for now."""
        return max(self._most_pages(1), self._limits.promised_pages)

    def spares_state(self, state_bytes: int) -> bool:
        """Whether windows and slots may take so much more. On a GPU they have their memory from the start."""
        return all(self._usable_bytes(each, 1) >= state_bytes for each in self._margins if not each.on_gpu)

    def _most_pages(self, margins: int) -> int:
        most = self._limits.pages
        for memory in (each for each in self._margins if each.page_bytes):
            block = memory.growth_pages
            held = len(self._written)
            if memory.on_gpu:
                held = -(-max(1, self._planned_pages, self._limits.promised_pages) // block) * block
            room = held * memory.page_bytes + self._usable_bytes(memory, margins)
            if (fitting := room // (memory.page_bytes + memory.copied_bytes)) < most:
                most = min(most, max(held, fitting - fitting % block))
        return most

    def _usable_bytes(self, memory: "PageMemory", margins: int) -> int:
        if memory not in self._free_bytes:
            self._free_bytes[memory] = memory.free_bytes()
        return self._free_bytes[memory] - margins * self._margins[memory]
