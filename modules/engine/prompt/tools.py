"""Tools, calls and results for a template that leaves them out or wants more of them than a client sent."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from halfbyte.modules.engine.prompt.history import function
from halfbyte.modules.engine.request import Message, ToolCall

Tool = Mapping[str, Any]
Spelling = Callable[[Sequence[ToolCall]], str]
HERMES_EXAMPLE = '<tool_call>\n{"name": NAME, "arguments": OBJECT}\n</tool_call>'


def hermes(calls: Sequence[ToolCall]) -> str:
    return "\n".join(f"<tool_call>\n{_json(function(call))}\n</tool_call>" for call in calls)


def granite(calls: Sequence[ToolCall]) -> str:
    return f"<|tool_call|>{_json([function(call) for call in calls])}"


def python(calls: Sequence[ToolCall]) -> str:
    def arguments(call: ToolCall) -> str:
        return ", ".join(f"{key}={_json(value)}" for key, value in json.loads(call.arguments).items())

    written = ", ".join(f"{call.name}({arguments(call)})" for call in calls)
    return f"<|tool_call_start|>[{written}]<|tool_call_end|>"


def spelling_for(knows: Callable[[str], bool]) -> Spelling:
    """How a model writes calls if its template does not say. `knows` tells the tags that it has."""
    if knows("<|tool_call_start|>"):
        return python
    return granite if knows("<|tool_call|>") and knows("<|start_of_role|>") else hermes


def with_calls_spelled(messages: Sequence[Message], spelling: Spelling) -> list[Message]:
    def spelled(message: Message) -> Message:
        content = "\n".join(filter(None, [message.content, spelling(message.tool_calls)]))
        return replace(message, content=content, tool_calls=())

    return [spelled(each) if each.tool_calls else each for each in messages]


def with_results_spelled(messages: Sequence[Message]) -> list[Message]:
    return [
        Message("user", f"<tool_response>\n{each.content}\n</tool_response>") if each.role == "tool" else each
        for each in messages
    ]


def with_tools_listed(messages: Sequence[Message], tools: Sequence[Tool], example: str) -> list[Message]:
    if not tools:
        return list(messages)
    listing = "\n".join(map(_json, tools))
    offer = f"You may call these functions:\n<tools>\n{listing}\n</tools>\nTo call one, write\n{example}"
    if messages[0].role != "system":
        return [Message("system", offer), *messages]
    return [Message("system", f"{messages[0].content}\n\n{offer}"), *messages[1:]]


def completed(tool: Tool) -> dict[str, Any]:
    """With the description and the parameters that a client may leave out."""
    own = dict(tool["function"])
    own["description"] = own.get("description") or ""
    own["parameters"] = dict(own.get("parameters") or {"type": "object"})
    own["parameters"].setdefault("properties", {})
    return {**tool, "function": own}


def simplified(tool: Tool) -> dict[str, Any]:
    """For a template that fails on a rich schema: each argument has one type, and the rest is described."""
    own = completed(tool)["function"]
    given = own["parameters"]["properties"]
    properties = {key: _simple(schema) for key, schema in given.items()} if isinstance(given, dict) else {}
    required = own["parameters"].get("required") or []
    parameters = {"type": "object", "properties": properties, "required": required}
    return {**tool, "function": own | {"parameters": parameters}}


def _simple(schema: object) -> dict[str, Any]:
    rest = dict(schema) if isinstance(schema, dict) else {}
    description = str(rest.pop("description", ""))
    kind = (
        rest.pop("type")
        if rest.get("type") in ("string", "integer", "number", "boolean", "array")
        else "object"
    )
    inner: dict[str, Any] = {"array": {"items": {}}, "object": {"additionalProperties": {}}}.get(kind, {})
    return {"type": kind, "description": f"{description} {_json(rest) if rest else ''}".strip(), **inner}


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
