"""Limits on a request body's size and nesting, which apply before anything parses it."""

from itertools import accumulate

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import Message, Receive, Scope

from halfbyte.modules.api.errors import HttpError
from halfbyte.modules.engine.errors import RequestError

MAX_BODY_BYTES = 4 * 2**20
MAX_PAGE_BODY_BYTES = 64 * 2**20  # the page takes files
MAX_NESTING = 64


def capped(scope: Scope, receive: Receive, limit: int) -> Receive:
    """A stated length is refused at once, and an unstated one when it gets there."""
    message = f"The body is over the limit of {limit} bytes; send less"
    stated = Headers(scope=scope).get("content-length", "")
    if stated.isdecimal() and int(stated) > limit:
        raise HttpError(413, message, "body_too_large")
    received = 0

    async def counting() -> Message:
        nonlocal received
        part = await receive()
        received += len(part.get("body", b""))
        if received > limit:
            raise HTTPException(413, message)  # which any app that is reading turns into a response
        return part

    return counting


async def read_body(scope: Scope, receive: Receive, limit: int) -> bytes:
    try:
        return await Request(scope, capped(scope, receive, limit)).body()
    except HTTPException as error:
        raise HttpError(error.status_code, error.detail, "body_too_large") from None


async def checked_json(scope: Scope, receive: Receive) -> tuple[Scope, Receive]:
    """The same request, within the limits and labelled as JSON, which old clients do not say."""
    body = await read_body(scope, receive, MAX_BODY_BYTES)
    check_nesting(body)
    scope = dict(scope)
    MutableHeaders(scope=scope)["content-type"] = "application/json"
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return scope, replay


def check_nesting(text: bytes) -> None:
    if b"\0" in text:
        raise RequestError("The body is not JSON in UTF-8; send it as that")
    outside_strings = b"".join(text.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"')[::2])
    brackets = outside_strings.translate(None, bytes(set(range(256)) - set(b"[]{}")))
    if MAX_NESTING + 1 in accumulate(1 if bracket in b"[{" else -1 for bracket in brackets):
        raise RequestError(f"The body nests deeper than {MAX_NESTING} levels; flatten it")
