"""Tells a worker that has hung from one whose step is only long."""

import asyncio
import contextlib
from collections.abc import Callable

import psutil

TICK_SECONDS = 1.0  # ticks are counted, so time for which the whole machine slept is not
STILL_TICKS = 30  # silent and using no processor time: stopped, or deadlocked
SILENT_TICKS = 900  # silent whatever it uses, as in an endless loop. A huge model's step can take minutes
BUSY_SHARE = 0.005  # of one core. A worker that waits for a slow disk still uses more


class Watchdog:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._silent_ticks = 0

    def reset(self) -> None:
        """The worker has reported."""
        self._silent_ticks = 0

    async def until_hung(self, has_work: Callable[[], bool]) -> float:
        """Returns, with the seconds of silence, once a worker that has work counts as hung."""
        used = 0.0
        while self._silent_ticks < SILENT_TICKS:
            await asyncio.sleep(TICK_SECONDS)
            # Clients that give up and try again leave gaps in the work, so a gap does not end a silence.
            self._silent_ticks += has_work()
            if has_work() and (self._silent_ticks - 1) % STILL_TICKS == 0:
                before, used = used, self._processor_seconds()
                if self._silent_ticks > 1 and used - before < BUSY_SHARE * STILL_TICKS * TICK_SECONDS:
                    break
        return round(self._silent_ticks * TICK_SECONDS)

    def _processor_seconds(self) -> float:
        """With those of its ranks and other children, for which it may be waiting."""
        total = 0.0
        with contextlib.suppress(psutil.NoSuchProcess):
            worker = psutil.Process(self._pid)
            for process in (worker, *worker.children(recursive=True)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    total += sum(process.cpu_times()[:4])  # its ended children's too
        return total
