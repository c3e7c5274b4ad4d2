"""Namespaced and custom tools as the plain functions that a model knows, and its calls as theirs."""

import json
from collections.abc import Iterable

from halfbyte.modules.api.errors import Json
from halfbyte.modules.api.open_bodies import MAX_TOOLS, function_tool
from halfbyte.modules.api.openai.responses.bodies import InputItem, NamedChoice, ResponseTool
from halfbyte.modules.engine.errors import RequestError
from halfbyte.modules.engine.request import ToolCall, ToolChoice

ONE_STRING = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Toolbox:
    def __init__(self, tools: Iterable[ResponseTool]) -> None:
        self.ignored: list[str] = []
        self._names: dict[tuple[str, str], str] = {}  # the model's, by namespace and name
        self._tools: dict[str, tuple[str, ResponseTool]] = {}  # with its namespace, by the model's name
        self._functions: dict[str, Json] = {}
        for tool in tools:
            if tool.type != "namespace":
                self._add("", tool, "")
                continue
            for index, inner in enumerate(tool.tools):  # the namespace is described once, before its first
                self._add(tool.name, inner, "" if index else tool.description)

    def offer(self, choice: str | NamedChoice, parallel: bool) -> tuple[tuple[Json, ...], ToolChoice]:
        """The chat's tools, and what it may do with them."""
        functions = tuple(self._functions.values())
        if isinstance(choice, str):
            return () if choice == "none" else functions, ToolChoice(choice == "required", None, parallel)
        if choice.type == "allowed_tools":
            allowed = {name for each in choice.tools for name in self._meant_by(each)}
            functions = tuple(function for name, function in self._functions.items() if name in allowed)
            return functions, ToolChoice(choice.mode == "required", None, parallel)
        return functions, ToolChoice(
            True, next(iter(self._meant_by(choice)), choice.name or choice.type), parallel
        )

    def past_call(self, item: InputItem) -> ToolCall:
        arguments = {"input": item.input} if item.type == "custom_tool_call" else item.arguments
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return ToolCall(item.call_id, self.name_of(item.namespace, item.name), text)

    def item_of(self, call: ToolCall) -> Json:
        """The fields of the output item for a call."""
        namespace, tool = self._tools[call.name]
        item = {"call_id": call.id, "name": tool.name} | ({"namespace": namespace} if namespace else {})
        if tool.type == "custom":
            return {"type": "custom_tool_call", **item, "input": _only_string(call.arguments)}
        return {"type": "function_call", **item, "arguments": call.arguments}

    def name_of(self, namespace: str, name: str) -> str:
        return self._names.get((namespace, name), f"{namespace.rstrip('_')}__{name}" if namespace else name)

    def _meant_by(self, choice: NamedChoice) -> list[str]:
        if choice.type == "namespace":
            return [flat for (namespace, _), flat in self._names.items() if namespace == choice.name]
        if exact := self._names.get((choice.namespace, choice.name)):
            return [exact]
        return [
            flat for (_, name), flat in self._names.items() if name == choice.name and not choice.namespace
        ]

    def _add(self, namespace: str, tool: ResponseTool, preface: str) -> None:
        if tool.type not in ("function", "custom"):
            return self.ignored.append(f"tools.{tool.type}")
        if len(self._names) == MAX_TOOLS and (namespace, tool.name) not in self._names:
            raise RequestError(f"There are over {MAX_TOOLS} tools; offer fewer", "tools")
        name = self.name_of(namespace, tool.name)
        if (namespace, tool.name) not in self._names:
            while name in self._tools:
                name += "_"
        self._names[namespace, tool.name], self._tools[name] = name, (namespace, tool)
        descriptions = [preface, tool.description]
        if tool.format.definition:
            descriptions.append(
                f"The input follows this {tool.format.syntax} grammar:\n{tool.format.definition}"
            )
            self.ignored.append(f"tools.{tool.name}.format")
        parameters = ONE_STRING if tool.type == "custom" else tool.parameters
        self._functions[name] = function_tool(name, descriptions, parameters)


def _only_string(arguments: str) -> str:
    """What a model wrote for a custom tool. A call that was cut short is given as it is."""
    try:
        text = json.loads(arguments)["input"]
    except (ValueError, RecursionError, LookupError, TypeError):
        return arguments
    return text if isinstance(text, str) else arguments
