"""How much room a model's KV pages and recurrent states take. It imports no torch."""

from typing import TYPE_CHECKING

from halfbyte.kernels.batch import PAGE_TOKENS, pages_for
from halfbyte.kernels.host import GIB
from halfbyte.loaders.cache_shape import CacheShape

if TYPE_CHECKING:
    from halfbyte.kernels.backend import Limits

SNAPSHOT_BYTES = GIB
TURN_SNAPSHOTS = 3  # of one turn of a chat: before its last message, before the reply, and after it


def window_pages_for(window: int, rows: int) -> int:
    """The most pages that so many consecutive rows see, wherever they start."""
    return pages_for(window + rows - 2) + 1


def cache_bytes(cache: CacheShape, limits: "Limits") -> int:
    """What a layer, some layers or a whole model take under the model's limits."""
    page_bytes = limits.pages * cache.full_bytes + (limits.window_pages or limits.pages) * cache.window_bytes
    return page_bytes * PAGE_TOKENS + limits.slots * cache.state_bytes


def snapshot_bytes(cache: CacheShape) -> int:
    """What it takes, beside full pages, to resume a sequence at a page's boundary."""
    return pages_for(cache.window) * PAGE_TOKENS * cache.window_bytes + cache.state_bytes


def snapshot_budget(cache: CacheShape) -> int:
    """The most bytes that are held for snapshots alone."""
    return max(SNAPSHOT_BYTES, TURN_SNAPSHOTS * snapshot_bytes(cache))
