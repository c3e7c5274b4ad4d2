"""The stream of events that every protocol translates, and a whole reply as their sum."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass

from halfbyte.modules.engine.events import Delta, Event, Finished, ScoredToken, Started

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
