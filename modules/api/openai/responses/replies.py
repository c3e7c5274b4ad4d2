"""A response, whole or as a stream of named events, made from the engine's events."""

import itertools
import time
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Sequence

from starlette.responses import Response

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.modules.api.errors import Json, describe
from halfbyte.modules.api.json_pieces import pieces_response
from halfbyte.modules.api.openai.responses.bodies import ResponseBody
from halfbyte.modules.api.openai.responses.output import Output
from halfbyte.modules.api.openai.responses.tools import Toolbox
from halfbyte.modules.api.streaming import Stream, server_event
from halfbyte.modules.engine.events import Delta, Finished, Started
from halfbyte.modules.engine.request import Request
from halfbyte.modules.serving.output import Events

REPEATED = {
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "store",
    "top_logprobs",
    "truncation",
}


class ResponseReply:
    """A whole response is what its stream's events build, so the two cannot differ."""

    def __init__(
        self,
        body: ResponseBody,
        request: Request,
        toolbox: Toolbox,
        warnings: Sequence[str],
        keep: Callable[[Json], Awaitable[None]],
    ) -> None:
        """`keep` is given the finished response before the client is."""
        self.request = request
        self._streams, self._toolbox, self._warnings, self._keep = body.stream, toolbox, list(warnings), keep
        self._output = Output(bool(body.reasoning.summary), "reasoning.encrypted_content" in body.include)
        self._numbers = itertools.count()
        self._created = False
        self._prompt_tokens = 0
        self._response: Json = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "model": body.model or "",
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._output.items,
            "usage": None,
            **_repeated(body),
        }

    async def respond(self, events: Events) -> Response:
        if self._streams:
            lines = (self._lines(each) async for each in self._events(events) if each)
            # Codex's idle timer is reset by events, and not by comments.
            return Stream(lines, self._failure, lambda: self._lines(self._announce("in_progress")))
        async for _ in self._events(events):
            pass
        return pieces_response(self._response)

    async def _events(self, events: Events) -> AsyncGenerator[list[Json], None]:
        async for _, event in events:
            match event:
                case Started():
                    self._prompt_tokens, warnings = event.prompt_tokens, self._warnings + event.notes
                    self._response |= {"model": event.model} | ({"warnings": warnings} if warnings else {})
                    yield self._announce("in_progress")
                case Delta():
                    yield list(self._output.add(event))
                case Finished():
                    cut_short = event.reason == "length" or (event.calls and event.reason != "tool_calls")
                    status = "incomplete" if cut_short else "completed"
                    yield list(self._output.finish(list(map(self._toolbox.item_of, event.calls)), status))
                    ending = self._ending(event, status)
                    await self._keep(self._response | ending)
                    self._response |= ending
                    yield self._announce(status)

    def _ending(self, finished: Finished, status: str) -> Json:
        made = finished.timings.predicted_n
        usage = {
            "input_tokens": self._prompt_tokens,
            "input_tokens_details": {"cached_tokens": finished.timings.cache_n, "cache_write_tokens": 0},
            "output_tokens": made,
            "output_tokens_details": {"reasoning_tokens": finished.reasoning_tokens},
            "total_tokens": self._prompt_tokens + made,
        }
        if status == "completed":
            return {"status": status, "usage": usage, "completed_at": int(time.time())}
        details = {"reason": "max_output_tokens"} if finished.reason == "length" else None
        return {"status": status, "usage": usage, "incomplete_details": details}

    def _failure(self, error: HalfbyteError) -> str:
        status, body = describe(error)
        code = body["error"]["code"]
        if status == 429:
            code = "rate_limit_exceeded"
        elif code != "context_length_exceeded":
            code = "invalid_prompt" if status < 500 else "server_error"
        self._response |= {"status": "failed", "error": {"code": code, "message": str(error)}}
        return self._lines(self._announce("failed"))

    def _announce(self, stage: str) -> list[Json]:
        """A stream begins with `created`, even if its first event is to keep it alive while a model loads."""
        stages, self._created = [stage] if self._created else ["created", stage], True
        return [{"type": f"response.{each}", "response": self._response} for each in stages]

    def _lines(self, events: Iterable[Json]) -> str:
        return "".join(server_event(e | {"sequence_number": next(self._numbers)}, e["type"]) for e in events)


def _repeated(body: ResponseBody) -> Json:
    """The request's settings, as a response repeats them. The tools are those that the model was given."""
    choice, given = body.tool_choice, body.model_fields_set
    return body.model_dump(include=REPEATED) | {
        "tools": [tool.model_dump(exclude_unset=True) for tool in body.tools if tool.type in tool.NEEDS],
        "tool_choice": choice if isinstance(choice, str) else choice.model_dump(exclude_unset=True),
        "text": {"format": body.text.format.model_dump(by_alias=True, exclude_none=True)},
        "reasoning": body.reasoning.model_dump(include={"effort", "summary"}),
        **{name: getattr(body, name) if name in given else None for name in ("temperature", "top_p")},
    }
