"""Fits a chat's messages to what a template can take."""

import hashlib
import json
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, product
from typing import Any

from halfbyte.loaders.tokenizer.literal import Literal
from halfbyte.modules.engine.request import Message, ToolCall

SHORT_ID = 9  # Mistral's templates demand so many letters and digits
THOUGHT_FIELDS = ("reasoning_content", "reasoning", "thinking")


@dataclass(frozen=True, slots=True)
class Style:
    """How a template wants a chat."""

    parts: tuple[str, ...] = ()  # the roles whose content is a list of typed parts
    functions: bool = False  # the tools as JSON, in a variable of that name
    empty_tools: bool = False  # a list, even where there are none
    thought_field: bool = False  # even where there was no thought
    string_arguments: bool = False
    null_content: bool = False  # beside calls
    named_ids: bool = False  # Kimi's: an id names the function


def fields(message: Message, style: Style, part_fields: dict[str, Any]) -> dict[str, Any]:
    own: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.role in style.parts:
        own["content"] = [{"type": "text", "text": message.content, **part_fields}]
    if message.reasoning or (style.thought_field and message.role == "assistant"):
        own |= dict.fromkeys(THOUGHT_FIELDS, message.reasoning)
    if message.tool_calls:
        own["tool_calls"] = [
            {"id": call.id, "type": "function", "function": function(call, style.string_arguments)}
            for call in message.tool_calls
        ]
        if style.null_content and not message.content:
            own["content"] = None
    if message.role == "tool":
        own |= {"tool_call_id": message.tool_call_id or "", "name": message.tool_name or ""}
    return own


def function(call: ToolCall, as_string: bool = False) -> dict[str, Any]:
    return {"name": call.name, "arguments": call.arguments if as_string else json.loads(call.arguments)}


def hidden(message: Message, literal: Literal, keep: frozenset[str]) -> Message:
    """With no control token's spelling in it but those to `keep`, and an object for each call's arguments."""
    calls = tuple(
        ToolCall(literal.hide(call.id), literal.hide(call.name), _hidden_arguments(call.arguments, literal))
        for call in message.tool_calls
    )
    call_id, name = (each and literal.hide(each) for each in (message.tool_call_id, message.tool_name))
    content, reasoning = literal.hide(message.content, keep), literal.hide(message.reasoning)
    return Message(literal.hide(message.role), content, calls, call_id, name, reasoning)


def _hidden_arguments(text: str, literal: Literal) -> str:
    try:
        arguments = json.loads(text.strip() or "{}")
        if not isinstance(arguments, dict):
            arguments = {} if arguments is None else {"arguments": arguments}
        spelled = json.dumps(literal.hide_within(arguments), ensure_ascii=False)
        spelled.encode()  # JSON can carry half a character
    except (ValueError, RecursionError):
        spelled = json.dumps({"arguments": literal.hide(text)}, ensure_ascii=False)
    return spelled


def linked(messages: Sequence[Message], *, named_ids: bool = False, short_ids: bool = False) -> list[Message]:
    """Every call has an id, and every result has its call's id and name. Ids depend on no later message."""
    linked_messages, waiting, count = [], _Unanswered(), 0
    for message in messages:
        if message.tool_calls:
            waiting = _Unanswered()
            for call in message.tool_calls:
                own_id = f"functions.{call.name}:{count}" if named_ids else call.id or f"call{count:05}"
                if short_ids and not (len(own_id) == SHORT_ID and own_id.isalnum()):
                    own_id = hashlib.sha256(own_id.encode()).hexdigest()[:SHORT_ID]
                waiting.add(call, own_id)
                count += 1
            message = replace(message, tool_calls=tuple(waiting.calls.values()))
        elif message.role == "tool" and (own := waiting.take(message)):
            message = replace(message, tool_call_id=own.id, tool_name=own.name)
        linked_messages.append(message)
    return linked_messages


class _Unanswered:
    """The calls of one turn that have no result yet."""

    def __init__(self) -> None:
        self.calls: dict[int, ToolCall] = {}  # by their places, with their new ids
        self._places = defaultdict[tuple[str | None, str | None], deque[int]](deque)  # by id and name

    def add(self, call: ToolCall, new_id: str) -> None:
        for key in product((call.id or None, None), (call.name, None)):
            self._places[key].append(len(self.calls))
        self.calls[len(self.calls)] = replace(call, id=new_id)

    def take(self, result: Message) -> ToolCall | None:
        """The first with its id, or else with its name, or else the first of all."""
        for key in product((result.tool_call_id or None, None), (result.tool_name, None)):
            while self._places[key]:
                if call := self.calls.pop(self._places[key].popleft(), None):
                    return call
        return None


def one_call_a_turn(messages: Sequence[Message]) -> Iterator[Message]:
    """Each call is followed by its result."""
    place = 0
    while place < len(messages):
        message, place = messages[place], place + 1
        if len(message.tool_calls) < 2:
            yield message
            continue
        results: dict[str | None, list[Message]] = {}
        while place < len(messages) and messages[place].role == "tool":
            results.setdefault(messages[place].tool_call_id, []).append(messages[place])
            place += 1
        for index, call in enumerate(message.tool_calls):
            yield replace(message if index == 0 else Message("assistant", ""), tool_calls=(call,))
            yield from results.pop(call.id, ())
        yield from (each for rest in results.values() for each in rest)


def system_as_user(messages: Sequence[Message], start: int = 0) -> list[Message]:
    changed = (replace(each, role="user") if each.role == "system" else each for each in messages[start:])
    return [*messages[:start], *changed]


def one_opening_system(messages: Sequence[Message]) -> list[Message]:
    count = next((index for index, each in enumerate(messages) if each.role != "system"), len(messages))
    return [*alternating(messages[:count]), *messages[count:]] if count else list(messages)


def alternating(messages: Sequence[Message]) -> list[Message]:
    """Joins neighbours of one role, and has the user speak before the assistant."""
    joined = []
    for role, group in groupby(messages, lambda each: each.role):
        run = list(group)
        if role == "tool" or any(each.tool_calls for each in run):
            joined += run
        else:
            thought = "\n\n".join(each.reasoning for each in run if each.reasoning)
            joined.append(Message(role, "\n\n".join(each.content for each in run), reasoning=thought))
    first = int(joined[0].role == "system")
    if joined[first:] and joined[first].role in ("assistant", "tool"):
        joined.insert(first, Message("user", ""))
    return joined


def answered(messages: Sequence[Message]) -> list[Message]:
    """The assistant speaks between a result and the user's next turn."""
    filled: list[Message] = []
    for message in messages:
        if message.role == "user" and filled and (filled[-1].role == "tool" or filled[-1].tool_calls):
            filled.append(Message("assistant", " "))
        filled.append(message)
    return filled
