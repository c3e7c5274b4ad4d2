"""OpenAI's response bodies, whole and in chunks, made from the engine's events."""

import dataclasses
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence

from starlette.responses import Response

from halfbyte.modules.api.errors import Json, describe
from halfbyte.modules.api.json_pieces import Items, pieces_response
from halfbyte.modules.api.logprobs import finite_logprob, logprobs_by_token, token_text
from halfbyte.modules.api.openai import schemas
from halfbyte.modules.api.openai.bodies import Body
from halfbyte.modules.api.streaming import Stream, server_event
from halfbyte.modules.engine.events import Delta, Finished, ScoredToken, Started, Timings
from halfbyte.modules.engine.request import Request, ToolCall
from halfbyte.modules.serving.output import Events

DONE = "data: [DONE]\n\n"


class Reply(ABC):
    """A response body. A whole one is its stream's deltas joined, so the two cannot differ."""

    ID_PREFIX: str
    OBJECT: str
    CHUNK_OBJECT: str

    def __init__(self, body: Body, request: Request, warnings: Sequence[str]) -> None:
        self.request = request
        self._body = body
        self._with_logprobs = request.logprobs is not None
        self._count = request.choices
        self._warnings = list(warnings)
        self._started: dict[int, Started] = {}
        self._finished: dict[int, Finished] = {}
        self._id = f"{self.ID_PREFIX}-{uuid.uuid4().hex}"
        self._created = int(time.time())

    async def respond(self, events: Events) -> Response:
        if self._body.stream:
            return Stream(self._lines(events), lambda error: server_event(describe(error)[1]) + DONE)
        return pieces_response(await self._whole(events))

    async def _start(self, events: Events) -> None:
        for _ in range(self._count):
            index, started = await anext(events)
            assert isinstance(started, Started)
            self._started[index] = started
        notes = (note for index in self._prompt_indexes() for note in self._started[index].notes)
        self._warnings += dict.fromkeys(notes)

    async def _whole(self, events: Events) -> Json:
        await self._start(events)
        texts: list[list[str]] = [[] for _ in range(self._count)]
        thoughts: list[list[str]] = [[] for _ in texts]
        logprobs = [{name: Items() for name in self._logprobs([])} for _ in texts]
        choices: list[Json] = [{} for _ in texts]
        async for index, event in events:
            if isinstance(event, Delta):
                texts[index].append(event.text)
                thoughts[index].append(event.reasoning)
                for name, values in self._logprobs(event.tokens).items():
                    logprobs[index][name].extend(values)
            elif isinstance(event, Finished):
                self._finished[index] = event
                whole = Delta("".join(texts[index]), reasoning="".join(thoughts[index]))
                content = self._whole_content(whole, event.calls)
                choices[index] = self._choice(index, content, logprobs[index], event)
        return self._envelope(self.OBJECT, choices) | self._usage() | self._total_timings()

    async def _lines(self, events: Events) -> AsyncGenerator[str, None]:
        await self._start(events)
        with_usage = bool(self._body.stream_options and self._body.stream_options.include_usage)
        no_usage = {"usage": None} if with_usage else {}
        for choice in self._openings():
            yield server_event(self._envelope(self.CHUNK_OBJECT, [choice]) | no_usage)
        async for index, event in events:
            if isinstance(event, Delta):
                choice = self._choice(index, self._chunk_content(event), self._logprobs(event.tokens))
            elif isinstance(event, Finished):
                self._finished[index] = event
                choice = self._choice(index, self._last_content(event.calls), self._logprobs([]), event)
            else:
                continue
            is_last = len(self._finished) == self._count and not with_usage
            ending = self._total_timings() if is_last else no_usage
            yield server_event(self._envelope(self.CHUNK_OBJECT, [choice]) | ending)
        if with_usage:
            yield server_event(self._envelope(self.CHUNK_OBJECT, []) | self._usage() | self._total_timings())
        yield DONE

    def _openings(self) -> list[Json]:
        return []

    @abstractmethod
    def _whole_content(self, whole: Delta, calls: Sequence[ToolCall]) -> Json: ...

    @abstractmethod
    def _chunk_content(self, delta: Delta) -> Json: ...

    @abstractmethod
    def _last_content(self, calls: Sequence[ToolCall]) -> Json: ...

    @abstractmethod
    def _logprobs(self, tokens: Sequence[ScoredToken]) -> Json: ...

    def _choice(self, index: int, content: Json, logprobs: Json, finished: Finished | None = None) -> Json:
        reason = finished and ("stop" if finished.reason == "cancelled" else finished.reason)
        shown = logprobs if self._with_logprobs else None
        return {"index": index, **content, "logprobs": shown, "finish_reason": reason}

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

    def _prompt_indexes(self) -> range:
        """A prompt counts once, however many choices it has."""
        return range(0, self._count, self._body.n)

    def _usage(self) -> Json:
        prompt_tokens = sum(self._started[index].prompt_tokens for index in self._prompt_indexes())
        cached_tokens = sum(self._finished[index].timings.cache_n for index in self._prompt_indexes())
        made = sum(each.timings.predicted_n for each in self._finished.values())
        usage = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": made,
            "total_tokens": prompt_tokens + made,
            "prompt_tokens_details": {"cached_tokens": cached_tokens},
        }
        if thought := sum(each.reasoning_tokens for each in self._finished.values()):
            usage["completion_tokens_details"] = {"reasoning_tokens": thought}
        return {"usage": usage}

    def _total_timings(self) -> Json:
        """The choices run together, so their counts add up and their times do not."""
        totals = {
            name: (sum if name.endswith("_n") else max)(
                getattr(each.timings, name) for each in self._finished.values()
            )
            for name in (field.name for field in dataclasses.fields(Timings))
        }
        return {"timings": {name: getattr(Timings(**totals), name) for name in schemas.Timings.model_fields}}


class CompletionReply(Reply):
    ID_PREFIX = "cmpl"
    OBJECT = CHUNK_OBJECT = "text_completion"

    def _whole_content(self, whole: Delta, calls: Sequence[ToolCall]) -> Json:
        return {"text": whole.text}

    def _chunk_content(self, delta: Delta) -> Json:
        return {"text": delta.text}

    def _last_content(self, calls: Sequence[ToolCall]) -> Json:
        return {"text": ""}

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
        return [self._choice(index, opening, self._logprobs([])) for index in range(self._count)]

    def _whole_content(self, whole: Delta, calls: Sequence[ToolCall]) -> Json:
        message: Json = {"role": "assistant", "content": whole.text}
        if whole.reasoning:
            message["reasoning_content"] = whole.reasoning
        if calls:
            message |= {"content": whole.text or None, "tool_calls": list(map(_call, calls))}
        return {"message": message}

    def _chunk_content(self, delta: Delta) -> Json:
        content: Json = {"reasoning_content": delta.reasoning} if delta.reasoning else {}
        return {"delta": content | {"content": delta.text} if delta.text or not content else content}

    def _last_content(self, calls: Sequence[ToolCall]) -> Json:
        indexed = [{"index": index, **_call(call)} for index, call in enumerate(calls)]
        return {"delta": {"tool_calls": indexed} if calls else {}}

    def _logprobs(self, tokens: Sequence[ScoredToken]) -> Json:
        return {
            "content": [
                _entry(token) | {"top_logprobs": [_entry(other) for other in token.alternatives]}
                for token in tokens
            ]
        }


def _call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _entry(token: ScoredToken) -> Json:
    return {"token": token_text(token), "logprob": finite_logprob(token), "bytes": list(token.piece)}
