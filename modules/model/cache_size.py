"""How much room a model's KV pages and recurrent states take. It imports no torch."""

from typing import TYPE_CHECKING

from halfbyte.kernels.batch import PAGE_TOKENS, pages_for
from halfbyte.kernels.host import GIB
from halfbyte.loaders.cache_shape import CacheShape

if TYPE_CHECKING:
    from halfbyte.kernels.backend import Limits

USUAL_CONTEXT = 8192  # a model's layers are placed for this, unless --ctx-size is given
SNAPSHOT_BYTES = GIB
TURN_SNAPSHOTS = 3  # of one turn of a chat: before its last message, before the reply, and after it


def window_pages_for(window: int, rows: int) -> int:
    """The most pages that so many consecutive rows see, wherever they start."""
    return pages_for(window + rows - 2) + 1


def cache_bytes(cache: CacheShape, limits: "Limits") -> int:
    """What a layer, some layers or a whole model take under the model's limits."""
    cache = cache.in_bits(limits.kv_bits)
    window_bytes = (limits.window_pages or 0) * PAGE_TOKENS * cache.window_bytes
    return limits.pages * page_bytes(cache, limits) + window_bytes + limits.slots * cache.state_bytes


def page_bytes(cache: CacheShape, limits: "Limits") -> int:
    """What one more of the limits' `pages` takes. Windows count if they have no pages of their own."""
    cache = cache.in_bits(limits.kv_bits)
    return PAGE_TOKENS * (cache.full_bytes + (0 if limits.window_pages else cache.window_bytes))


def snapshot_bytes(cache: CacheShape, limits: "Limits") -> int:
    """What it takes, beside full pages, to resume a sequence at a page's boundary."""
    window_bytes = cache.in_bits(limits.kv_bits).window_bytes
    return pages_for(cache.window) * PAGE_TOKENS * window_bytes + cache.state_bytes


def snapshot_budget(cache: CacheShape, limits: "Limits") -> int:
    """The most bytes that are held for snapshots alone."""
    return max(SNAPSHOT_BYTES, TURN_SNAPSHOTS * snapshot_bytes(cache, limits))
