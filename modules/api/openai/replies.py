"""OpenAI's response bodies, whole and in chunks, made from the engine's events."""

import dataclasses
import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence

from starlette.responses import Response, StreamingResponse

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.modules.api.errors import Json, describe, json_response
from halfbyte.modules.api.openai import schemas
from halfbyte.modules.api.openai.bodies import Body, ChatBody
from halfbyte.modules.api.service import Events
from halfbyte.modules.engine.events import Delta, Finished, ScoredToken, Started, Timings
from halfbyte.modules.engine.request import Request, ToolCall
from halfbyte.modules.serving.tool_calls import ToolCallParser

STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # the second is for nginx
LOWEST_LOGPROB = -9999.0  # JSON has no infinity


@dataclasses.dataclass(slots=True)
class Piece:
    """A part of one choice. The last has the calls and the reason."""

    index: int
    text: str = ""
    tokens: list[ScoredToken] = dataclasses.field(default_factory=list)
    calls: Sequence[ToolCall] = ()
    reason: str | None = None


class Reply(ABC):
    """A whole reply is its stream's pieces joined, so the two cannot differ."""

    ID_PREFIX: str
    OBJECT: str
    CHUNK_OBJECT: str

    def __init__(self, body: Body, choices: Sequence[Request], warnings: Sequence[str]) -> None:
        self._body = body
        self._with_logprobs = choices[0].logprobs is not None
        self._finders = [ToolCallParser() for _ in choices]
        self._warnings = list(warnings)
        self._started: dict[int, Started] = {}
        self._timings: dict[int, Timings] = {}
        self._id = f"{self.ID_PREFIX}-{uuid.uuid4().hex}"
        self._created = int(time.time())

    async def respond(self, events: Events) -> Response:
        for _ in self._finders:
            index, started = await anext(events)
            assert isinstance(started, Started)
            self._started[index] = started
        self._warn_of_truncation()
        if self._body.stream:
            return StreamingResponse(self._lines(events), 200, STREAM_HEADERS, "text/event-stream")
        wholes = [Piece(index) for index in range(len(self._finders))]
        async for piece in self._pieces(events):
            whole = wholes[piece.index]
            whole.text += piece.text
            whole.tokens += piece.tokens
            whole.calls, whole.reason = piece.calls, piece.reason
        choices = [self._choice(whole, self._whole_content(whole)) for whole in wholes]
        return json_response(self._envelope(self.OBJECT, choices) | self._usage() | self._total_timings())

    async def _lines(self, events: Events) -> AsyncIterator[str]:
        with_usage = bool(self._body.stream_options and self._body.stream_options.include_usage)
        no_usage = {"usage": None} if with_usage else {}
        for choice in self._openings():
            yield _data(self._envelope(self.CHUNK_OBJECT, [choice]) | no_usage)
        try:
            async for piece in self._pieces(events):
                chunk = self._envelope(self.CHUNK_OBJECT, [self._choice(piece, self._chunk_content(piece))])
                is_last = len(self._timings) == len(self._finders) and not with_usage
                yield _data(chunk | self._total_timings() if is_last else chunk | no_usage)
            if with_usage:
                yield _data(self._envelope(self.CHUNK_OBJECT, []) | self._usage() | self._total_timings())
        except HalfbyteError as error:  # the status has gone out, so the error travels as an event
            yield _data(describe(error)[1])
        yield "data: [DONE]\n\n"

    async def _pieces(self, events: Events) -> AsyncIterator[Piece]:
        async for index, event in events:
            finder = self._finders[index]
            if isinstance(event, Delta) and ((text := finder.add(event.text)) or event.tokens):
                yield Piece(index, text, list(event.tokens))
            elif isinstance(event, Finished):
                text, calls = finder.finish()
                callable_now = calls and not finder.cut_short
                reason = "length" if event.reason == "length" else "tool_calls" if callable_now else "stop"
                self._timings[index] = event.timings
                yield Piece(index, text, [], calls, reason)

    def _openings(self) -> list[Json]:
        return []

    @abstractmethod
    def _whole_content(self, piece: Piece) -> Json: ...

    @abstractmethod
    def _chunk_content(self, piece: Piece) -> Json: ...

    @abstractmethod
    def _logprobs(self, tokens: Sequence[ScoredToken]) -> Json: ...

    def _choice(self, piece: Piece, content: Json) -> Json:
        logprobs = self._logprobs(piece.tokens) if self._with_logprobs else None
        return {"index": piece.index, **content, "logprobs": logprobs, "finish_reason": piece.reason}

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
        return range(0, len(self._finders), self._body.n)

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

    def _whole_content(self, piece: Piece) -> Json:
        return {"text": piece.text}

    _chunk_content = _whole_content

    def _logprobs(self, tokens: Sequence[ScoredToken]) -> Json:
        return {
            "tokens": [_spelling(token) for token in tokens],
            "token_logprobs": [_logprob(token) for token in tokens],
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

    def __init__(self, body: ChatBody, choices: Sequence[Request], warnings: Sequence[str]) -> None:
        super().__init__(body, choices, warnings)
        names = {tool.function.name for tool in body.offered_tools}
        self._finders = [ToolCallParser(names, body.forces_call, body.parallel_tool_calls) for _ in choices]

    def _openings(self) -> list[Json]:
        opening = {"delta": {"role": "assistant", "content": ""}}
        return [self._choice(Piece(index), opening) for index in range(len(self._finders))]

    def _whole_content(self, piece: Piece) -> Json:
        message: Json = {"role": "assistant", "content": piece.text}
        if piece.calls:
            message |= {"content": piece.text or None, "tool_calls": list(map(_call, piece.calls))}
        return {"message": message}

    def _chunk_content(self, piece: Piece) -> Json:
        delta: Json = {"content": piece.text} if piece.text or not piece.reason else {}
        if piece.calls:
            delta["tool_calls"] = [{"index": index, **_call(call)} for index, call in enumerate(piece.calls)]
        return {"delta": delta}

    def _logprobs(self, tokens: Sequence[ScoredToken]) -> Json:
        return {
            "content": [
                _entry(token) | {"top_logprobs": [_entry(other) for other in token.alternatives]}
                for token in tokens
            ]
        }


def logprobs_by_token(tokens: Sequence[ScoredToken]) -> Json:
    """Log probabilities by spelling. Of two tokens that are spelled alike, the first stands."""
    logprobs: Json = {}
    for token in tokens:
        logprobs.setdefault(_spelling(token), _logprob(token))
    return logprobs


def _data(chunk: Json) -> str:
    return f"data: {json.dumps(chunk)}\n\n"


def _call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _entry(token: ScoredToken) -> Json:
    return {"token": _spelling(token), "logprob": _logprob(token), "bytes": list(token.piece)}


def _logprob(token: ScoredToken) -> float | None:
    return None if token.logprob is None else max(token.logprob, LOWEST_LOGPROB)


def _spelling(token: ScoredToken) -> str:
    try:
        return token.piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.piece)
