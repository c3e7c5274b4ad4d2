"""The replies of chat and generate, whole and as lines of JSON, made from the engine's events."""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from contextlib import suppress
from datetime import UTC, datetime

from starlette.responses import Response

from halfbyte.modules.api.errors import Json, ollama_error
from halfbyte.modules.api.json_pieces import Items, pieces_response
from halfbyte.modules.api.logprobs import finite_logprob, token_text
from halfbyte.modules.api.streaming import Stream
from halfbyte.modules.engine.events import Delta, Finished, ScoredToken, Started
from halfbyte.modules.engine.request import ToolCall
from halfbyte.modules.serving.output import Events

NDJSON = "application/x-ndjson"
NOTHING = Delta("")


class Reply(ABC):
    """One request's reply. Its durations count from when it is made."""

    def __init__(self, model: str, warnings: Sequence[str] = ()) -> None:
        """`model` is the name to answer under. If it is empty, that is the name of the model that answers."""
        self._model = model
        self._warnings = list(warnings)
        self._began_ns = time.perf_counter_ns()
        self._load_ns = self._prompt_tokens = 0

    def without_text(self, **fields: object) -> Response:
        """The answer to a load or an unload. Some clients read it as JSON, and others as a line."""
        body = self._part(NOTHING) | {"done": True, **fields} | self._notes()
        return Response(_line(body), media_type="application/json")

    async def stream(self, events: Events) -> Response:
        """A pause is filled with an empty part, since clients fail on a blank line."""
        return Stream(
            self._lines(events),
            lambda error: _line(ollama_error(error)),
            lambda: _line(self._part(NOTHING)),
            NDJSON,
        )

    async def whole(self, events: Events) -> Response:
        deltas: list[tuple[str, str]] = []
        logprobs, body = Items(), {}
        async for _, event in events:
            if isinstance(event, Started):
                self._start(event)
            elif isinstance(event, Delta):
                deltas.append((event.text, event.reasoning))
                if event.tokens:
                    logprobs.extend(_logprobs(event.tokens))
                    body["logprobs"] = logprobs
            elif isinstance(event, Finished):
                joined = Delta("".join(text for text, _ in deltas), (), "".join(each for _, each in deltas))
                body = self._part(joined, event.calls) | body | self._ending(event)
        return pieces_response(body)

    async def _lines(self, events: Events) -> AsyncGenerator[str, None]:
        """Each line is a write of its own, which SillyTavern needs."""
        async for _, event in events:
            if isinstance(event, Started):
                self._start(event)
            elif isinstance(event, Delta):
                yield _line(
                    self._part(event) | ({"logprobs": _logprobs(event.tokens)} if event.tokens else {})
                )
            elif isinstance(event, Finished):
                if event.calls:
                    yield _line(self._part(NOTHING, event.calls))
                yield _line(self._part(NOTHING) | self._ending(event))

    @abstractmethod
    def _content(self, delta: Delta, calls: Sequence[ToolCall]) -> Json: ...

    def _start(self, started: Started) -> None:
        self._model = self._model or started.model
        self._warnings += started.notes
        self._load_ns = time.perf_counter_ns() - self._began_ns
        self._prompt_tokens = started.prompt_tokens

    def _part(self, delta: Delta, calls: Sequence[ToolCall] = ()) -> Json:
        stamp = {"model": self._model, "created_at": timestamp(time.time())}
        return stamp | self._content(delta, calls) | {"done": False}

    def _ending(self, finished: Finished) -> Json:
        timings = finished.timings
        return {
            "done": True,
            "done_reason": "length" if finished.reason == "length" else "stop",
            "total_duration": time.perf_counter_ns() - self._began_ns,
            "load_duration": self._load_ns,
            "prompt_eval_count": self._prompt_tokens,
            "prompt_eval_cached_count": timings.cache_n,
            "prompt_eval_duration": round(timings.prompt_ms * 1e6),
            "eval_count": timings.predicted_n,
            "eval_duration": round(timings.predicted_ms * 1e6),
        } | self._notes()

    def _notes(self) -> Json:
        return {"warnings": self._warnings} if self._warnings else {}


class GenerateReply(Reply):
    def _content(self, delta: Delta, calls: Sequence[ToolCall]) -> Json:
        return {"response": delta.text} | _thinking(delta)


class ChatReply(Reply):
    def _content(self, delta: Delta, calls: Sequence[ToolCall]) -> Json:
        message: Json = {"role": "assistant", "content": delta.text} | _thinking(delta)
        if calls:
            message["tool_calls"] = [self._call(index, call) for index, call in enumerate(calls)]
        return {"message": message}

    def _call(self, index: int, call: ToolCall) -> Json:
        """Clients fail on arguments that are no object, which a model can write outside its own form."""
        arguments = None
        with suppress(ValueError, RecursionError):
            arguments = json.loads(call.arguments)
        if not isinstance(arguments, dict):
            self._warnings.append(
                f"The arguments of {call.name} were no JSON object: {call.arguments!a:.200}"
            )
            arguments = {}
        return {"id": call.id, "function": {"index": index, "name": call.name, "arguments": arguments}}


def timestamp(seconds: float) -> str:
    """RFC 3339."""
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def _line(body: Json) -> str:
    return json.dumps(body, separators=(",", ":")) + "\n"


def _thinking(delta: Delta) -> Json:
    return {"thinking": delta.reasoning} if delta.reasoning else {}


def _logprobs(tokens: Sequence[ScoredToken]) -> list[Json]:
    def entry(token: ScoredToken) -> Json:
        return {"token": token_text(token), "logprob": finite_logprob(token), "bytes": list(token.piece)}

    return [entry(token) | {"top_logprobs": list(map(entry, token.alternatives))} for token in tokens]
