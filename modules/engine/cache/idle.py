"""How much of finished requests stays in memory."""

from typing import TYPE_CHECKING

from halfbyte.kernels.batch import pages_for
from halfbyte.modules.model.cache_size import SNAPSHOT_BYTES, USUAL_CONTEXT, page_bytes

if TYPE_CHECKING:
    from halfbyte.modules.model.runner import Runner

IDLE_KV_BYTES = 256 * 2**20  # of finished requests' pages are kept, however short they were
KEY_BYTES = 4096  # is charged for a page that holds nothing, which bounds the keys that are remembered


def idle_pages_kept(runner: "Runner", longest_pages: int) -> int:
    """How many pages of finished requests to keep, if the longest of them has had so many.

    An agent comes back to its conversation after side requests, and after a subagent's as long as its own.
    """
    cache, limits = runner.spec.cache, runner.limits
    # A snapshot is lost with the last page before it, where a dense model would lose only that page.
    idle_bytes = SNAPSHOT_BYTES if limits.window_pages or cache.state_bytes else IDLE_KV_BYTES
    usual_pages = pages_for(min(limits.max_positions, USUAL_CONTEXT))
    return max(idle_bytes // (page_bytes(cache, limits) or KEY_BYTES), usual_pages + 2 * longest_pages)
