"""OpenAI's request bodies."""

import json
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import AliasChoices, BaseModel, Field, StrictInt

from halfbyte.modules.api.errors import Json
from halfbyte.modules.api.fields import GenerationFields
from halfbyte.modules.api.off_loop import ListOf
from halfbyte.modules.api.open_bodies import MAX_TOOLS
from halfbyte.modules.api.openai.messages import ChatMessage, ChosenTool, TemplateOptions, Tool
from halfbyte.modules.api.pictures import sparing_tools
from halfbyte.modules.engine.errors import RequestError
from halfbyte.modules.engine.request import Chat, Grammar, Infill, Message, ToolChoice, require_between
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
    definition: Json | None = Field(
        None, validation_alias=AliasChoices("schema", "value"), description="As llama.cpp and TGI take it"
    )


class Body(GenerationFields):
    """The fields that completions and chat completions share."""

    model: str | None = Field(None, description="A local model is loaded; other names mean the loaded one")
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stream: bool = False
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None

    def _constraints(self) -> list[Grammar]:
        others, wanted = super()._constraints(), self.response_format
        if wanted is None:
            return others
        schema = wanted.json_schema.definition if wanted.json_schema else None
        schema = wanted.definition if schema is None else schema
        if schema is None and wanted.type == "text":
            return others
        if schema is None and (wanted.type == "json_schema" or wanted.json_schema):
            raise RequestError("response_format has no json_schema.schema; add it", "response_format")
        return [*others, Grammar("json_schema", json.dumps(schema or {"type": "object"}), "response_format")]


class CompletionBody(Body):
    prompt: str | ListOf[StrictInt] | ListOf[str] | ListOf[ListOf[StrictInt]]
    max_tokens: int | None = Field(16, description="Null takes the rest of the context")
    suffix: str = Field("", description="The text after the reply, for a model that fills in the middle")
    echo: bool = False
    logprobs: StrictInt | bool | None = None

    OWN_ALIASES: ClassVar[Mapping[str, tuple[str, ...]]] = {"logprobs": ("n_probs",)}

    def prompts(self) -> list[str | tuple[int, ...] | Infill]:
        given: Any = self.prompt
        batch = given if isinstance(given, list) and given and not isinstance(given[0], int) else [given]
        if len(batch) * self.n > MAX_CHOICES:
            message = f"{len(batch)} prompts times n is over {MAX_CHOICES} choices; send fewer at a time"
            raise RequestError(message, "prompt")
        if self._fills_in:
            return [Infill(each, self.suffix) for each in batch]
        return [each if isinstance(each, str) else tuple(each) for each in batch]

    def ignored(self) -> list[str]:
        return [*super().ignored(), *["suffix"] * bool(self.suffix and not self._fills_in)]

    @property
    def _fills_in(self) -> bool:
        """Token ids are used as they are."""
        is_text = isinstance(self.prompt, str) or (bool(self.prompt) and isinstance(self.prompt[0], str))
        return bool(self.suffix) and is_text

    def options(self) -> Json:
        """The Request's fields that only this route sets."""
        logprobs = None if self.logprobs is None or self.logprobs is False else int(self.logprobs)
        require_between("logprobs", logprobs or 0, 0, MAX_LOGPROBS)
        return {"logprobs": logprobs, "echo": self.echo, "n": self.n}


