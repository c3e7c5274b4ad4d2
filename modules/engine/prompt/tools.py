"""How tools, calls and results enter a prompt, and the grammar of a forced call."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from halfbyte.modules.engine.request import Grammar, Message, ToolCall

CALL_OPENS, CALL_CLOSES = "<tool_call>", "</tool_call>"
ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def template_fields(message: Message) -> dict[str, Any]:
    """The message as chat templates expect it."""
    fields: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.tool_calls:
        fields["tool_calls"] = [
            {"id": call.id, "type": "function", "function": _function(call)} for call in message.tool_calls
        ]
    if message.tool_call_id is not None:
        fields["tool_call_id"] = message.tool_call_id
    return fields


def spell_out_tools(messages: Sequence[Message], tools: Sequence[Mapping[str, Any]]) -> list[Message]:
    """For a layout that knows no tools: the same chat in plain messages, with Hermes' tags."""
    plain = [_spelled_out(message) for message in messages]
    if tools:
        listing = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
        system = [plain.pop(0).content] if plain[0].role == "system" else []
        offer = (
            f"You may call these functions:\n<tools>\n{listing}\n</tools>\nTo call one, write\n"
            f'{CALL_OPENS}\n{{"name": NAME, "arguments": OBJECT}}\n{CALL_CLOSES}'
        )
        plain.insert(0, Message("system", "\n\n".join([*system, offer])))
    return plain


def forced_call(parameters_by_name: Mapping[str, Mapping[str, Any]]) -> Grammar:
    """One call, as {"name": ..., "arguments": ...}. Each schema is a root of its own, so its $refs hold."""
    rules = ["start: " + " | ".join(f"call_{index}" for index in range(len(parameters_by_name)))]
    for index, (name, parameters) in enumerate(parameters_by_name.items()):
        opening = json.dumps(f'{{"name": {json.dumps(name)}, "arguments": ')
        schema = json.dumps({"type": "object", **parameters, "x-guidance": ONE_LINE})
        rules += [f'call_{index}: {opening} arguments_{index} "}}"', f"arguments_{index}: %json {schema}"]
    return Grammar("grammar", "\n".join(["%llguidance {}", *rules]), "tools")


def _spelled_out(message: Message) -> Message:
    if message.role == "tool":
        return Message("user", f"<tool_response>\n{message.content}\n</tool_response>")
    if not message.tool_calls:
        return message
    calls = [
        f"{CALL_OPENS}\n{json.dumps(_function(call), ensure_ascii=False)}\n{CALL_CLOSES}"
        for call in message.tool_calls
    ]
    return Message(message.role, "\n".join(filter(None, [message.content, *calls])))


def _function(call: ToolCall) -> dict[str, Any]:
    try:
        return {"name": call.name, "arguments": json.loads(call.arguments)}
    except (ValueError, RecursionError):
        return {"name": call.name, "arguments": call.arguments}
