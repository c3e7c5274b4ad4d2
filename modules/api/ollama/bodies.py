"""Ollama's request bodies."""

import json
from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any

from pydantic import ConfigDict, Field, model_validator

from halfbyte.modules.api.errors import Json
from halfbyte.modules.api.off_loop import ListOf
from halfbyte.modules.api.ollama.options import Options, keep_alive_seconds
from halfbyte.modules.api.open_bodies import MAX_TOOLS, Part, function_tool
from halfbyte.modules.api.pictures import sent_file, sparing_tools
from halfbyte.modules.engine.errors import RequestError
from halfbyte.modules.engine.request import (
    AnyPrompt,
    Chat,
    Grammar,
    Infill,
    Message,
    Picture,
    Request,
    ToolCall,
)

MAX_LOGPROBS = 20
ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
THOUGHT = "thinking"  # the role under which Continue sends a thought back, before its assistant's message
NULLABLE = ("const", "default")  # the keywords of a schema whose null is a value
THINKING_OFF = ("false", "none")


class ShowBody(Part):
    model: str = ""
    name: str = Field("", description="The older spelling of `model`")


class ModelBody(Part):
    model: str = Field("", description="A local model is loaded; other names mean the default one")
    keep_alive: float | str | None = Field(None, description='Seconds, or such as "5m"; negative is for ever')

    @model_validator(mode="after")
    def _check_keep_alive(self) -> "ModelBody":
        if self.keep_alive is not None:
            keep_alive_seconds(self.keep_alive)
        return self


class EmbedBody(ModelBody):
    input: str | ListOf[str] = ""
    truncate: bool = Field(True, description="False refuses a text that is too long")
    dimensions: int = Field(0, ge=0, description="0 is all")

    @property
    def texts(self) -> list[str]:
        return self.input if isinstance(self.input, list) else [self.input] * bool(self.input)


class EmbeddingBody(ModelBody):
    prompt: str = ""


class ReplyBody(ModelBody, ABC):
    """The fields that chat and generate share."""

    model_config = ConfigDict(extra="allow")

    stream: bool = True
    format: str | Json = Field("", description='"json", or a schema')
    options: Options = Field(default_factory=Options)
    think: bool | str | None = Field(None, description='On, off, or a level such as "low"')
    truncate: bool = Field(True, description="False refuses a prompt that is too long")
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    system: str = ""
    render_only: bool = Field(False, alias="_debug_render_only", description="Gives the prompt, and no reply")

    @property
    @abstractmethod
    def is_empty(self) -> bool:
        """Whether it only loads or unloads the model."""

    @abstractmethod
    def _prompt(self) -> AnyPrompt: ...

    def to_request(self) -> Request:
        scored = self.logprobs or self.top_logprobs
        more: Json = {"truncate": self.truncate, "logprobs": self.top_logprobs if scored else None}
        request = self.options.to_request(self._prompt(), None, **more)
        if self.format == "":
            return request
        if request.grammar:
            raise RequestError(
                f"format and options.{request.grammar.param} both constrain the reply", "format"
            )
        if isinstance(self.format, str) and self.format != "json":
            raise RequestError(f'format is {self.format!a:.80}; send "json" or a JSON schema', "format")
        schema = {"type": "object"} if self.format == "json" else self.format
        return replace(request, grammar=Grammar("json_schema", json.dumps(schema), "format"))

    def ignored(self) -> list[str]:
        """The unsupported and unknown fields that ask for something."""
        unknown = [name for name, value in (self.model_extra or {}).items() if value not in ("", [], {})]
        return [*self.options.ignored(), *(["options.preset"] if self.options.preset else []), *unknown]

    def _chat(self, messages: list[Message], **more: Any) -> Chat:
        if self.system and all(message.role != "system" for message in messages):
            messages = [Message("system", self.system), *messages]
        word = "" if self.think is None else str(self.think).lower()
        level = None if word in ("", "true", *THINKING_OFF) else word
        return Chat(
            tuple(messages),
            drop_old_turns=self.truncate,
            enable_thinking=word not in THINKING_OFF if word else None,
            reasoning_effort=level,
            **more,
        )


