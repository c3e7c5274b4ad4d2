"""The largest requests that the limits allow, each sent beside ordinary streams, for benchmarks.load."""

import asyncio
import base64
import io
import json
import random
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any

import httpx
from PIL import Image, PngImagePlugin

from halfbyte.modules.api.limits import (
    MAX_BODY_BYTES,
    MAX_CONTAINERS,
    MAX_LARGE_BODY_BYTES,
    MAX_PAGE_BODY_BYTES,
    MAX_PAGE_JSON_BYTES,
)
from halfbyte.modules.chat.chat_files import MOST_MESSAGES
from halfbyte.modules.library.png import LARGEST_CARD

STREAMS, STREAM_TOKENS = 16, 64
PATIENCE_SECONDS = 300
ROOM = MAX_BODY_BYTES - 2**10  # for a body's one large field
PIECE_BYTES = 2**16  # of a body, so that sending it does not hold up the probes
WORDS = ["river", "stone", "window", "garden", "letter", "winter", "market", "bridge", "forest", "engine"]
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"

Case = Callable[[httpx.AsyncClient], Awaitable[int]]  # gives its status


@dataclass
class Waits:
    """The longest that other clients met, in seconds."""

    health: float = 0.0
    pause: float = 0.0  # between two chunks of a stream
    tokenize: float = 0.0
    statuses: set[int] = field(default_factory=set)


