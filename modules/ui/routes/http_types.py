"""The input and response types that the routes under /ui/ share."""

import asyncio
import contextlib
import json
from collections.abc import AsyncGenerator
from typing import Annotated
from urllib.parse import quote, unquote

from fastapi import Depends, HTTPException, Request, WebSocket, WebSocketDisconnect
from pydantic import BeforeValidator, Field
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from halfbyte.modules.library.document_folder import safe_stem
from halfbyte.modules.library.documents import replace_lone_surrogates
from halfbyte.modules.ui.visitor import Visitor


async def _visitor(request: Request) -> Visitor:
    """A page names the account that it was opened in. Another may have signed in since, in another tab."""
    visitor, expected = request.app.state.site.visitor(request), request.headers.get("x-halfbyte-user")
    if expected is not None and unquote(expected) != (visitor.user or ""):
        raise HTTPException(401, "Another account has signed in")
    return visitor


CurrentVisitor = Annotated[Visitor, Depends(_visitor)]
Text = Annotated[
    str, BeforeValidator(lambda value: replace_lone_surrogates(value) if isinstance(value, str) else value)
]
Count = Annotated[int, Field(ge=0, lt=2**53)]


class JsonLines(StreamingResponse):
    """Sends each value as a line, and closes `values` as soon as the page has gone."""

    def __init__(self, values: AsyncGenerator[object, None]) -> None:
        self._values = values
        lines = (json.dumps(value) + "\n" async for value in values)
        super().__init__(lines, headers={"X-Accel-Buffering": "no"}, media_type="application/x-ndjson")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with contextlib.aclosing(self._values):
            await super().__call__(scope, receive, send)


async def send_each(socket: WebSocket, values: AsyncGenerator[object, None]) -> None:
    """Sends each value as a message, and closes `values` as soon as the page has gone."""

    async def send() -> None:
        with contextlib.suppress(WebSocketDisconnect):
            async with contextlib.aclosing(values):
                async for value in values:
                    await socket.send_text(json.dumps(value))
            await socket.close()

    await socket.accept()
    async with asyncio.TaskGroup() as tasks:
        sending, leaving = tasks.create_task(send()), tasks.create_task(socket.receive())
        sending.add_done_callback(lambda _: leaving.cancel())
        leaving.add_done_callback(lambda _: sending.cancel())


def download(name: str, suffix: str, data: bytes) -> Response:
    disposition = f"attachment; filename*=UTF-8''{quote(safe_stem(name), safe='')}{suffix}"
    return Response(data, media_type="application/octet-stream", headers={"Content-Disposition": disposition})