class GenerateBody(ReplyBody):
    prompt: str = ""
    suffix: str = Field("", description="The text after the reply, which then fills in the middle")
    raw: bool = Field(False, description="The prompt is continued as it is, with no chat template")
    images: ListOf[str] = Field(default_factory=list, description="In base64")
    template: str = Field("", description="Not supported")
    context: ListOf[int] = Field(default_factory=list, description="Not supported")

    @property
    def is_empty(self) -> bool:
        return not (self.prompt or self.suffix or self.images)

    def ignored(self) -> list[str]:
        needs_a_chat = ("system", "think") if self.raw or self.suffix else ()
        names = [name for name in ("template", "context", *needs_a_chat) if getattr(self, name)]
        return [*super().ignored(), *names]

    def _prompt(self) -> AnyPrompt:
        if self.images and (self.raw or self.suffix):
            raise RequestError("images need a chat template; send them without raw and suffix", "images")
        if self.suffix:
            return Infill(self.prompt, self.suffix)
        if self.raw:
            return self.prompt
        message = Message("user", self.prompt, pictures=_pictures(self.images, "images"))
        return self._chat(sparing_tools([message], "images"))


class CalledFunction(Part):
    name: str = ""
    arguments: Json | str = Field(default_factory=dict)


class MessageCall(Part):
    id: str = ""
    function: CalledFunction

    def to_call(self) -> ToolCall:
        arguments = self.function.arguments
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        return ToolCall(self.id, self.function.name, text)


class ChatMessage(Part):
    role: str
    content: str = ""
    thinking: str = ""
    images: ListOf[str] = Field(default_factory=list, description="In base64")
    tool_calls: ListOf[MessageCall] = Field(default_factory=list)
    tool_name: str = ""
    tool_call_id: str = ""


class Function(Part):
    name: str = ""
    description: str = ""
    parameters: Json = Field(default_factory=dict)


class Tool(Part):
    type: str = "function"
    function: Function = Field(default_factory=Function)

    @property
    def is_usable(self) -> bool:
        return self.type in ("function", "") and bool(self.function.name)

    def to_json(self) -> Json:
        function = self.function
        return function_tool(function.name, [function.description], _as_schema(function.parameters))


class ChatBody(ReplyBody):
    messages: ListOf[ChatMessage] = Field(default_factory=list)
    tools: ListOf[Tool] = Field(default_factory=list, max_length=MAX_TOOLS)

    @property
    def is_empty(self) -> bool:
        return not self.messages

    def ignored(self) -> list[str]:
        tools = [f"tools.{index}" for index, tool in enumerate(self.tools) if not tool.is_usable]
        roles = dict.fromkeys(message.role.lower() for message in self.messages)
        unknown = [f"role {role}" for role in roles if role not in (*ROLES, THOUGHT)]
        overruled = ["system"] if self.system and {"system", "developer"} & roles.keys() else []
        return [*super().ignored(), *tools, *unknown, *overruled]

    def _prompt(self) -> Chat:
        messages: list[Message] = []
        thought = ""
        for each in self.messages:
            if each.role.lower() == THOUGHT:
                thought += each.content
                continue
            role = ROLES.get(each.role.lower(), "user")
            calls = tuple(call.to_call() for call in each.tool_calls)
            answers = each.tool_call_id or None, each.tool_name or None
            reasoning = (each.thinking or thought) if role == "assistant" else ""
            messages.append(
                Message(role, each.content, calls, *answers, reasoning, _pictures(each.images, "messages"))
            )
            thought = ""
        is_open = bool(messages) and messages[-1].role == "assistant" and not messages[-1].tool_calls
        tools = tuple(tool.to_json() for tool in self.tools if tool.is_usable)
        return self._chat(sparing_tools(messages), continue_last=is_open, tools=tools)


def _pictures(images: list[str], param: str) -> tuple[Picture, ...]:
    """They come before their message's text."""
    return tuple(Picture(sent_file(each, param)) for each in images)


def _as_schema(given: Any) -> Any:
    """A tool's parameters as JSON Schema.

    Ollama's Go types write null or an empty type for what they lack, and its Python SDK writes a union as the
    one type "integer, string", in no fixed order.
    """
    if not isinstance(given, dict):
        return given
    schema = {key: value for key, value in given.items() if value is not None or key in NULLABLE}
    if (kind := schema.get("type")) == "":
        del schema["type"]
    elif isinstance(kind, str) and "," in kind:
        schema["type"] = sorted(each.strip() for each in kind.split(","))
    if isinstance(properties := schema.get("properties"), dict):
        schema["properties"] = {name: _as_schema(each) for name, each in properties.items()}
    return schema
