"""OpenAI's response bodies, whole and in chunks, made from the engine's events."""

import dataclasses
import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence

from starlette.responses import Response, StreamingResponse

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.modules.api.errors import Json, describe
from halfbyte.modules.api.json_pieces import Items, pieces_response
from halfbyte.modules.api.logprobs import finite_logprob, logprobs_by_token, token_text
from halfbyte.modules.api.openai import schemas
from halfbyte.modules.api.openai.bodies import Body
from halfbyte.modules.engine.events import ScoredToken, Started, Timings
from halfbyte.modules.engine.request import Request, ToolCall
from halfbyte.modules.serving.output import Events, OutputDelta, parse_output

STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # the second is for nginx


class Reply(ABC):
    """A response body. A whole one is its stream's deltas joined, so the two cannot differ."""

    ID_PREFIX: str
    OBJECT: str
    CHUNK_OBJECT: str

    def __init__(self, body: Body, request: Request, warnings: Sequence[str]) -> None:
        self.request = request
        self._body = body
        self._tools = body.to_tools()
        self._with_logprobs = request.logprobs is not None
        self._count = request.choices
        self._warnings = list(warnings)
        self._started: dict[int, Started] = {}
        self._timings: dict[int, Timings] = {}
        self._id = f"{self.ID_PREFIX}-{uuid.uuid4().hex}"
        self._created = int(time.time())

    async def respond(self, events: Events) -> Response:
        for _ in range(self._count):
            index, started = await anext(events)
            assert isinstance(started, Started)
            self._started[index] = started
        self._warn_of_truncation()
        if self._body.stream:
            return StreamingResponse(self._lines(events), 200, STREAM_HEADERS, "text/event-stream")
        return pieces_response(await self._whole(events))

    async def _whole(self, events: Events) -> Json:
        texts: list[list[str]] = [[] for _ in range(self._count)]
        logprobs = [{name: Items() for name in self._logprobs([])} for _ in texts]
        choices: list[Json] = [{} for _ in texts]
        async for delta in self._deltas(events):
            texts[delta.index].append(delta.text)
            for name, values in self._logprobs(delta.tokens).items():
                logprobs[delta.index][name].extend(values)
            if delta.reason:
                content = self._whole_content(dataclasses.replace(delta, text="".join(texts[delta.index])))
                choices[delta.index] = self._choice(delta, content, logprobs[delta.index])
        return self._envelope(self.OBJECT, choices) | self._usage() | self._total_timings()

    async def _lines(self, events: Events) -> AsyncIterator[str]:
        with_usage = bool(self._body.stream_options and self._body.stream_options.include_usage)
        no_usage = {"usage": None} if with_usage else {}
        for choice in self._openings():
            yield _data(self._envelope(self.CHUNK_OBJECT, [choice]) | no_usage)
        try:
            async for delta in self._deltas(events):
                chunk = self._envelope(self.CHUNK_OBJECT, [self._choice(delta, self._chunk_content(delta))])
                is_last = len(self._timings) == self._count and not with_usage
                yield _data(chunk | self._total_timings() if is_last else chunk | no_usage)
            if with_usage:
                yield _data(self._envelope(self.CHUNK_OBJECT, []) | self._usage() | self._total_timings())
        except HalfbyteError as error:  # the status has gone out, so the error travels as an event
            yield _data(describe(error)[1])
        yield "data: [DONE]\n\n"

    async def _deltas(self, events: Events) -> AsyncIterator[OutputDelta]:
        async for delta in parse_output(events, self._tools):
            if delta.timings:
                self._timings[delta.index] = delta.timings
            yield delta

    def _openings(self) -> list[Json]:
        return []

    @abstractmethod
    def _whole_content(self, delta: OutputDelta) -> Json: ...

    @abstractmethod
    def _chunk_content(self, delta: OutputDelta) -> Json: ...

    @abstractmethod
    def _logprobs(self, tokens: Sequence[ScoredToken]) -> Json: ...

    def _choice(self, delta: OutputDelta, content: Json, logprobs: Json | None = None) -> Json:
        logprobs = (logprobs or self._logprobs(delta.tokens)) if self._with_logprobs else None
        return {"index": delta.index, **content, "logprobs": logprobs, "finish_reason": delta.reason}

    def _envelope(self, kind: str, choices: list[Json]) -> Json:
        """The first one carries the warnings."""
        model = self._started[0].model
        envelope = {
            "id": self._id,
            "object": kind,
            "created": self._created,
            "model": model,
            "choices": choices,
        }
        warnings, self._warnings = self._warnings, []
        return envelope | {"warnings": warnings} if warnings else envelope

    def _warn_of_truncation(self) -> None:
        for started in map(self._started.__getitem__, self._prompt_indexes()):
            if started.dropped_messages:
                self._warnings.append(
                    f"{started.dropped_messages} old messages were left out to fit the context"
                )
            if started.dropped_tokens:
                self._warnings.append(
                    f"The first {started.dropped_tokens} tokens were left out to fit the context"
                )

    def _prompt_indexes(self) -> range:
        """A prompt counts once, however many choices it has."""
        return range(0, self._count, self._body.n)

    def _usage(self) -> Json:
        prompt_tokens = sum(self._started[index].prompt_tokens for index in self._prompt_indexes())
        cached_tokens = sum(self._timings[index].cache_n for index in self._prompt_indexes())
        made = sum(timings.predicted_n for timings in self._timings.values())
        usage = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": made,
            "total_tokens": prompt_tokens + made,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }
        return {"usage": usage}

    def _total_timings(self) -> Json:
        """The choices run together, so their counts add up and their times do not."""
        totals = {
            name: (sum if name.endswith("_n") else max)(
                getattr(each, name) for each in self._timings.values()
            )
            for name in (field.name for field in dataclasses.fields(Timings))
        }
        return {"timings": {name: getattr(Timings(**totals), name) for name in schemas.Timings.model_fields}}


