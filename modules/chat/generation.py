"""A generation in a task of its own, so that a slow page never holds the engine back."""

import asyncio
import contextlib
import dataclasses
import time
from collections.abc import AsyncGenerator
from typing import Any

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.modules.engine.events import Delta, Finished, Progress, ScoredToken, Started
from halfbyte.modules.engine.process.client import EngineClient
from halfbyte.modules.engine.request import Request

QUICKEST_UPDATE_SECONDS = 0.1  # tokens that come within this time reach the page together
SLOWEST_UPDATE_SECONDS = 0.5
PAUSE_PER_WORK = 60  # the kernels use every core, so a watcher gets a sixtieth of one


class Generation:
    """One request's text, tokens and outcome so far."""

    def __init__(self, engine: EngineClient, request: Request) -> None:
        self.text = ""
        self.tokens: list[ScoredToken] = []
        self.started: Started | None = None
        self.finished: Finished | None = None
        self._progress: Progress | None = None
        self.error: str | None = None
        self._stop = asyncio.Event()
        self._first_text = asyncio.get_running_loop().create_future()
        request = dataclasses.replace(request, report_progress=True)
        self._task = asyncio.create_task(self._generate(engine, request))

    @property
    def done(self) -> bool:
        return self._task.done()

    def stop(self) -> None:
        """Frees the engine. The text so far stays."""
        self._stop.set()
        if self.started is None:
            self._task.cancel()

    async def wait(self, seconds: float | None = None) -> bool:
        """Whether it has ended. Cancelling the caller leaves it running."""
        await asyncio.wait([self._task], timeout=seconds)
        return self.done

    async def reading(self) -> AsyncGenerator[Progress | None, None]:
        """Yields how far the prompt has come, and None at the first text. A quick prompt yields nothing."""
        ends, when, shown = (self._task, self._first_text), asyncio.FIRST_COMPLETED, None
        while not (await asyncio.wait(ends, timeout=SLOWEST_UPDATE_SECONDS, return_when=when))[0]:
            if self._progress and self._progress != shown:
                yield (shown := self._progress)
        if shown:
            yield None

    async def updates(self) -> AsyncGenerator[None, None]:
        """Yields at the first text and then until the end, less often the more the caller does each time."""
        await asyncio.wait([self._task, self._first_text], return_when=asyncio.FIRST_COMPLETED)
        while not self.done:
            before = time.process_time()  # the caller may work in a thread
            yield
            pause = PAUSE_PER_WORK * (time.process_time() - before)
            await self.wait(min(max(pause, QUICKEST_UPDATE_SECONDS), SLOWEST_UPDATE_SECONDS))

    def details(self) -> dict[str, Any]:
        """How it went, as JSON. `ending` is stop, length, cancelled or failed, and absent until the end."""
        details: dict[str, Any] = {}
        if started := self.started:
            details |= {"model": started.model, "seed": started.seed}
            details["dropped_messages"] = started.dropped_messages
        if started and self.finished:
            timings = self.finished.timings
            details |= {
                "tokens": timings.predicted_n,
                "context_tokens": started.prompt_tokens + timings.predicted_n,
                "tokens_per_second": timings.tokens_per_second,
                "first_token_ms": timings.first_token_ms,
            }
        if self.error:
            details |= {"ending": "failed", "error": self.error}
        elif self.done:
            details["ending"] = self.finished.reason if self.finished else "cancelled"
        return details

    async def _generate(self, engine: EngineClient, request: Request) -> None:
        try:
            async with contextlib.aclosing(engine.generate(request, stop=self._stop)) as events:
                async for event in events:
                    match event:
                        case Delta():
                            self.text += event.text
                            self.tokens += event.tokens
                            if not self._first_text.done():
                                self._first_text.set_result(None)
                        case Started():
                            self.started = event
                        case Progress():
                            self._progress = event
                        case Finished():
                            self.finished = event
        except HalfbyteError as error:
            self.error = str(error)