def words(size: int) -> str:
    return " ".join(random.Random(size).choices(WORDS, k=size // 6))[:size]


def post(path: str, body: bytes | dict[str, Any], unread_seconds: float = 0) -> Case:
    data = body if isinstance(body, bytes) else json.dumps(body, separators=(",", ":")).encode()

    async def pieces() -> AsyncIterator[bytes]:
        for start in range(0, len(data), PIECE_BYTES):
            yield data[start : start + PIECE_BYTES]
            await asyncio.sleep(0)

    async def send(http: httpx.AsyncClient) -> int:
        kind = "octet-stream" if isinstance(body, bytes) else "json"
        headers = {"content-length": str(len(data)), "content-type": f"application/{kind}"}
        async with http.stream("POST", path, content=pieces(), headers=headers) as response:
            await asyncio.sleep(unread_seconds)
            async for _ in response.aiter_raw():
                pass
            return response.status_code

    return send


def together(case: Case, clients: int) -> Case:
    async def send(http: httpx.AsyncClient) -> int:
        return max(await asyncio.gather(*(case(http) for _ in range(clients))))

    return send


def card_picture() -> bytes:
    text = PngImagePlugin.PngInfo()
    card = json.dumps(
        {"name": "Large", "first_mes": "Hello", "description": words(LARGEST_CARD * 3 // 4 - 2**10)}
    )
    text.add_text("chara", base64.b64encode(card.encode()).decode(), zip=True)
    Image.new("RGB", (8000, 8000)).save(file := io.BytesIO(), "PNG", pnginfo=text)
    return file.getvalue()


async def search(http: httpx.AsyncClient) -> int:
    return (await http.get("/ui/chats", params={"search": "words that no chat has"})).status_code


def cases() -> Iterator[tuple[str, Case]]:
    many, text = {"n": 128, "max_tokens": 2}, words(ROOM)
    yield "n 128 of a 2,000-word prompt", post(COMPLETIONS, many | {"prompt": words(13_000)})
    yield "n 128 of a 4 MiB prompt, from 3 clients", together(post(COMPLETIONS, many | {"prompt": text}), 3)
    yield "4 MiB of token ids", post(COMPLETIONS, many | {"prompt": [7] * (ROOM // 2)})
    yield "tokenizing 4 MiB", post("/v1/internal/encode", {"text": text})
    largest = [{"role": "user", "content": words(MAX_LARGE_BODY_BYTES - 2**10)}]
    yield "a chat of 32 MiB", post(CHAT, {"messages": largest})
    turns = [{"role": role, "content": "Go on."} for role in ("user", "assistant")] * (
        MAX_CONTAINERS // 2 - 4
    )
    long_chat = {"messages": turns[:-1], "truncation_length": 1024}
    yield "n 128 of a chat of 100,000 messages", post(CHAT, many | long_chat)
    scored = many | {"echo": True, "logprobs": 20}
    yield "n 128 with echo and 20 logprobs", post(COMPLETIONS, scored | {"prompt": words(200)})
    unread = {
        "prompt": "Once",
        "n": 128,
        "max_tokens": 24,
        "ignore_eos": True,
        "logprobs": 20,
        "stream": True,
    }
    yield "a client that stops reading for 20 s", post(COMPLETIONS, unread, unread_seconds=20)
    for name, grammar in {
        "comments": "# a comment\n" * (ROOM // 14) + 'root ::= "a"',
        "rules": "root ::= r0\n" + "".join(f"r{rule} ::= [a] r{rule + 1}?\n" for rule in range(ROOM // 28)),
    }.items():
        body = {"prompt": "Once", "max_tokens": 2, "grammar_string": grammar}
        yield f"a grammar of 4 MiB of {name}", post(COMPLETIONS, body)
    speech = words(MAX_PAGE_BODY_BYTES // MOST_MESSAGES - 8)
    transcript = f"You: {speech}\nBot: {speech}\n".encode() * (MOST_MESSAGES // 2)
    yield "importing a transcript of 64 MiB", post("/ui/import/chat?name=chat.txt", transcript)
    yield "searching it", search
    said = {"role": "user", "content": speech[:-64]}
    messages = [said | {"id": index + 1, "parent": index} for index in range(MOST_MESSAGES)]
    export = json.dumps({"halfbyte": 1, "messages": messages}).encode()
    yield "importing an export of 64 MiB", post("/ui/import/chat?name=chat.json", export)
    yield "importing a card of 32 MiB", post("/ui/import/character?name=card.png", card_picture())
    yield "saving a notebook of 16 MiB", post("/ui/notebook", {"text": words(MAX_PAGE_JSON_BYTES - 2**10)})


async def beside_streams(url: str, case: Case) -> tuple[int, float, Waits]:
    """The case's status and seconds, and what the other clients met meanwhile."""
    waits, running = Waits(), asyncio.Barrier(STREAMS + 1)

    def note(kind: str, since: float) -> float:
        now = time.perf_counter()
        setattr(waits, kind, max(getattr(waits, kind), now - since))
        return now

    async def stream(number: int) -> None:
        """One short reply after another. The wait for each one's first token counts as a pause."""
        body = {"prompt": f"Story {number}:", "max_tokens": STREAM_TOKENS, "ignore_eos": True, "stream": True}
        await http.post(COMPLETIONS, json=body | {"max_tokens": 1})
        await running.wait()
        last = time.perf_counter()
        for seed in count(number * 1000):
            async with http.stream("POST", COMPLETIONS, json=body | {"seed": seed}) as response:
                waits.statuses.add(response.status_code)
                async for _ in response.aiter_raw():
                    last = note("pause", last)

    async def probe(kind: str, ask: Callable[[], Awaitable[httpx.Response]]) -> None:
        while True:
            asked = time.perf_counter()
            waits.statuses.add((await ask()).status_code)
            note(kind, asked)
            await asyncio.sleep(0.05)

    client = httpx.AsyncClient(base_url=url, timeout=PATIENCE_SECONDS, trust_env=False)
    async with client as http, asyncio.TaskGroup() as group:
        tasks = [group.create_task(stream(number)) for number in range(STREAMS)]
        await running.wait()
        asks = {
            "health": partial(http.get, "/health"),
            "tokenize": partial(http.post, "/v1/internal/encode", json={"text": "A short request."}),
        }
        tasks += [group.create_task(probe(kind, ask)) for kind, ask in asks.items()]
        started = time.perf_counter()
        status = await case(http)
        seconds = time.perf_counter() - started
        await asyncio.sleep(1.1)  # a stall that the case began shows by then
        for task in tasks:
            task.cancel()
    return status, seconds, waits
