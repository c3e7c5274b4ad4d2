"""The one request type that every route and page builds. Bad values raise RequestError on construction."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from halfbyte.loaders.sources.local.adapters import LocalAdapter
from halfbyte.modules.engine.errors import RequestError
from halfbyte.modules.model.info import ChatDefaults

MAX_ALTERNATIVES = 1000
MAX_PICTURES = 256
MAX_STRINGS = 256  # stop strings, or DRY's breakers
MAX_STRING_CHARACTERS = 1024
LARGE = 2**31 - 1

# Inclusive. NaN is within none of them.
SAMPLING_RANGES = {
    "temperature": (0, 1000),
    "top_k": (0, LARGE),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "typical_p": (0, 1),
    "repetition_penalty": (0.01, 100),
    "repetition_penalty_range": (0, LARGE),
    "presence_penalty": (-100, 100),
    "frequency_penalty": (-100, 100),
    "no_repeat_ngram_size": (0, 1024),
    "dry_multiplier": (0, 100),
    "dry_base": (1, 100),
    "dry_allowed_length": (0, LARGE),
    "dry_penalty_last_n": (0, LARGE),
    "xtc_threshold": (0, 1),
    "xtc_probability": (0, 1),
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Sampling:
    """The samplers' settings. They apply in the fields' order, which is transformers' where it has them."""

    logit_bias: tuple[tuple[int, float], ...] = ()  # (token id, what is added to its logit)
    banned_tokens: tuple[int, ...] = ()
    repetition_penalty: float = 1.0  # on the tokens of the prompt and the reply
    repetition_penalty_range: int = 0  # this and the next two see only so many last tokens; 0 is all
    presence_penalty: float = 0.0  # on the tokens of the reply
    frequency_penalty: float = 0.0
    no_repeat_ngram_size: int = 0
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_penalty_last_n: int = 0  # 0 is all
    dry_sequence_breakers: tuple[str, ...] = ("\n", ":", '"', "*")
    temperature: float = 1.0  # 0 is greedy
    top_k: int = 0  # 0 is off
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    xtc_threshold: float = 0.1
    xtc_probability: float = 0.0
    temperature_last: bool = False  # apply it here, to what the others have left
    seed: int | None = None  # None draws one

    def __post_init__(self) -> None:
        for name, (lowest, highest) in SAMPLING_RANGES.items():
            require_between(name, getattr(self, name), lowest, highest)
        require_between("seed", self.seed or 0, -(2**63), 2**64 - 1)
        for _, bias in self.logit_bias:
            require_between("logit_bias", bias, -1e9, 1e9)
        _require_short_strings(self.dry_sequence_breakers, "dry_sequence_breakers")


@dataclass(frozen=True, slots=True)
class Grammar:
    """What the whole reply must match."""

    kind: Literal[
        "json_schema", "grammar", "regex", "calls"
    ]  # a grammar is GBNF or Lark; the engine writes the last
    text: str
    param: str = "grammar"  # the field that an error names

    def __post_init__(self) -> None:
        require_unicode(self.text, self.param)


