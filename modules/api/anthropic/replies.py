"""A message, whole or as a stream of named events, made from the engine's events."""

import json
import uuid
from collections.abc import AsyncGenerator, Iterator, Sequence

from starlette.responses import Response

from halfbyte.modules.api.anthropic.bodies import MessagesBody
from halfbyte.modules.api.errors import Json, anthropic_error
from halfbyte.modules.api.history import seal
from halfbyte.modules.api.json_pieces import pieces_response
from halfbyte.modules.api.streaming import Stream, server_event
from halfbyte.modules.engine.events import Delta, Finished, Started
from halfbyte.modules.engine.request import Request, ToolCall
from halfbyte.modules.serving.output import Events

# Claude Code starts again after ten minutes of nothing but pings, which a long prompt or call can take.
MOST_PINGS = 24


class MessageReply:
    """A whole message is what its stream's events build, so the two cannot differ."""

    def __init__(self, body: MessagesBody, request: Request, warnings: Sequence[str]) -> None:
        self.request = request
        self._body = body
        self._warnings = list(warnings)
        self._hides_thoughts = body.thinking.display == "omitted"
        self._message: Json = {}
        self._blocks: list[Json] = []  # those that are finished
        self._open: str | None = None  # the type of the next, if it has begun
        self._pieces: list[str] = []
        self._pings = 0  # since any other event

    async def respond(self, events: Events) -> Response:
        if self._body.stream:
            lines = (self._line(event) async for event in self._events(events))
            return Stream(lines, lambda error: self._line(anthropic_error(error)), self._keep_alive)
        async for _ in self._events(events):
            pass
        return pieces_response(self._message | {"content": self._blocks})

    def _line(self, event: Json) -> str:
        self._pings = self._pings + 1 if event["type"] == "ping" else 0
        return server_event(event, event["type"])

    def _keep_alive(self) -> str:
        """A ping, or after many an empty delta. That is the rarer, as it may leave an empty block."""
        if self._pings < MOST_PINGS or not self._message:
            return self._line({"type": "ping"})
        kind = self._open or "text"
        events = [*(() if self._open else self._begin(kind)), self._delta(f"{kind}_delta", kind, "")]
        return "".join(map(self._line, events))

    async def _events(self, events: Events) -> AsyncGenerator[Json, None]:
        async for _, event in events:
            match event:
                case Started():
                    yield self._start(event)
                case Delta():
                    for each in (*self._add("thinking", event.reasoning), *self._add("text", event.text)):
                        yield each
                case Finished():
                    for each in self._finish(event):
                        yield each

    def _start(self, started: Started) -> Json:
        warnings = self._warnings + started.notes
        self._message = {
            "id": f"msg_{uuid.uuid4().hex}",
            "type": "message",
            "role": "assistant",
            "model": started.model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": started.prompt_tokens, "output_tokens": 0},
            **({"warnings": warnings} if warnings else {}),
        }
        return {"type": "message_start", "message": self._message}

    def _add(self, kind: str, text: str) -> Iterator[Json]:
        if not text:
            return
        if kind != self._open:
            yield from self._begin(kind)
        self._pieces.append(text)
        yield self._delta(f"{kind}_delta", kind, "" if kind == "thinking" and self._hides_thoughts else text)

    def _begin(self, kind: str) -> Iterator[Json]:
        yield from self._close()
        self._open = kind
        block = {"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {})
        yield {"type": "content_block_start", "index": len(self._blocks), "content_block": block}

    def _close(self) -> Iterator[Json]:
        kind, text = self._open, "".join(self._pieces)
        self._open, self._pieces = None, []
        if kind == "thinking":
            shown, hidden = ("", text) if self._hides_thoughts else (text, "")
            yield self._delta("signature_delta", "signature", signature := seal(hidden))
            yield self._stop({"type": kind, "thinking": shown, "signature": signature})
        elif kind == "text":
            yield self._stop({"type": kind, "text": text})

    def _call(self, call: ToolCall) -> Iterator[Json]:
        block = {"type": "tool_use", "id": call.id, "name": call.name, "input": {}}
        yield {"type": "content_block_start", "index": len(self._blocks), "content_block": block}
        arguments = _arguments(call)
        yield self._delta("input_json_delta", "partial_json", json.dumps(arguments, ensure_ascii=False))
        yield self._stop(block | {"input": arguments})

    def _delta(self, kind: str, field: str, text: str) -> Json:
        return {
            "type": "content_block_delta",
            "index": len(self._blocks),
            "delta": {"type": kind, field: text},
        }

    def _stop(self, block: Json) -> Json:
        self._blocks.append(block)
        return {"type": "content_block_stop", "index": len(self._blocks) - 1}

    def _finish(self, finished: Finished) -> Iterator[Json]:
        if not (self._open or finished.calls):  # clients expect at least one block
            yield from self._begin("text")
        yield from self._close()
        for call in finished.calls:
            yield from self._call(call)
        reason, timings = self._stop_reason(finished), finished.timings
        ending = {
            "stop_reason": reason,
            "stop_sequence": finished.stop_string if reason == "stop_sequence" else None,
        }
        usage = {
            "input_tokens": self._message["usage"]["input_tokens"] - timings.cache_n,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": timings.cache_n,
            "output_tokens": timings.predicted_n,
            "output_tokens_details": {"thinking_tokens": finished.reasoning_tokens},
        }
        self._message = self._message | ending | {"usage": usage}
        yield {"type": "message_delta", "delta": ending, "usage": usage}
        yield {"type": "message_stop"}

    def _stop_reason(self, finished: Finished) -> str:
        if finished.reason == "length":
            at_limit = finished.timings.predicted_n == self.request.max_tokens
            return "max_tokens" if at_limit else "model_context_window_exceeded"
        if finished.reason == "tool_calls":
            return "tool_use"
        return "stop_sequence" if finished.stop_string else "end_turn"


def _arguments(call: ToolCall) -> Json:
    """A call that was cut short has none, since `input` must be an object."""
    try:
        arguments = json.loads(call.arguments)
    except (ValueError, RecursionError):
        return {}
    return arguments if isinstance(arguments, dict) else {}
