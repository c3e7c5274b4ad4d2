"""A streamed response that is never silent for long, in any protocol."""

import asyncio
import json
import time
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.modules.api.disconnect import race

QUIET_SECONDS = 10  # clients and proxies drop a stream that is silent for much longer
HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # the second is for nginx
COMMENT = ": keep-alive\n\n"


def server_event(data: Any, name: str | None = None) -> str:
    return (f"event: {name}\n" if name else "") + f"data: {json.dumps(data)}\n\n"


class Stream(Response):
    """Sends `chunks`, and `keep_alive()` whenever they pause.

    The status goes out with the first of either. An error before that is an ordinary error response, and one
    after it is sent as `failure(error)`.
    """

    def __init__(
        self,
        chunks: AsyncGenerator[str, None],
        failure: Callable[[HalfbyteError], str],
        keep_alive: Callable[[], str] = lambda: COMMENT,
        media_type: str = "text/event-stream",
    ) -> None:
        self.status_code, self.media_type, self.background = 200, media_type, None
        self.init_headers(HEADERS)
        self._chunks, self._failure, self._keep_alive = chunks, failure, keep_alive
        self._begun = False
        self._last_write = time.monotonic()
        self._writing = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with aclosing(self._chunks):
                await race(self._relay(send), self._fill_pauses(send))
        except HalfbyteError as error:
            if not self._begun:
                raise
            await self._write(send, self._failure(error), more=False)
        else:
            await self._write(send, "", more=False)

    async def _relay(self, send: Send) -> None:
        async for chunk in self._chunks:
            await self._write(send, chunk)

    async def _fill_pauses(self, send: Send) -> None:
        while True:
            await asyncio.sleep(self._last_write + QUIET_SECONDS - time.monotonic())
            if time.monotonic() >= self._last_write + QUIET_SECONDS:
                await self._write(send, self._keep_alive())

    async def _write(self, send: Send, chunk: str, more: bool = True) -> None:
        async with self._writing:
            if not self._begun:
                self._begun = True
                await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await send({"type": "http.response.body", "body": chunk.encode(), "more_body": more})
            self._last_write = time.monotonic()
