"""One model of the pool: its worker while it is in memory, who is using it, and how long it stays."""

import asyncio
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

from halfbyte.modules.engine.process.handle import Worker
from halfbyte.modules.engine.process.needs import Needs
from halfbyte.modules.model.options import LoadOptions

if TYPE_CHECKING:
    from halfbyte.modules.model.info import ModelInfo

State = Literal["empty", "loading", "ready", "idle", "failed"]


class Supervisor:
    """A model that has been loaded and not unloaded. With no worker it is idle, and loads again when asked.

    Each load starts a new worker, so unloading returns all of its memory.
    """

    def __init__(
        self,
        options: LoadOptions,
        needs: Needs,
        idle_seconds: float | None,
        on_expiry: Callable[["Supervisor"], None],
    ) -> None:
        self.options = options
        self.needs = needs
        self.worker: Worker | None = None
        self.info: ModelInfo | None = None  # once it has loaded
        self.failure: str | None = None  # why it did not load again
        self.is_chosen = False  # it was loaded on purpose, and not because a request named it
        self.is_returning = False  # it waits to load again, though no request has asked
        self.holds = 0  # callers that have been given it, and may have no request open yet
        self.idle = asyncio.Event()  # it is not busy
        self.last_used = time.monotonic()
        self.keep_seconds = idle_seconds  # for which it stays in memory once it is idle; None is for ever
        self._on_expiry = on_expiry
        self._timer: asyncio.TimerHandle | None = None

    @property
    def name(self) -> str:
        return self.info.name if self.info else self.options.model

    @property
    def state(self) -> State:
        if self.worker:
            return "ready" if self.worker.info else "loading"
        return "loading" if self.is_returning else "failed" if self.failure else "idle"

    @property
    def is_busy(self) -> bool:
        worker = self.worker
        return worker is not None and (self.holds > 0 or worker.info is None or not worker.idle.is_set())

    @property
    def expires_in(self) -> float | None:
        """The seconds that it stays in memory if nothing more is asked of it."""
        if self._timer is None:
            return self.keep_seconds
        return max(0.0, self._timer.when() - asyncio.get_running_loop().time())

    def serves(self, name: str) -> bool:
        """By name alone: it keeps the options that it was loaded with."""
        return name in (self.options.model, self.name)

    def hold(self) -> None:
        self.holds += 1
        self.last_used = time.monotonic()
        self.refresh()

    def keep(self, seconds: float | None) -> None:
        """It holds until this worker goes."""
        if self.worker:
            self.keep_seconds = seconds
            self.refresh()

    def refresh(self) -> None:
        """Call it when `is_busy` or `worker` may have changed.

        A request's end counts as a use only if it was the last, or else a model that is being left to
        finish would seem the most recent, and another be chosen in its place.
        """
        if self._timer:
            self._timer.cancel()
            self._timer = None
        if self.is_busy:
            return self.idle.clear()
        if not self.idle.is_set():
            self.last_used = time.monotonic()
            self.idle.set()
        if self.worker and self.keep_seconds is not None:
            self._timer = asyncio.get_running_loop().call_later(self.keep_seconds, self._on_expiry, self)
