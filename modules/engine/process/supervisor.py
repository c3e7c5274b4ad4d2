"""Which model is loaded: loading, replacing, unloading when idle, and starting again after a crash."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Coroutine
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from halfbyte.modules.engine.errors import EngineUnavailable, LoadFailed, LoadInterrupted
from halfbyte.modules.engine.events import Activity
from halfbyte.modules.engine.process.handle import Worker
from halfbyte.modules.model.options import LoadOptions

if TYPE_CHECKING:
    from halfbyte.modules.model.info import ModelInfo

logger = logging.getLogger(__name__)

State = Literal["empty", "loading", "ready", "idle", "failed"]

DRAIN_SECONDS = 30.0  # how long running requests may delay a load or the server's end


class Supervisor:
    """Starts and stops workers, from one event loop.

    Each load starts a new worker, so unloading returns all of its memory.
    """

    def __init__(self, idle_seconds: float | None = None) -> None:
        self.observers: list[Callable[[Activity], None]] = []
        self.idle_seconds = idle_seconds
        self._idle_timer: asyncio.TimerHandle | None = None
        self._worker: Worker | None = None
        # The last to have loaded, until it is unloaded. Its model comes back whenever none is running.
        self._proven: Worker | None = None
        self._turn = asyncio.Lock()  # first come, first served; held while a worker is replaced
        self._closing = False
        self._fault: str | None = None  # why it is closing, if nobody asked for that
        self._chores: set[asyncio.Task[None]] = set()

    @property
    def state(self) -> State:
        worker = self._worker
        if worker is None:
            return "empty" if self._proven is None else "idle"
        if worker.failure is not None:
            return "loading" if self._chores or self._turn.locked() else "failed"
        return "loading" if worker.info is None else "ready"

    @property
    def info(self) -> "ModelInfo | None":
        """The model that can answer: it is ready, or idle and loads again when asked."""
        return self._proven.info if self._proven and self.state in ("ready", "idle") else None

    @property
    def options(self) -> LoadOptions | None:
        """The load options of the model that a request would get."""
        worker = self._live() or self._proven
        return worker.options if worker else None

    @property
    def status(self) -> str:
        """The state as a sentence for the user, with the cause of a failure."""
        if self._fault:
            return self._fault
        if info := self.info:
            return f"{info.name} is {'ready' if self._worker else 'idle, and loads again when it is asked'}"
        if self.state == "loading" and (options := self.options):
            return f"{options.model} is still loading"
        return (
            self._worker and self._worker.failure
        ) or "No model is loaded; load one, or start with --model"

    @property
    def worker_pid(self) -> int | None:
        worker = self._live()
        return worker.process.pid if worker else None

    async def load(self, options: LoadOptions) -> "ModelInfo":
        """Lets running requests finish, for DRAIN_SECONDS at most, and frees their model first.

        If it raises LoadFailed or is cancelled, the previous model comes back.
        """
        async with self._turn:
            if (current := self._live()) and current.info:
                await _drained(current)
            worker = await self._replace(options)
        try:
            await worker.settled.wait()
        except asyncio.CancelledError:
            await worker.stop()
            if self._worker is worker:
                self._worker = None
                self._later(self._restore())
            raise
        if worker.info is None:
            raise (LoadInterrupted if worker.stopped else LoadFailed)(worker.failure)
        return worker.info

    def keep(self, seconds: float | None) -> None:
        """Sets how long the model stays once it is idle; None is for ever."""
        self.idle_seconds = seconds
        if (worker := self._live()) and worker.idle.is_set():
            self._observe(Activity())

    def rename(self, options: LoadOptions, model: str) -> None:
        """Has the model that loaded with `options` come back by another name, after idling or a crash."""
        if self._proven and self._proven.options is options:
            self._proven.options = replace(options, model=model)

    async def unload(self) -> None:
        """Returns once the worker has gone. Open requests get EngineUnavailable."""
        if worker := self._worker:  # at once, since whoever has the turn may be waiting for its requests
            self._proven = None
            await worker.stop(self._fault)
        async with self._turn:
            self._proven = None
            await self._stop_worker()

    async def drain(self) -> None:
        """Refuses new requests from now on, and gives the open ones DRAIN_SECONDS to finish."""
        self._closing = True
        if (worker := self._live()) and worker.info:
            await _drained(worker)

    async def close(self, fault: str | None = None) -> None:
        """Call it before the event loop ends. Open and later requests are told of a `fault`."""
        self._closing, self._fault = True, self._fault or fault
        await self.unload()
        await asyncio.gather(*self._chores)

    @property
    def closing(self) -> bool:
        return self._closing

    async def _worker_for(self, model: LoadOptions | None) -> Worker:
        """The caller opens its requests before it next awaits, and the worker then stays until they end."""
        async with self._turn:
            self._require_open()
            worker = self._live()
            if model is not None and not self.serves(model.model):
                if worker:
                    await worker.idle.wait()
                return await self._replace(model)
            if worker:
                return worker
            if self._proven is None:
                raise EngineUnavailable(self.status)
            return await self._replace(self._proven.options)

    def serves(self, name: str) -> bool:
        """Whether this is the loaded model, by name alone: it keeps the options that it was loaded with."""
        worker = self._live() or self._proven
        return worker is not None and name in (worker.options.model, worker.info and worker.info.name)

    def _live(self) -> Worker | None:
        return self._worker if self._worker and self._worker.failure is None else None

    def _require_open(self) -> None:
        if self._closing:
            raise EngineUnavailable(self._fault or "The server is shutting down")

    async def _replace(self, options: LoadOptions) -> Worker:
        await self._stop_worker()
        self._require_open()
        self._worker = Worker(await Worker.spawn(), options, self._changed, self._observe)
        return self._worker

    async def _stop_worker(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            await worker.stop()

    def _changed(self, worker: Worker) -> None:
        if worker.failure is None:
            self._proven = worker
        elif worker.info is not None:
            self._observe(Activity(crashes=1))
            logger.error("%s. Loading it again", worker.failure)
            self._later(self._restore())
        elif self._proven is not None and self._proven.options is worker.options:
            logger.error("%s", worker.failure)  # trying again waits for a request, so that it cannot loop
        elif self._proven is not None:
            logger.error("%s. Loading %s again", worker.failure, self._proven.options.model)
            self._later(self._restore())

    def _observe(self, activity: Activity) -> None:
        for observer in self.observers:
            observer(activity)
        if self._idle_timer is not None:
            self._idle_timer.cancel()
        if self.idle_seconds is not None and not activity.running and (worker := self._live()):
            loop = asyncio.get_running_loop()
            self._idle_timer = loop.call_later(self.idle_seconds, lambda: self._later(self._rest(worker)))

    async def _restore(self) -> None:
        with contextlib.suppress(EngineUnavailable):
            await self._worker_for(None)

    async def _rest(self, worker: Worker) -> None:
        async with self._turn:
            if self._live() is worker and worker.idle.is_set():
                await self._stop_worker()
                logger.info(
                    "Unloaded %s after --idle-timeout; a request loads it again", worker.options.model
                )

    def _later(self, chore: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(chore)
        self._chores.add(task)
        task.add_done_callback(self._chores.discard)


async def _drained(worker: Worker) -> None:
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(worker.idle.wait(), DRAIN_SECONDS)
