"""Turns a request's prompt into token ids that fit the context."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from halfbyte.modules.engine.errors import PromptTooLong, RequestError
from halfbyte.modules.engine.prompt.templates import apply_template, transcript
from halfbyte.modules.engine.request import Chat, Infill, Message, Request, require_token_ids, require_unicode

if TYPE_CHECKING:
    from halfbyte.loaders.tokenizer.tokenizer import Tokenizer


@dataclass(frozen=True, slots=True)
class Prompt:
    tokens: Sequence[int]
    text: str | None = None  # None if it came as token ids
    stop: tuple[str, ...] = ()  # what ends the assistant's turn in a transcript
    dropped_messages: int = 0
    dropped_tokens: int = 0
    breaks: Sequence[int] = ()  # where a later prompt is likely to part from it, for a model that has to know


def render(request: Request, tokenizer: "Tokenizer | None", context_size: int) -> Prompt:
    """The request's prompt, shortened as far as the request allows, which may not be enough."""
    source = request.prompt
    if isinstance(source, Infill):
        source = source.prefix + source.middle
    if isinstance(source, Chat | str):
        if tokenizer is None:
            raise RequestError("This engine has no tokenizer; send the prompt as token ids", "prompt")
        if isinstance(source, Chat):
            source = _without_empty_ending(source)
            if not source.drop_old_turns:
                return _render(source, source.messages, tokenizer)
            reply_tokens = min(request.max_tokens or context_size, max(1, context_size // 4))
            return _newest_turns(source, tokenizer, context_size - reply_tokens)
        prompt = Prompt(tokenizer.encode(source, request.add_bos) or _start_of_text(tokenizer), source)
    else:
        prompt = Prompt(source)
    if not request.truncate:
        return prompt
    # The reply never takes more than half, so a large max_tokens cannot push a short prompt out.
    wanted = max(1, context_size // 4) if request.max_tokens is None else request.max_tokens
    return _newest_tokens(prompt, tokenizer, context_size - min(wanted, context_size // 2))


def prepare(request: Request, tokenizer: "Tokenizer | None", vocab_size: int, context_size: int) -> Prompt:
    prompt = render(request, tokenizer, context_size)
    param = "messages" if isinstance(request.prompt, Chat) else "prompt"
    if not prompt.tokens:
        raise RequestError("The prompt is empty; send at least one token", param)
    require_token_ids(param, prompt.tokens, vocab_size)
    if len(prompt.tokens) + (request.max_tokens != 0) > context_size:
        raise PromptTooLong(len(prompt.tokens), context_size, param)
    return prompt


def _start_of_text(tokenizer: "Tokenizer") -> list[int]:
    """What a document follows, for an empty prompt to a model that adds no BOS."""
    return sorted(tokenizer.eos_ids)[:1] if tokenizer.bos_id is None else [tokenizer.bos_id]


def _without_empty_ending(chat: Chat) -> Chat:
    """To continue a message that has not begun is to write it."""
    if chat.continue_last and len(chat.messages) > 1 and not chat.messages[-1].content:
        return replace(chat, messages=chat.messages[:-1], continue_last=False)
    return chat


def _newest_tokens(prompt: Prompt, tokenizer: "Tokenizer | None", budget: int) -> Prompt:
    """A BOS stays."""
    dropped = len(prompt.tokens) - budget
    if dropped <= 0:
        return prompt
    kept = int(tokenizer is not None and prompt.tokens[0] == tokenizer.bos_id and budget > 1)
    newest = prompt.tokens[kept + dropped :]
    text = None if tokenizer is None or prompt.text is None else tokenizer.decode(newest)
    return Prompt([*prompt.tokens[:kept], *newest], text, dropped_tokens=dropped)


def _newest_turns(chat: Chat, tokenizer: "Tokenizer", budget: int) -> Prompt:
    """Drops the fewest whole turns that bring it within `budget`. System text and the last turn stay."""
    whole = _render(chat, chat.messages, tokenizer)
    turn_starts = [index for index, message in enumerate(chat.messages) if message.role == "user"]
    if len(whole.tokens) <= budget or not turn_starts:
        return whole

    def since(start: int) -> Prompt:
        system = [message for message in chat.messages[:start] if message.role == "system"]
        return _render(chat, [*system, *chat.messages[start:]], tokenizer)

    first = bisect_left(turn_starts[:-1], True, key=lambda start: len(since(start).tokens) <= budget)
    return since(turn_starts[first])


def _render(chat: Chat, messages: Sequence[Message], tokenizer: "Tokenizer") -> Prompt:
    dropped = len(chat.messages) - len(messages)
    template = chat.template or tokenizer.template_for(tools=bool(chat.tools))
    if template is None or chat.transcript:
        text = transcript(chat, messages)
        stop = (f"\n{chat.user_name}:", f"\n{chat.assistant_name}:")
        return Prompt(tokenizer.encode(text), text, stop, dropped)
    text = apply_template(chat, messages, tokenizer, template)
    require_unicode(text, "messages")
    # The template writes the BOS if the model wants one.
    return Prompt(tokenizer.encode(text, add_bos=False), text, (), dropped)