class ChatBody(Body):
    messages: ListOf[ChatMessage]
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    tools: ListOf[Tool] = Field(default_factory=list, max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | ChosenTool = "auto"
    parallel_tool_calls: bool = True
    continue_: bool = Field(False, description="Go on with the last message, which is the assistant's")
    add_generation_prompt: bool = True
    enable_thinking: bool | None = None
    reasoning_effort: str | None = Field(None, description="`none` switches thinking off")
    reasoning_budget: int = Field(-1, ge=-1, description="Tokens of thought; -1 is any number")
    reasoning_format: str = Field("auto", description="`none` keeps a thought in the text")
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
        "reasoning_budget": ("thinking_budget", "thinking_budget_tokens", "thinking_token_budget"),
        "name1": ("user_name",),
        "name2": ("bot_name",),
    }

    def chat(self, card: Character | None) -> Chat:
        card = card or Character("Assistant")
        texts = self.name2 or card.name, self.context or card.context, self.greeting or card.greeting
        messages = sparing_tools([message.to_message() for message in self.messages])
        speaker = Character(*texts, lorebook=card.lorebook).filled(
            self.name1 or card.user_name or "User", [message.content for message in messages]
        )
        has_system = bool(messages) and messages[0].role == "system" and not messages[0].pictures
        system = [messages.pop(0).content] if has_system else []
        if speaker.greeting and messages and messages[0].role == "user":
            messages.insert(0, Message("assistant", speaker.greeting))
        if system := [*filter(None, (speaker.context, self.user_bio)), *system]:
            messages.insert(0, Message("system", "\n\n".join(system)))
        return Chat(
            tuple(messages),
            drop_old_turns=self.truncation_length is not None,
            user_name=speaker.user_name,
            assistant_name=speaker.name,
            continue_last=self.continue_,
            transcript=self.mode == "chat",
            template=self.instruction_template_str or None,
            tools=self._offered_tools(),
            tool_choice=self._tool_choice(),
            inline_reasoning=self.reasoning_format == "none",
            add_generation_prompt=self.add_generation_prompt,
            **self._thinking(),
        )

    def ignored(self) -> list[str]:
        kinds = dict.fromkeys(f"tools of type {each.type}" for each in self.tools if each.type != "function")
        is_known = self.reasoning_format in ("auto", "none", "deepseek", "parsed")
        own = ["add_bos_token"] * (not self.add_bos_token) + ["reasoning_format"] * (not is_known)
        return [*super().ignored(), *kinds, *own]

    def _thinking(self) -> Json:
        """The Chat's fields for it. Clients also say it as OpenRouter, Anthropic and Ollama have it."""
        extra, options = self.model_extra or {}, dict(self.chat_template_kwargs.model_extra or {})
        router, other = (
            each if isinstance(each := extra.get(name), dict) else {} for name in ("reasoning", "thinking")
        )
        named = {"enabled": True, "disabled": False}.get(str(other.get("type")))
        switches = [self.enable_thinking, self.chat_template_kwargs.enable_thinking, options.get("thinking")]
        switches += [router.get("enabled"), named, extra.get("think")]
        efforts = [self.reasoning_effort, router.get("effort"), extra.get("think")]
        budgets = [self.reasoning_budget, router.get("max_tokens"), other.get("budget_tokens")]
        return {
            "enable_thinking": next((each for each in switches if isinstance(each, bool)), None),
            "reasoning_effort": next((each for each in efforts if each and isinstance(each, str)), None),
            "reasoning_budget": next((each for each in budgets if type(each) is int and each >= 0), None),
            "template_options": options,
        }

    def _offered_tools(self) -> tuple[Json, ...]:
        tools = [each for each in self.tools if each.type == "function" and self.tool_choice != "none"]
        if any(each.function is None for each in tools):
            raise RequestError("A tool of type function has no function; add it", "tools")
        if isinstance(self.tool_choice, ChosenTool) and (allowed := self.tool_choice.allowed_tools):
            names = {each.function.name for each in allowed.tools if each.function}
            tools = [each for each in tools if each.function and each.function.name in names]
        return tuple(each.model_dump(exclude_none=True) for each in tools)

    def _tool_choice(self) -> ToolChoice:
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, str):
            return ToolChoice(choice == "required", None, parallel)
        if choice.allowed_tools:
            return ToolChoice(choice.allowed_tools.mode == "required", None, parallel)
        if choice.function is None:
            raise RequestError(
                "tool_choice names no function, and only functions can be called", "tool_choice"
            )
        return ToolChoice(True, choice.function.name, parallel)

    def options(self) -> Json:
        """The Request's fields that only this route sets."""
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        options: Json = {"logprobs": self.top_logprobs if self.logprobs else None, "n": self.n}
        if self.max_completion_tokens is not None:
            options["max_tokens"] = self.max_completion_tokens
        return options
