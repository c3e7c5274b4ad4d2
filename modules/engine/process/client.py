"""The front process's handle on the engine. It imports no torch: the model lives in a worker process."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any, Literal

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.modules.engine.errors import Overloaded
from halfbyte.modules.engine.events import Event, Finished, Started
from halfbyte.modules.engine.process import wire
from halfbyte.modules.engine.process.handle import Inbox, Worker
from halfbyte.modules.engine.process.supervisor import Supervisor
from halfbyte.modules.engine.prompt.prepare import Prompt
from halfbyte.modules.engine.request import Request, require_unicode
from halfbyte.modules.model.options import LoadOptions

MAX_OPEN_REQUESTS = 512  # running and waiting together


class EngineClient(Supervisor):
    """Sends requests to the worker. Each waits for a model that is loading, idle or starting again."""

    def __init__(self, idle_seconds: float | None = None) -> None:
        super().__init__(idle_seconds)
        self.open_requests = 0

    async def generate(
        self, request: Request, stop: asyncio.Event | None = None
    ) -> AsyncGenerator[Event, None]:
        """Yields Started, Deltas and Finished, or raises a HalfbyteError.

        Setting `stop` brings a Finished within a step, once the model has loaded. Closing the iterator, or
        cancelling the task that waits on it, frees the work as quickly and waits for nothing. A loop that
        may be left early belongs inside `contextlib.aclosing`.
        """
        async with contextlib.aclosing(self.generate_many([request], stop)) as events:
            async for _, event in events:
                yield event

    async def generate_many(
        self, requests: Sequence[Request], stop: asyncio.Event | None = None, model: LoadOptions | None = None
    ) -> AsyncGenerator[tuple[int, Event], None]:
        """Like `generate`, by index. Every Started comes first, and one request's error ends them all.

        If `model` is not the loaded one, it is loaded once the requests that came earlier have ended.
        """
        early: list[tuple[int, Event]] = []
        unstarted = len(requests)
        exchange = self._exchange(len(requests), lambda id_, i: wire.Submit(id_, requests[i]), stop, model)
        async with contextlib.aclosing(exchange) as items:
            async for item in items:
                if not unstarted:
                    yield item
                    continue
                early.append(item)
                unstarted -= isinstance(item[1], Started)
                if not unstarted:
                    for each in sorted(early, key=lambda each: not isinstance(each[1], Started)):
                        yield each

    async def tokenize(self, text: str, add_bos: bool = True) -> list[int]:
        require_unicode(text, "text")
        return await self._call("tokenize", text, add_bos)

    async def detokenize(self, tokens: Sequence[int], skip_special: bool = False) -> str:
        return await self._call("detokenize", list(tokens), skip_special)

    async def render(self, request: Request) -> Prompt:
        """The prompt exactly as `generate` would use it, even if it is too long for the context."""
        return await self._call("render", request)

    async def _call(self, method: Literal["tokenize", "detokenize", "render"], *arguments: Any) -> Any:
        ((_, answer),) = [
            item async for item in self._exchange(1, lambda id_, _: wire.Call(id_, method, arguments))
        ]
        return answer.value

    async def _exchange(
        self,
        count: int,
        command: Callable[[int, int], wire.Command],
        stop: asyncio.Event | None = None,
        model: LoadOptions | None = None,
    ) -> AsyncGenerator[tuple[int, Any], None]:
        """Sends `command(id, index)` for each index, and yields what comes back until all have ended."""
        if self.open_requests + count > MAX_OPEN_REQUESTS:
            raise Overloaded(f"The queue holds {MAX_OPEN_REQUESTS} requests at most; try again shortly")
        self.open_requests += count
        try:
            while True:
                worker = await self._worker_for(model)
                try:
                    async with contextlib.aclosing(_converse(worker, count, command, stop)) as items:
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
    worker: Worker, count: int, command: Callable[[int, int], wire.Command], stop: asyncio.Event | None
) -> AsyncGenerator[tuple[int, Any], None]:
    inbox: Inbox = asyncio.Queue()
    indexes = {worker.open(inbox): index for index in range(count)}

    async def relay(stop: asyncio.Event) -> None:
        await stop.wait()
        for request_id in indexes:
            worker.send(wire.Cancel(request_id))

    relaying = asyncio.create_task(relay(stop)) if stop else None
    try:
        for request_id, index in indexes.items():
            worker.send(command(request_id, index))
        while count:
            request_id, item = await inbox.get()
            if isinstance(item, HalfbyteError):
                raise item
            count -= isinstance(item, Finished | wire.Answer)
            yield indexes[request_id], item
    finally:
        if relaying:
            relaying.cancel()
        for request_id in indexes:
            worker.abandon(request_id)