class CompletionReply(Reply):
    ID_PREFIX = "cmpl"
    OBJECT = CHUNK_OBJECT = "text_completion"

    def _whole_content(self, delta: OutputDelta) -> Json:
        return {"text": delta.text}

    _chunk_content = _whole_content

    def _logprobs(self, tokens: Sequence[ScoredToken]) -> Json:
        return {
            "tokens": [token_text(token) for token in tokens],
            "token_logprobs": [finite_logprob(token) for token in tokens],
            "top_logprobs": [
                None if token.logprob is None else logprobs_by_token([*token.alternatives, token])
                for token in tokens
            ],
            "text_offset": [token.offset for token in tokens],
        }


class ChatReply(Reply):
    ID_PREFIX = "chatcmpl"
    OBJECT = "chat.completion"
    CHUNK_OBJECT = "chat.completion.chunk"

    def _openings(self) -> list[Json]:
        opening = {"delta": {"role": "assistant", "content": ""}}
        return [self._choice(OutputDelta(index), opening) for index in range(self._count)]

    def _whole_content(self, delta: OutputDelta) -> Json:
        message: Json = {"role": "assistant", "content": delta.text}
        if delta.calls:
            message |= {"content": delta.text or None, "tool_calls": list(map(_call, delta.calls))}
        return {"message": message}

    def _chunk_content(self, delta: OutputDelta) -> Json:
        content: Json = {"content": delta.text} if delta.text or not delta.reason else {}
        if delta.calls:
            content["tool_calls"] = [
                {"index": index, **_call(call)} for index, call in enumerate(delta.calls)
            ]
        return {"delta": content}

    def _logprobs(self, tokens: Sequence[ScoredToken]) -> Json:
        return {
            "content": [
                _entry(token) | {"top_logprobs": [_entry(other) for other in token.alternatives]}
                for token in tokens
            ]
        }


def _data(chunk: Json) -> str:
    return f"data: {json.dumps(chunk)}\n\n"


def _call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _entry(token: ScoredToken) -> Json:
    return {"token": token_text(token), "logprob": finite_logprob(token), "bytes": list(token.piece)}