@dataclass(frozen=True, slots=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON


@dataclass(frozen=True, slots=True)
class Picture:
    data: bytes = field(repr=False)  # the file, as the user has it
    at: int = 0  # the characters of its message's content that come before it
    optional: bool = False  # if it cannot be shown, the model is told so, and nothing is refused


@dataclass(frozen=True, slots=True)
class Message:
    role: str  # "system", "user", "assistant" or "tool"
    content: str
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None  # the call that a tool's message answers
    tool_name: str | None = None  # the same, for clients that give calls no ids
    reasoning: str = ""  # what the assistant thought before it
    pictures: tuple[Picture, ...] = ()  # in their order

    def __post_init__(self) -> None:
        calls = (call.id + call.name + call.arguments for call in self.tool_calls)
        texts = [self.content, self.reasoning, self.tool_call_id or "", self.tool_name or "", *calls]
        require_unicode("".join(texts), "messages")


@dataclass(frozen=True, slots=True)
class ToolChoice:
    """What a reply may do with the tools that it is offered."""

    required: bool = False
    name: str | None = None  # of the one that is required; None is any
    parallel: bool = True


@dataclass(frozen=True, slots=True)
class Chat:
    """A prompt that asks for the assistant's next turn."""

    messages: tuple[Message, ...]
    drop_old_turns: bool = False  # to fit the context; otherwise a chat that is too long is refused
    user_name: str = "User"  # the speakers of the transcript, for a model with no chat template
    assistant_name: str = "Assistant"
    continue_last: bool = False  # the last message is the assistant's, and the reply is the rest of it
    transcript: bool = False  # named speakers, even for a model with a template
    template: str | None = None  # Jinja, in place of the model's
    tools: tuple[Mapping[str, Any], ...] = ()  # as OpenAI's chat completions write them
    tool_choice: ToolChoice = ToolChoice()
    enable_thinking: bool | None = None  # None leaves it to the model
    reasoning_effort: str | None = None  # such as "low", for the templates that ask
    reasoning_budget: int | None = None  # after so many tokens, a thought is ended
    inline_reasoning: bool = False  # a thought stays in the reply's text, as the model wrote it
    think_tags: bool = False  # that thought is always between <think> and </think>
    add_generation_prompt: bool = True
    template_options: Mapping[str, Any] = field(default_factory=dict)  # more variables for the template
    size: int = field(init=False, compare=False)  # about how many bytes it holds

    def __post_init__(self) -> None:
        if not self.messages:
            raise RequestError("messages is empty; send at least one", "messages")
        if self.continue_last and self.messages[-1].role != "assistant":
            raise RequestError("Only an assistant's message can be continued; end with one", "messages")
        require_unicode(self.user_name + self.assistant_name + (self.template or ""), "messages")
        require_unicode(tools := json.dumps(self.tools, ensure_ascii=False), "tools")
        require_between("reasoning_budget", self.reasoning_budget or 0, 0, LARGE)
        if len(self.pictures) > MAX_PICTURES:
            raise RequestError(f"messages holds over {MAX_PICTURES} pictures; send fewer", "messages")
        choice, names = self.tool_choice, [tool["function"]["name"] for tool in self.tools]
        if choice.required and not any(choice.name in (None, name) for name in names):
            wanted = choice.name or "a call"
            raise RequestError(f"tool_choice asks for {wanted}, but tools lacks it", "tool_choice")
        parts = (
            len(each.content + each.reasoning) + 32 + sum(32 + len(c.arguments) for c in each.tool_calls)
            for each in self.messages
        )
        object.__setattr__(self, "size", len(tools) + sum(parts) + self.picture_bytes)

    @property
    def picture_bytes(self) -> int:
        return sum(len(picture.data) for picture in self.pictures)

    @property
    def pictures(self) -> list[Picture]:
        return [picture for message in self.messages for picture in message.pictures]

    @property
    def parameters(self) -> dict[str, Mapping[str, Any]]:
        """The schema of each tool that the reply may call, by its name."""
        functions = (tool["function"] for tool in self.tools)
        none = {"properties": {}, "additionalProperties": False}
        wanted = self.tool_choice.name if self.tool_choice.required else None
        return {
            each["name"]: each.get("parameters") or none
            for each in functions
            if wanted in (None, each["name"])
        }

    @property
    def thinks(self) -> bool | None:
        """What the switch, the effort and the budget come to. None leaves it to the model."""
        if self.reasoning_budget == 0:
            return False
        if self.enable_thinking is None and self.reasoning_effort is not None:
            return self.reasoning_effort != "none"
        return self.enable_thinking


@dataclass(frozen=True, slots=True)
class Infill:
    """A prompt that asks for the text between two others. A model that cannot do so continues `prefix`."""

    prefix: str
    suffix: str
    middle: str = ""  # what is written of it already
    files: tuple[tuple[str, str], ...] = ()  # the names and texts of others, for context
    required: bool = False  # a model that cannot do so refuses

    def __post_init__(self) -> None:
        require_unicode(self.prefix + self.suffix + self.middle + "".join(map("".join, self.files)), "prompt")

    @property
    def size(self) -> int:
        return len(self.prefix) + len(self.suffix) + len(self.middle) + sum(len(t) for _, t in self.files)


AnyPrompt = str | tuple[int, ...] | Chat | Infill  # token ids are used verbatim


@dataclass(frozen=True, slots=True)
class Request:
    """One or more prompts, with `n` choices of each. Choice i has seed + i."""

    prompt: AnyPrompt
    max_tokens: int | None = None  # cut to what the context has left; None takes all of that
    sampling: Sampling = field(default_factory=Sampling)
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False  # an end token may be drawn, and ends nothing
    logprobs: int | None = None  # report each token's log probability, with this many alternatives
    echo: bool = False  # the prompt comes back first, scored if `logprobs` is set
    min_tokens: int = 0  # no end token is drawn before so many others
    stop_token_ids: tuple[int, ...] = ()  # more end tokens
    grammar: Grammar | None = None
    add_bos: bool = True  # to a text, if the model uses one
    skip_special_tokens: bool = True
    truncate: bool = False  # a text or token ids lose their start to fit the context
    context_limit: int | None = None  # a context shorter than the model's
    score_after_sampling: bool = False  # the reply's logprobs are those that it was drawn with
    unset_samplers: frozenset[str] = frozenset()  # the fields of `sampling` that are left to the model
    max_reply_ms: float | None = None  # so long after its first token, the reply ends with its current line
    min_indent: int = 0  # the reply ends before a line that is indented less
    report_progress: bool = False
    more_prompts: tuple[str | tuple[int, ...] | Infill, ...] = ()
    n: int = 1
    adapter: LocalAdapter | Literal["base"] | None = None  # None is the model's default one, if it has any

    def __post_init__(self) -> None:
        for prompt in self.prompts:
            if isinstance(prompt, str):
                require_unicode(prompt, "prompt")
        require_between("seed", (self.sampling.seed or 0) + self.n - 1, -(2**63), 2**64 - 1)
        require_between("max_tokens", self.max_tokens or 0, 0, 2**63)
        require_between("min_tokens", self.min_tokens, 0, LARGE)
        require_between("logprobs", self.logprobs or 0, 0, MAX_ALTERNATIVES)
        if self.context_limit is not None:
            require_between("truncation_length", self.context_limit, 1, LARGE)
        _require_short_strings(self.stop, "stop")

    @property
    def prompts(self) -> tuple[AnyPrompt, ...]:
        return self.prompt, *self.more_prompts

    @property
    def has_grammar(self) -> bool:
        """Its own, or that of calls to its tools."""
        return self.grammar is not None or (isinstance(self.prompt, Chat) and bool(self.prompt.tools))

    @property
    def choices(self) -> int:
        """In all: those of the first prompt, then those of the next."""
        return self.n * len(self.prompts)

    @property
    def size(self) -> int:
        """About how many bytes it holds."""
        texts = sum(each.size if isinstance(each, Chat | Infill) else len(each) for each in self.prompts)
        lists = self.sampling.logit_bias, self.sampling.banned_tokens, self.stop_token_ids
        return texts + 8 * sum(map(len, lists)) + (len(self.grammar.text) if self.grammar else 0)

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Request":
        """With a model's sampler values for those left to it. Only the engine knows which model runs it."""
        values = {name: value for name, value in defaults.items() if name in self.unset_samplers}
        return replace(self, sampling=replace(self.sampling, **values)) if values else self

    def with_chat_defaults(self, defaults: ChatDefaults) -> "Request":
        """With a model's system prompt and stops, if this is a chat that has none."""
        if not isinstance(chat := self.prompt, Chat) or not (defaults.system or defaults.stop):
            return self
        if defaults.system and all(message.role != "system" for message in chat.messages):
            chat = replace(chat, messages=(Message("system", defaults.system), *chat.messages))
        return replace(self, prompt=chat, stop=self.stop or defaults.stop)


def require_between(param: str, value: float, lowest: float, highest: float) -> None:
    if not lowest <= value <= highest:
        raise RequestError(f"{param} is {value}, but must be between {lowest} and {highest}", param)


def require_token_ids(param: str, tokens: Sequence[int], vocab_size: int) -> None:
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if not 0 <= token < vocab_size:
            raise RequestError(f"{param} holds token {token}; the ids are 0 to {vocab_size - 1}", param)


def require_unicode(text: str, param: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = ascii(text[error.start])
        raise RequestError(f"{param} holds {half}, half of a surrogate pair; remove it", param) from None


def _require_short_strings(strings: Sequence[str], param: str) -> None:
    if len(strings) > MAX_STRINGS or any(len(string) > MAX_STRING_CHARACTERS for string in strings):
        rule = f"at most {MAX_STRINGS} strings of {MAX_STRING_CHARACTERS} characters"
        raise RequestError(f"{param} is too long; send {rule}", param)
    require_unicode("".join(strings), param)
