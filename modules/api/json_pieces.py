"""JSON that is written a piece at a time, so that a large body never holds up the event loop."""

import asyncio
import io
import json
from collections.abc import AsyncIterator, Iterator, Sequence
from itertools import chain
from typing import Any

from starlette.responses import Response, StreamingResponse

CHUNK_CHARACTERS = 2**17
ITEMS_AT_ONCE = 2**14


class Items:
    """A list that is encoded as it grows. It holds no objects, which would slow garbage collections."""

    def __init__(self) -> None:
        self._text = io.StringIO()

    def extend(self, values: list[Any]) -> None:
        if values:
            self._text.write(", " * bool(self._text.tell()) + json.dumps(values)[1:-1])

    def __str__(self) -> str:
        return f"[{self._text.getvalue()}]"


def pieces_response(body: Any, colon: str = ": ") -> Response:
    """A large body goes out in chunks. It may hold Items, and arrays of numbers."""
    chunks = _chunks(_pieces(body, colon))
    first = next(chunks)
    if len(first) < CHUNK_CHARACTERS:
        return Response(first, media_type="application/json")

    async def paced() -> AsyncIterator[str]:
        for chunk in chain([first], chunks):
            yield chunk
            await asyncio.sleep(0)

    return StreamingResponse(paced(), media_type="application/json")


def _chunks(pieces: Iterator[str]) -> Iterator[str]:
    chunk = ""
    for piece in pieces:
        chunk += piece
        if len(chunk) >= CHUNK_CHARACTERS:
            yield chunk
            chunk = ""
    yield chunk


def _pieces(value: Any, colon: str) -> Iterator[str]:
    match value:
        case Items():
            yield str(value)
        case dict():
            yield "{"
            for index, (key, item) in enumerate(value.items()):
                yield f"{', ' * bool(index)}{json.dumps(key)}{colon}"
                yield from _pieces(item, colon)
            yield "}"
        case list():
            yield "["
            for index, item in enumerate(value):
                yield ", " * bool(index)
                yield from _pieces(item, colon)
            yield "]"
        case Sequence() if not isinstance(value, str):
            yield "["
            for start in range(0, len(value), ITEMS_AT_ONCE):
                yield ", " * bool(start) + json.dumps(list(value[start : start + ITEMS_AT_ONCE]))[1:-1]
            yield "]"
        case _:
            yield json.dumps(value)
