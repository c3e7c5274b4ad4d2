"""One worker process and its open requests, as the front process sees them."""

import asyncio
import contextlib
import logging
import pickle
import signal
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING

import psutil

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.modules.engine.errors import EngineUnavailable, GenerationError
from halfbyte.modules.engine.events import Activity, Finished
from halfbyte.modules.engine.process import wire
from halfbyte.modules.engine.process.watchdog import Watchdog
from halfbyte.modules.model.options import LoadOptions

if TYPE_CHECKING:
    from halfbyte.modules.model.info import ModelInfo

logger = logging.getLogger(__name__)

Inbox = asyncio.Queue[tuple[int, wire.Item]]  # by request id
MAX_UNREAD = 2**18  # items in one inbox
SAVING_SECONDS = 10  # for which a worker that is told to stop may write its prompt cache


class Worker:
    """A handle on one worker, which it starts. It takes requests once its model has loaded."""

    def __init__(
        self,
        options: LoadOptions,
        on_change: Callable[["Worker"], None],
        on_activity: Callable[[Activity], None],
    ) -> None:
        """`on_change` is called when it has loaded, when it becomes idle, and when it fails by itself."""
        self.process: asyncio.subprocess.Process | None = None
        self.activity = Activity()  # as last reported
        self.gpu: wire.GpuMemory | None = None
        self.options = options
        self.info: ModelInfo | None = None  # stays after a failure
        self.failure: str | None = None
        self.stopped = False  # it did not fail by itself
        self.settled = asyncio.Event()  # it has loaded, or never will
        self.idle = asyncio.Event()  # it has no open request
        self.idle.set()
        self._on_change = on_change
        self._on_activity = on_activity
        self._next_id = 0
        self._watchdog: Watchdog | None = None
        self._spawned = asyncio.Event()  # or it never will be
        self._inboxes: dict[int, Inbox] = {}
        self._reader = asyncio.create_task(self._read())

    @staticmethod
    async def spawn() -> asyncio.subprocess.Process:
        # -P keeps the working directory, which may hold anything, off the import path.
        # In a session of its own the worker misses the terminal's Ctrl-C even while Python starts.
        return await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "halfbyte.modules.engine.process.worker"),
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            start_new_session=True,
        )

    def open(self, inbox: Inbox, count: int) -> range:
        """New request ids, whose items go to `inbox`."""
        if self.failure is not None:
            raise EngineUnavailable(self.failure)
        ids = range(self._next_id, self._next_id + count)
        self._next_id = ids.stop
        self._inboxes |= dict.fromkeys(ids, inbox)
        self.idle.clear()
        return ids

    def abandon(self, request_id: int) -> None:
        if request_id in self._inboxes:
            self._close(request_id)
            self.send(wire.Cancel(request_id, abandoned=True))

    def send(self, command: wire.Command) -> None:
        assert self.process is not None and self.process.stdin is not None
        if not self.process.stdin.is_closing():
            self.process.stdin.write(wire.frame(command))

    @property
    def gpu_bytes(self) -> int:
        return self.gpu.held_bytes if self.gpu else 0

    def memory_bytes(self) -> int:
        return self.resident_bytes() + self.gpu_bytes

    def resident_bytes(self) -> int:
        """The main memory that it holds, with its ranks."""
        total = 0
        with contextlib.suppress(psutil.NoSuchProcess):
            if self.process:
                own = psutil.Process(self.process.pid)
                for process in (own, *(own.children() if self.options.tensor_parallel > 1 else ())):
                    total += process.memory_info().rss
        return total

    async def stop(self, reason: str | None = None) -> None:
        """Open requests get EngineUnavailable. It returns once the process has gone."""
        self.stopped |= self.failure is None
        self._fail(reason or f"{self.options.model} was unloaded")
        await self._spawned.wait()
        if self.process is None:
            return
        assert self.process.stdin is not None
        if self.options.prompt_cache and self.info and self.stopped:
            self.send(wire.Stop())
            if not (await asyncio.wait([self._reader], timeout=SAVING_SECONDS))[0]:
                logger.warning("Stopping %s before all of its prompt cache is written", self.options.model)
        self.process.stdin.close()  # the worker's cue to exit
        if not (await asyncio.wait([self._reader], timeout=2))[0]:
            with contextlib.suppress(ProcessLookupError):
                self.process.kill()
        await self.process.wait()

    async def _read(self) -> None:
        try:
            process = self.process = await self.spawn()
        except OSError as error:
            return self._report_end(f"could not start: {error.strerror}")
        finally:
            self._spawned.set()
        self.send(wire.Load(self.options, logging.getLogger("halfbyte").getEffectiveLevel()))
        pipe = process.stdout
        assert pipe is not None
        watching = asyncio.create_task(self._kill_if_hung(process))
        with contextlib.suppress(asyncio.IncompleteReadError):
            while True:
                (length,) = wire.LENGTH.unpack(await pipe.readexactly(wire.LENGTH.size))
                self._receive(pickle.loads(await pipe.readexactly(length)))
        code = await process.wait()
        watching.cancel()
        self._report_end(_ending(code))

    async def _kill_if_hung(self, process: asyncio.subprocess.Process) -> None:
        """A load is not watched: it may wait for a download, or for other machines' ranks."""
        await self.settled.wait()
        self._watchdog = Watchdog(process.pid)
        seconds = await self._watchdog.until_hung(lambda: not self.idle.is_set())
        self._report_end(f"gave no answer for {seconds:g} seconds, and was ended")
        with contextlib.suppress(ProcessLookupError):
            process.kill()

    def _report_end(self, ending: str) -> None:
        self._receive(wire.NotLoaded(f"The process that ran {self.options.model} {ending}"))

    def _receive(self, report: wire.Report) -> None:
        match report:
            case wire.Log(record):
                logging.getLogger(record["name"]).handle(logging.makeLogRecord(record))
            case _ if self.failure is not None:
                pass
            case wire.Events(items, activity):
                if self._watchdog:
                    self._watchdog.reset()
                self.activity = activity
                self._on_activity(activity)
                for request_id, item in items:
                    self._deliver(request_id, item)
            case wire.GpuMemory():
                self.gpu = report
            case wire.Loaded(info):
                self.info = info
                self.settled.set()
                self._on_change(self)
            case wire.NotLoaded(reason):
                self._fail(reason)
                self._on_change(self)

    def _deliver(self, request_id: int, item: wire.Item) -> None:
        if (inbox := self._inboxes.get(request_id)) is None:
            return
        if inbox.qsize() >= MAX_UNREAD:
            self.abandon(request_id)
            item = GenerationError(f"The reply was ended with {MAX_UNREAD} of its pieces unread; read sooner")
        elif isinstance(item, Finished | wire.Answer | HalfbyteError):
            self._close(request_id)
        inbox.put_nowait((request_id, item))

    def _close(self, request_id: int) -> None:
        del self._inboxes[request_id]
        if not self._inboxes:
            self.idle.set()
            if self.failure is None:
                self._on_change(self)

    def _fail(self, reason: str) -> None:
        if self.failure is not None:
            return
        self.failure = reason
        self.settled.set()
        self._on_activity(Activity(endings=["error"] * len(self._inboxes)))
        for request_id, inbox in list(self._inboxes.items()):
            inbox.put_nowait((request_id, EngineUnavailable(reason)))
            self._close(request_id)


def _ending(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}; the log above has the cause"
    if code == -signal.SIGKILL:
        return "was killed, perhaps for lack of memory; try a smaller model or --ctx-size"
    return f"crashed ({signal.strsignal(-code)}); --kernels reference avoids the native code"
