"""The stream that every protocol translates: the engine's events, split into text and tool calls."""

from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from halfbyte.modules.engine.events import Delta, Event, Finished, ScoredToken, Timings
from halfbyte.modules.engine.request import ToolCall
from halfbyte.modules.serving.tool_calls import ToolCallParser, Tools

Events = AsyncGenerator[tuple[int, Event], None]  # each with the index of its request


@dataclass(slots=True)
class OutputDelta:
    """A part of the reply to one request. Its last part has the calls, the reason and the timings."""

    index: int
    text: str = ""
    tokens: list[ScoredToken] = field(default_factory=list)
    calls: Sequence[ToolCall] = ()
    reason: Literal["stop", "length", "tool_calls"] | None = None
    timings: Timings | None = None


async def parse_output(events: Events, tools: Tools) -> AsyncIterator[OutputDelta]:
    parsers: dict[int, ToolCallParser] = defaultdict(tools.parser)
    async for index, event in events:
        parser = parsers[index]
        if isinstance(event, Delta) and ((text := parser.add(event.text)) or event.tokens):
            yield OutputDelta(index, text, list(event.tokens))
        elif isinstance(event, Finished):
            text, calls = parser.finish()
            last = OutputDelta(index, text, calls=calls, reason="stop", timings=event.timings)
            if event.reason == "length":
                last.reason = "length"
            elif calls and not parser.cut_short:
                last.reason = "tool_calls"
            yield last
