"""The stream of events that every protocol translates, and a whole reply as their sum."""

from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import dataclass, replace

from halfbyte.modules.engine.events import Delta, Event, Finished, ScoredToken, Started
from halfbyte.modules.engine.request import Chat, Request
from halfbyte.modules.serving.tool_calls import ToolCallParser

Events = AsyncGenerator[tuple[int, Event], None]  # each with the index of its choice


@dataclass(frozen=True, slots=True)
class WholeReply:
    started: Started
    reasoning: str
    text: str
    tokens: list[ScoredToken]
    finished: Finished


async def whole_reply(events: Events) -> WholeReply:
    """Of a request with one choice."""
    started, *rest, finished = [event async for _, event in events]
    assert isinstance(started, Started) and isinstance(finished, Finished)
    deltas = [event for event in rest if isinstance(event, Delta)]
    reasoning, text = "".join(each.reasoning for each in deltas), "".join(each.text for each in deltas)
    return WholeReply(started, reasoning, text, [token for each in deltas for token in each.tokens], finished)


async def with_calls(events: Events, request: Request) -> AsyncIterator[tuple[int, Event]]:
    chat = request.prompt if isinstance(request.prompt, Chat) else None
    names = {tool["function"]["name"] for tool in chat.tools} if chat else set()
    modes = (chat.tool_choice.required, chat.tool_choice.parallel) if chat else ()
    parsers: dict[int, ToolCallParser] = defaultdict(lambda: ToolCallParser(names, *modes))
    async for index, event in events:
        parser = parsers[index]
        if isinstance(event, Delta):
            if (text := parser.add(event.text)) or event.tokens:
                yield index, replace(event, text=text)
        elif isinstance(event, Finished):
            text, calls = parser.finish()
            if text:
                yield index, Delta(text)
            called = calls and not parser.cut_short and event.reason != "length"
            yield index, replace(event, calls=tuple(calls), reason="tool_calls" if called else event.reason)
        else:
            yield index, event
