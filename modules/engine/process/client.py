"""The front process's handle on the engine. It imports no torch: the model lives in a worker process."""

import asyncio
import contextlib
import copy
import pickle
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.loaders.sources.local.adapters import LocalAdapter
from halfbyte.modules.engine.errors import Overloaded
from halfbyte.modules.engine.events import Event, Finished
from halfbyte.modules.engine.process import wire
from halfbyte.modules.engine.process.handle import Inbox, Worker
from halfbyte.modules.engine.process.lanes import SMALL_BYTES, Lanes
from halfbyte.modules.engine.process.pool import Pool, Wanted
from halfbyte.modules.engine.process.supervisor import State
from halfbyte.modules.engine.prompt.prepare import Prompt
from halfbyte.modules.engine.request import Request, require_unicode
from halfbyte.modules.model.options import LoadOptions

if TYPE_CHECKING:
    from halfbyte.modules.model.info import ModelInfo

MAX_OPEN_REQUESTS = 512  # running and waiting together
TURN_SECONDS = 0.002  # for which one reader catches up before the others go on


class EngineClient:
    """Sends requests to the default chat model of a pool of workers, or to another model that they name.

    Each waits for a model that is loading, idle or starting again. The properties describe the default
    model, or in a client that `hold` gave, the one that is held.
    """

    def __init__(self, idle_seconds: float | None = None, max_models: int | None = None) -> None:
        self.pool = Pool(idle_seconds, max_models)
        self._held: Worker | None = None
        self._lanes = Lanes()

    @property
    def state(self) -> State:
        if self._held:
            return "failed" if self._held.failure else "ready"
        residency = self.pool.residency
        return residency.default.state if residency.default else "failed" if residency.failure else "empty"

    @property
    def info(self) -> "ModelInfo | None":
        """The model that can answer: it is ready, or idle and loads again when asked."""
        model = self._held or self.pool.residency.default
        return model.info if model and self.state in ("ready", "idle") else None

    @property
    def options(self) -> LoadOptions | None:
        """The load options of the model that a request would get."""
        model = self._held or self.pool.residency.default
        return model.options if model else None

    @property
    def status(self) -> str:
        return self.pool.status

    @property
    def closing(self) -> bool:
        return self.pool.closing

    @property
    def open_requests(self) -> int:
        """Those of every model."""
        return self.pool.open_requests

    @property
    def worker_pid(self) -> int | None:
        default = self.pool.residency.default
        worker = self._held or (default and default.worker)
        return worker.process.pid if worker and worker.process else None

    def serves(self, name: str) -> bool:
        """Whether this names one of the pool's models, which any client may use."""
        return self.pool.residency.named(name) is not None

    async def load(self, options: LoadOptions) -> "ModelInfo":
        return await self.pool.load(options)

    async def unload(self, name: str | None = None) -> None:
        await self.pool.unload(name)

    async def close(self, fault: str | None = None) -> None:
        await self.pool.close(fault)

    @contextlib.asynccontextmanager
    async def hold(self, model: Wanted = None) -> AsyncIterator[Self]:
        """A client of one model, which stays loaded for the block.

        Inside it, use that client alone: any other request may queue behind one that waits for the block.
        """
        async with contextlib.AsyncExitStack() as stack:
            held = copy.copy(self)
            with self._counted(1):
                held._held = await stack.enter_async_context(self.pool.hold(model))
            yield held

    async def generate(
        self, request: Request, stop: asyncio.Event | None = None
    ) -> AsyncGenerator[Event, None]:
        """Yields Started, Deltas and Finished, or raises a HalfbyteError.

        Setting `stop` brings a Finished within a step, once the model has loaded. Closing the iterator, or
        cancelling the task that waits on it, frees the work as quickly and waits for nothing. A loop that
        may be left early belongs inside `contextlib.aclosing`.
        """
        async with contextlib.aclosing(self.generate_many(request, stop)) as events:
            async for _, event in events:
                yield event

    async def generate_many(
        self, request: Request, stop: asyncio.Event | None = None, model: Wanted = None
    ) -> AsyncGenerator[tuple[int, Event], None]:
        """Like `generate`, by choice. Every Started comes first, and one choice's error ends them all.

        If `model` is not loaded, it loads once the earlier requests of those that must leave have ended.
        """
        arguments = await self._pickled(request.size, request)
        job = wire.Job(range(request.choices), "prepare", arguments, request.has_grammar)
        async with contextlib.aclosing(self._exchange(job, stop, model)) as items:
            async for item in items:
                yield item

    async def tokenize(self, text: str, add_bos: bool = True) -> Sequence[int]:
        require_unicode(text, "text")
        return await self.call("tokenize", len(text), text, add_bos)

    async def detokenize(self, tokens: Sequence[int], skip_special: bool = False) -> str:
        return await self.call("detokenize", len(tokens), tokens, skip_special)

    async def render(self, request: Request) -> Prompt:
        """The prompt exactly as `generate` would use it, even if it is too long for the context."""
        return await self.call("render", request.size, request)

    async def choose_adapter(self, adapter: LocalAdapter | None) -> None:
        """Sets the default model's default adapter, which it keeps through idling and crashes."""
        async with self.hold() as engine:
            await engine.call("choose_adapter", 0, adapter)
            for model in self.pool.residency.models:
                if model.worker is engine._held:
                    model.options = replace(model.options, lora=adapter)

    async def _pickled(self, size: int, *arguments: Any) -> bytes:
        """Small ones are done at once, so that requests keep the order in which they were made."""
        work = partial(pickle.dumps, arguments, pickle.HIGHEST_PROTOCOL)
        return work() if size <= SMALL_BYTES else await self._lanes.run(size, work)

    async def call(self, method: wire.Method, size: int, *arguments: Any) -> Any:
        """The result of one of the engine's methods. `size` is about how many bytes the arguments hold."""
        job = wire.Job(range(1), method, await self._pickled(size, *arguments))
        ((_, answer),) = [item async for item in self._exchange(job)]
        return answer.value

    async def _exchange(
        self, job: wire.Job, stop: asyncio.Event | None = None, model: Wanted = None
    ) -> AsyncGenerator[tuple[int, Any], None]:
        """Sends a job under a worker's own ids, and yields what comes back, by index, to the end."""
        inbox: Inbox = asyncio.Queue()
        with self._counted(len(job.ids)):
            # From here its open requests keep the model busy, so a reader that has stalled does not.
            async with contextlib.nullcontext(self._held) if self._held else self.pool.hold(model) as worker:
                job = replace(job, ids=worker.open(inbox, len(job.ids)))
            async with contextlib.aclosing(_converse(worker, job, inbox, stop)) as items:
                async for item in items:
                    yield item

    @contextlib.contextmanager
    def _counted(self, requests: int) -> Iterator[None]:
        if self.pool.open_requests + requests > MAX_OPEN_REQUESTS:
            raise Overloaded(f"The queue holds {MAX_OPEN_REQUESTS} requests at most; try again shortly")
        self.pool.open_requests += requests
        try:
            yield
        finally:
            self.pool.open_requests -= requests


async def _converse(
    worker: Worker, job: wire.Job, inbox: Inbox, stop: asyncio.Event | None
) -> AsyncGenerator[tuple[int, Any], None]:
    ids, count = job.ids, len(job.ids)

    async def relay(stop: asyncio.Event) -> None:
        await stop.wait()
        for request_id in ids:
            worker.send(wire.Cancel(request_id))

    relaying = asyncio.create_task(relay(stop)) if stop else None
    try:
        worker.send(job)
        turn_ends = time.monotonic() + TURN_SECONDS
        while count:
            if time.monotonic() > turn_ends:  # a queue that has items never gives the event loop a turn
                await asyncio.sleep(0)
                turn_ends = time.monotonic() + TURN_SECONDS
            request_id, item = await inbox.get()
            if isinstance(item, HalfbyteError):
                raise item
            count -= isinstance(item, Finished | wire.Answer)
            yield request_id - ids.start, wire.unpack(item)
    finally:
        if relaying:
            relaying.cancel()
        for request_id in ids:
            worker.abandon(request_id)
