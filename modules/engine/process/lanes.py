"""Threads for work whose size a client chooses, in which small work never queues behind large."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

SMALL_BYTES = 2**14
THREADS_BY_SIZE = {SMALL_BYTES: 4, 2**18: 1, float("inf"): 1}  # for work of up to so many bytes
# How long a thread that computes may keep the GIL from another. At Python's 5 ms, an event loop or a step,
# which lets go of it many times, would crawl beside one busy lane.
SWITCH_SECONDS = 0.0005


class Lanes:
    """A queue for each class of size. Large work has one thread: more would contend for the GIL."""

    def __init__(self) -> None:
        self._lanes = {size: ThreadPoolExecutor(threads) for size, threads in THREADS_BY_SIZE.items()}

    def submit(self, size: int, work: Callable[[], T]) -> Future[T]:
        return next(lane for largest, lane in self._lanes.items() if size <= largest).submit(work)

    async def run(self, size: int, work: Callable[[], T]) -> T:
        """Cancelling it drops work that has not begun."""
        return await asyncio.wrap_future(self.submit(size, work))
