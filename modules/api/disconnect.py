"""Ends a generation when its client disconnects."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import aclosing
from typing import Any

from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from halfbyte.modules.serving.output import Events


class WatchedResponse(Response):
    """A response that is worked on for as long as its client is connected.

    The server does not interrupt a handler whose client has left, so this watches for that itself.
    """

    def __init__(self, make: Callable[[], Awaitable[Response]]) -> None:
        super().__init__()
        self._make = make

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # An error from before the headers goes to the app's handlers.
        await race(self._answer(scope, receive, send), _until_disconnect(receive))

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = await self._make()
        if isinstance(response, StreamingResponse):
            await response.stream_response(send)
        else:
            await response(scope, receive, send)


class GenerationResponse(WatchedResponse):
    """One that is made from a generation's events, and ends the generation with itself."""

    def __init__(self, events: Events, respond: Callable[[Events], Awaitable[Response]]) -> None:
        super().__init__(lambda: respond(events))
        self._events = events

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._events):
            await super()._answer(scope, receive, send)


async def race(*work: Coroutine[Any, Any, None]) -> None:
    """When one ends, the others are cancelled."""
    tasks = [asyncio.create_task(each) for each in work]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    for task in tasks:
        if not task.cancelled():
            task.result()


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
