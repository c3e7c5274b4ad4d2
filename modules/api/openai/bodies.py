"""OpenAI's request bodies."""

import json
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt

from halfbyte.modules.api.errors import Json
from halfbyte.modules.api.fields import GenerationFields
from halfbyte.modules.api.off_loop import ListOf
from halfbyte.modules.api.open_bodies import MAX_TOOLS
from halfbyte.modules.engine.errors import RequestError
from halfbyte.modules.engine.request import Chat, Grammar, Message, ToolCall, ToolChoice, require_between
from halfbyte.modules.library.cards import Character

MAX_CHOICES = 128  # n, times the prompts
MAX_LOGPROBS = 20


class StreamOptions(BaseModel):
    include_usage: bool | None = None


class NamedSchema(BaseModel):
    definition: Json | None = Field(None, alias="schema")


class ResponseFormat(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class Body(GenerationFields):
    """The fields that completions and chat completions share."""

    model: str | None = Field(None, description="A local model is loaded; other names mean the loaded one")
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None

    def _grammar(self) -> Grammar | None:
        other, wanted = super()._grammar(), self.response_format
        if wanted is None or wanted.type == "text":
            return other
        if other is not None:
            raise RequestError(
                f"response_format and {other.param} both constrain the reply; send one", other.param
            )
        schema = wanted.json_schema.definition if wanted.json_schema else None
        if schema is None and wanted.type == "json_schema":
            raise RequestError("response_format has no json_schema.schema; add it", "response_format")
        return Grammar("json_schema", json.dumps(schema or {"type": "object"}), "response_format")


class CompletionBody(Body):
    prompt: str | ListOf[StrictInt] | ListOf[str] | ListOf[ListOf[StrictInt]]
    max_tokens: int | None = Field(16, description="Null takes the rest of the context")
    echo: bool = False
    logprobs: StrictInt | bool | None = None

    OWN_ALIASES: ClassVar[Mapping[str, tuple[str, ...]]] = {"logprobs": ("n_probs",)}

    def prompts(self) -> list[str | tuple[int, ...]]:
        given: Any = self.prompt
        batch = given if isinstance(given, list) and given and not isinstance(given[0], int) else [given]
        if len(batch) * self.n > MAX_CHOICES:
            message = f"{len(batch)} prompts times n is over {MAX_CHOICES} choices; send fewer at a time"
            raise RequestError(message, "prompt")
        return [each if isinstance(each, str) else tuple(each) for each in batch]

    def options(self) -> Json:
        """The Request's fields that only this route sets."""
        logprobs = None if self.logprobs is None or self.logprobs is False else int(self.logprobs)
        require_between("logprobs", logprobs or 0, 0, MAX_LOGPROBS)
        return {"logprobs": logprobs, "echo": self.echo, "n": self.n}


class ContentPart(BaseModel):
    type: str
    text: str | None = None


class CalledFunction(BaseModel):
    name: str
    arguments: str | Json = "{}"


class MessageCall(BaseModel):
    id: str = ""
    function: CalledFunction

    def to_call(self) -> ToolCall:
        arguments = self.function.arguments
        text = arguments if isinstance(arguments, str) else json.dumps(arguments)
        return ToolCall(self.id, self.function.name, text)


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | ListOf[ContentPart] | None = None
    tool_calls: ListOf[MessageCall] | None = None
    tool_call_id: str | None = None

    def to_message(self) -> Message:
        role = "system" if self.role == "developer" else self.role
        calls = tuple(call.to_call() for call in self.tool_calls or ())
        if self.content is None and not calls:
            raise RequestError(f"A {self.role} message has no content; give it some text", "messages")
        if isinstance(self.content, str):
            return Message(role, self.content, calls, self.tool_call_id)
        for part in self.content or ():
            if part.type != "text" or part.text is None:
                raise RequestError(
                    f"A content part of type {part.type!r} cannot be used; "
                    'send only parts of the form {"type": "text", "text": "..."}',
                    "messages",
                )
        text = "\n".join(part.text or "" for part in self.content or ())
        return Message(role, text, calls, self.tool_call_id)


class Function(BaseModel):
    name: str = Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")
    description: str | None = None
    parameters: Json | None = None


class Tool(BaseModel):
    type: Literal["function"] = "function"
    function: Function


class TemplateOptions(BaseModel):
    model_config = ConfigDict(extra="allow")  # so that the others can be named as ignored

    enable_thinking: bool | None = None


class ChatBody(Body):
    messages: ListOf[ChatMessage]
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    tools: ListOf[Tool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    continue_: bool = Field(False, description="Go on with the last message, which is the assistant's")
    enable_thinking: bool | None = None
    chat_template_kwargs: TemplateOptions = TemplateOptions()
    instruction_template_str: str = Field("", description="Jinja. It takes the admin key, if there is one")
    mode: Literal["instruct", "chat-instruct", "chat"] = "instruct"
    character: str = ""
    name1: str = Field("", description="The user's name")
    name2: str = Field("", description="The assistant's name")
    context: str = ""
    greeting: str = ""
    user_bio: str = ""

    OWN_ALIASES: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "continue_": ("continue_final_message",),
        "name1": ("user_name",),
        "name2": ("bot_name",),
    }

    def chat(self, card: Character | None) -> Chat:
        card = card or Character("Assistant")
        texts = self.name2 or card.name, self.context or card.context, self.greeting or card.greeting
        messages = [message.to_message() for message in self.messages]
        speaker = Character(*texts, lorebook=card.lorebook).filled(
            self.name1 or card.user_name or "User", [message.content for message in messages]
        )
        system = [messages.pop(0).content] if messages and messages[0].role == "system" else []
        if speaker.greeting and messages and messages[0].role == "user":
            messages.insert(0, Message("assistant", speaker.greeting))
        if system := [*filter(None, (speaker.context, self.user_bio)), *system]:
            messages.insert(0, Message("system", "\n\n".join(system)))
        thinking = self.enable_thinking
        return Chat(
            tuple(messages),
            drop_old_turns=self.truncation_length is not None,
            user_name=speaker.user_name,
            assistant_name=speaker.name,
            continue_last=self.continue_,
            transcript=self.mode == "chat",
            template=self.instruction_template_str or None,
            tools=tuple(
                tool.model_dump(exclude_none=True) for tool in self.tools if self.tool_choice != "none"
            ),
            tool_choice=self._tool_choice(),
            enable_thinking=self.chat_template_kwargs.enable_thinking if thinking is None else thinking,
        )

    def ignored(self) -> list[str]:
        options = [f"chat_template_kwargs.{name}" for name in self.chat_template_kwargs.model_extra or ()]
        return [*super().ignored(), *options, *([] if self.add_bos_token else ["add_bos_token"])]

    def _tool_choice(self) -> ToolChoice:
        if isinstance(self.tool_choice, Tool):
            return ToolChoice(True, self.tool_choice.function.name, self.parallel_tool_calls)
        return ToolChoice(self.tool_choice == "required", None, self.parallel_tool_calls)

    def options(self) -> Json:
        """The Request's fields that only this route sets."""
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        options: Json = {"logprobs": self.top_logprobs if self.logprobs else None, "n": self.n}
        if self.max_completion_tokens is not None:
            options["max_tokens"] = self.max_completion_tokens
        return options
