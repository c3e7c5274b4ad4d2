"""The front process's handle on the engine. It imports no torch: the model lives in a worker process."""

import asyncio
import contextlib
import pickle
import time
from collections.abc import AsyncGenerator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.modules.engine.errors import Overloaded
from halfbyte.modules.engine.events import Event, Finished
from halfbyte.modules.engine.process import wire
from halfbyte.modules.engine.process.handle import Inbox, Worker
from halfbyte.modules.engine.process.lanes import SMALL_BYTES, Lanes
from halfbyte.modules.engine.process.supervisor import Supervisor
from halfbyte.modules.engine.prompt.prepare import Prompt
from halfbyte.modules.engine.request import Request, require_unicode
from halfbyte.modules.model.options import LoadOptions

MAX_OPEN_REQUESTS = 512  # running and waiting together
TURN_SECONDS = 0.002  # for which one reader catches up before the others go on


class EngineClient(Supervisor):
    """Sends requests to the worker. Each waits for a model that is loading, idle or starting again."""

    def __init__(self, idle_seconds: float | None = None) -> None:
        super().__init__(idle_seconds)
        self.open_requests = 0
        self._lanes = Lanes()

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
        self, request: Request, stop: asyncio.Event | None = None, model: LoadOptions | None = None
    ) -> AsyncGenerator[tuple[int, Event], None]:
        """Like `generate`, by choice. Every Started comes first, and one choice's error ends them all.

        If `model` is not the loaded one, it is loaded once the requests that came earlier have ended.
        """
        arguments = await self._pickled(request.size, request)
        job = wire.Job(range(request.choices), "prepare", arguments, request.grammar is not None)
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
        self, job: wire.Job, stop: asyncio.Event | None = None, model: LoadOptions | None = None
    ) -> AsyncGenerator[tuple[int, Any], None]:
        """Sends a job under a worker's own ids, and yields what comes back, by index, to the end."""
        count = len(job.ids)
        if self.open_requests + count > MAX_OPEN_REQUESTS:
            raise Overloaded(f"The queue holds {MAX_OPEN_REQUESTS} requests at most; try again shortly")
        self.open_requests += count
        try:
            while True:
                worker = await self._worker_for(model)
                try:
                    async with contextlib.aclosing(_converse(worker, job, stop)) as items:
                        async for item in items:
                            yield item
                    return
                except HalfbyteError:
                    # A request for any model need not fail with one that never loaded, if there is another.
                    if model is not None or worker.info is not None or self.options in (None, worker.options):
                        raise
        finally:
            self.open_requests -= count


async def _converse(
    worker: Worker, job: wire.Job, stop: asyncio.Event | None
) -> AsyncGenerator[tuple[int, Any], None]:
    inbox: Inbox = asyncio.Queue()
    count = len(job.ids)
    ids = worker.open(inbox, count)

    async def relay(stop: asyncio.Event) -> None:
        await stop.wait()
        for request_id in ids:
            worker.send(wire.Cancel(request_id))

    relaying = asyncio.create_task(relay(stop)) if stop else None
    try:
        worker.send(replace(job, ids=ids))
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
