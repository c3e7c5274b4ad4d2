"""Scripted replies: by a grammar, or as engine events that are played through a protocol to its real SDK."""

import asyncio
import json
from typing import Literal

import httpx2
from pydantic import BaseModel

from halfbyte.modules.engine.events import Finished, Started, Timings

STARTED = Started("tiny", prompt_tokens=70, seed=0)
PAUSE = object()  # lasts until the stream has sent a keep-alive


class Forecast(BaseModel, extra="forbid"):
    """Leaves a random model little to say."""

    sky: Literal["clear", "grey"]
    windy: bool


def saying(text):
    """The arguments of an SDK's call that make any model write this."""
    return {"extra_body": {"grammar": f"start: {json.dumps(text)}", "seed": 1}}


def spelled_call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def finished(reason="stop", **fields):
    return Finished(reason, Timings(64, 6, 1.0, 9, 1.0, 2.0), **fields)


def replaying(respond, script):
    """An HTTP client whose every request is answered by `respond(body, events)`. `script` may hold errors."""

    async def answer(body):
        sent, wrote = [], asyncio.Event()

        async def events():
            for event in script:
                if event is PAUSE:
                    wrote.clear()
                    await wrote.wait()
                elif isinstance(event, Exception):
                    raise event
                else:
                    yield 0, event

        async def send(message):
            sent.append(message)
            wrote.set()

        await (await respond(body, events()))({"type": "http"}, None, send)
        content = b"".join(message["body"] for message in sent[1:])
        return httpx2.Response(sent[0]["status"], headers=sent[0]["headers"], content=content)

    return httpx2.Client(transport=httpx2.MockTransport(lambda request: asyncio.run(answer(request.content))))
