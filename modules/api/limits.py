"""Limits on a request body's size and structure, which apply before anything parses it."""

import asyncio
from itertools import accumulate

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import Message, Receive, Scope

from halfbyte.modules.api.errors import HttpError
from halfbyte.modules.engine.errors import RequestError

MAX_BODY_BYTES = 4 * 2**20
MAX_LARGE_BODY_BYTES = 32 * 2**20  # as Anthropic allows. Outside its strings, MAX_BODY_BYTES still holds
# An agent's history comes with its files and screenshots, and an index's passages by the thousand.
LARGE_BODY_PATHS = (
    *("/v1/chat/completions", "/v1/responses", "/v1/messages", "/api/chat", "/api/generate"),
    "/v1/internal/chat-prompt",
    *("/v1/embeddings", "/api/embed", "/v1/rerank", "/rerank"),
)
MAX_PROMPT_CHARACTERS = 5_000_000  # about a million tokens; tokenizing takes some 200 bytes a character
MAX_PAGE_BODY_BYTES = 64 * 2**20  # the page takes files
MAX_PAGE_JSON_BYTES = 16 * 2**20  # texts, which the event loop parses
MAX_PAGE_SYNTAX_BYTES = 2**19  # outside that JSON's strings, where a byte costs far more
MAX_NESTING = 64
MAX_CONTAINERS = 100_000
SLICE_BYTES = 2**15
NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


def check_prompt_size(characters: int) -> None:
    """A large body may hold pictures or many passages, but not one prompt of that size."""
    if characters > MAX_PROMPT_CHARACTERS:
        message = f"The prompt is over the limit of {MAX_PROMPT_CHARACTERS} characters; send less"
        raise HttpError(413, message, "body_too_large")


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
    if Headers(scope=scope).get("content-encoding", "identity").lower() not in ("identity", "utf-8"):
        raise HttpError(415, "The body is compressed; send it with no Content-Encoding", "content_encoding")
    is_large = scope["path"].startswith(LARGE_BODY_PATHS)
    body = await read_body(scope, receive, MAX_LARGE_BODY_BYTES if is_large else MAX_BODY_BYTES)
    await check_structure(body)
    scope = dict(scope)
    MutableHeaders(scope=scope).update({"content-type": "application/json", "content-length": str(len(body))})
    return scope, _replaying(body, receive)


async def checked_page_body(scope: Scope, receive: Receive) -> Receive:
    """The same body, within the limits for a file or for JSON."""
    if "json" not in Headers(scope=scope).get("content-type", "").lower():
        return capped(scope, receive, MAX_PAGE_BODY_BYTES)
    body = await read_body(scope, receive, MAX_PAGE_JSON_BYTES)
    await check_structure(body, MAX_PAGE_SYNTAX_BYTES)
    return _replaying(body, receive)


def _replaying(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay


async def check_structure(text: bytes, max_syntax_bytes: int = MAX_BODY_BYTES) -> None:
    """Refuses JSON that nests too deeply or has too many parts. Other tasks run between its slices."""
    if b"\0" in text:
        raise RequestError("The body is not JSON in UTF-8; send it as that")
    piece = b""
    in_string = depth = containers = syntax_bytes = 0
    for start in range(0, len(text), SLICE_BYTES):
        if start:
            await asyncio.sleep(0)
        open_escape = b"\\" * piece.endswith(b"\\")
        piece = (open_escape + text[start : start + SLICE_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
        parts = piece.split(b'"')
        syntax = b"".join(parts[in_string::2])
        brackets = syntax.translate(None, NOT_BRACKETS)
        depths = list(accumulate((1 if bracket in b"[{" else -1 for bracket in brackets), initial=depth))
        in_string, depth = (in_string + len(parts) - 1) % 2, depths[-1]
        containers += brackets.count(b"[") + brackets.count(b"{")
        if max(depths) > MAX_NESTING:
            raise RequestError(f"The body nests deeper than {MAX_NESTING} levels; flatten it")
        if containers > MAX_CONTAINERS:
            raise RequestError(f"The body has over {MAX_CONTAINERS} objects and lists; send fewer")
        if (syntax_bytes := syntax_bytes + len(syntax)) > max_syntax_bytes:
            raise RequestError(f"The body has over {max_syntax_bytes} bytes outside its strings; send less")
