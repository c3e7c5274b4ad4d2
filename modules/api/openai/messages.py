"""The messages and tools of a chat completion."""

import json
from typing import Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from halfbyte.modules.api.errors import Json
from halfbyte.modules.api.off_loop import ListOf
from halfbyte.modules.api.open_bodies import ToolName
from halfbyte.modules.api.pictures import joined, sent_file
from halfbyte.modules.engine.errors import RequestError
from halfbyte.modules.engine.request import Message, ToolCall

ROLES = {"developer": "system", "function": "tool"}


class ImageUrl(BaseModel):
    url: str = Field(description="A data: URL")


class ContentPart(BaseModel):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: ImageUrl | str | None = None

    def read(self) -> str | bytes:
        if self.type == "image_url" and self.image_url is not None:
            url = self.image_url if isinstance(self.image_url, str) else self.image_url.url
            return sent_file(url, "messages")
        if (text := {"text": self.text, "refusal": self.refusal}.get(self.type)) is None:
            raise RequestError(
                f"A content part of type {self.type!r} cannot be used; "
                'send {"type": "text", "text": "..."} or {"type": "image_url", "image_url": {"url": "..."}}',
                "messages",
            )
        return text


class CalledFunction(BaseModel):
    name: str
    arguments: str | Json | None = "{}"

    def to_call(self, call_id: str) -> ToolCall:
        text = self.arguments if isinstance(self.arguments, str) else json.dumps(self.arguments or {})
        return ToolCall(call_id, self.name, text)


class CalledCustomTool(BaseModel):
    name: str
    input: str = ""


class MessageCall(BaseModel):
    id: str | None = None
    function: CalledFunction | None = None
    custom: CalledCustomTool | None = None

    def to_call(self) -> ToolCall:
        if self.function:
            return self.function.to_call(self.id or "")
        if self.custom:
            return ToolCall(self.id or "", self.custom.name, json.dumps({"input": self.custom.input}))
        raise RequestError("An entry of tool_calls has no function; add it", "messages")


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | ListOf[ContentPart] | None = None
    reasoning_content: Any = Field(None, validation_alias=AliasChoices("reasoning_content", "reasoning"))
    refusal: Any = None
    tool_calls: ListOf[MessageCall] | None = None
    function_call: CalledFunction | None = None
    tool_call_id: str | None = None
    name: Any = None

    def to_message(self) -> Message:
        role = ROLES.get(self.role, self.role)
        calls = [call.to_call() for call in self.tool_calls or ()]
        calls += [self.function_call.to_call("")] if self.function_call else []
        thought, refusal, name = (
            each if isinstance(each, str) else ""
            for each in (self.reasoning_content, self.refusal, self.name)
        )
        if self.content is None and role in ("system", "user"):
            raise RequestError(f"A {self.role} message has no content; give it some text", "messages")
        text, pictures = joined(
            [self.content] if isinstance(self.content, str) else (each.read() for each in self.content or ())
        )
        tool_name = name if role == "tool" else None
        return Message(
            role, text or refusal, tuple(calls), self.tool_call_id, tool_name or None, thought, pictures
        )


class Function(BaseModel):
    name: ToolName
    description: str | None = None
    parameters: Json | None = None


class Tool(BaseModel):
    type: str = Field("function", description="Tools of other types are named in `warnings`")
    function: Function | None = None


class AllowedTools(BaseModel):
    mode: Literal["auto", "required"] = "auto"
    tools: ListOf[Tool]


class ChosenTool(Tool):
    allowed_tools: AllowedTools | None = None


class TemplateOptions(BaseModel):
    model_config = ConfigDict(extra="allow")

    enable_thinking: bool | None = None
