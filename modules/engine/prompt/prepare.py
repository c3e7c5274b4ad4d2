"""Turns a request's prompt into token ids that fit the context."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from halfbyte.loaders.tokenizer.infill import infill_tokens
from halfbyte.modules.engine.errors import PromptTooLong, RequestError
from halfbyte.modules.engine.pictures.placed import PromptPictures
from halfbyte.modules.engine.prompt import blind
from halfbyte.modules.engine.prompt.infill import infill_prompt
from halfbyte.modules.engine.prompt.pictures import Placeholders
from halfbyte.modules.engine.prompt.templates import lay_out
from halfbyte.modules.engine.reply.form import Form, Place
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
    form: Form | None = None  # of the reply to a chat
    place: Place = Place.START  # where that reply starts
    end_ids: frozenset[int] = frozenset()  # more tokens that end the reply
    warnings: tuple[str, ...] = ()
    pictures: PromptPictures | None = None  # `text` has only a marker for each


def render(
    request: Request,
    tokenizer: "Tokenizer | None",
    context_size: int,
    placeholders: Placeholders | None = None,
) -> Prompt:
    """The request's prompt, shortened as far as the request allows, which may not be enough.

    Without `placeholders`, the model cannot see.
    """
    source = request.prompt
    # The reply never takes more than half, so a large max_tokens cannot push a short prompt out.
    wanted = max(1, context_size // 4) if request.max_tokens is None else request.max_tokens
    budget = context_size - min(wanted, context_size // 2)
    if not isinstance(source, Chat | Infill | str):
        prompt = Prompt(source)
    elif tokenizer is None:
        raise RequestError("This engine has no tokenizer; send the prompt as token ids", "prompt")
    elif isinstance(source, Chat):
        if source.pictures and not placeholders:
            prompt = render(replace(request, prompt=blind.without_pictures(source)), tokenizer, context_size)
            return replace(prompt, warnings=(*prompt.warnings, blind.WARNING))
        source = _without_empty_ending(source)
        if not source.drop_old_turns:
            return _render(source, source.messages, tokenizer, placeholders)
        reply_tokens = min(request.max_tokens or context_size, max(1, context_size // 4))
        return _newest_turns(source, tokenizer, context_size - reply_tokens, placeholders)
    elif isinstance(source, Infill):
        return _infill(source, request, tokenizer, context_size, budget)
    else:
        prompt = Prompt(tokenizer.encode(source, request.add_bos) or _start_of_text(tokenizer), source)
    return _newest_tokens(prompt, tokenizer, budget) if request.truncate else prompt


def prepare(
    request: Request,
    tokenizer: "Tokenizer | None",
    vocab_size: int,
    context_size: int,
    placeholders: Placeholders | None = None,
) -> Prompt:
    prompt = render(request, tokenizer, context_size, placeholders)
    param = "messages" if isinstance(request.prompt, Chat) else "prompt"
    if not prompt.tokens:
        raise RequestError("The prompt is empty; send at least one token", param)
    require_token_ids(param, prompt.tokens, vocab_size)
    if len(prompt.tokens) + (request.max_tokens != 0) > context_size:
        raise PromptTooLong(len(prompt.tokens), context_size, param)
    return prompt


def check_pictures(request: Request, placeholders: Placeholders, context_size: int) -> None:
    """Refuses far too many pictures before all are decoded. The count of tokens is then only of those."""
    chat, tokens = request.prompt, 0
    assert isinstance(chat, Chat)
    if request.echo and request.logprobs is not None:
        raise RequestError("A prompt with pictures cannot be scored; drop echo or logprobs", "echo")
    for picture in () if chat.drop_old_turns else chat.pictures:
        if tokens > 2 * context_size:
            raise PromptTooLong(tokens, context_size, "messages")
        tokens += placeholders.token_count(picture)


def _infill(
    infill: Infill, request: Request, tokenizer: "Tokenizer", context_size: int, budget: int
) -> Prompt:
    if marks := infill_tokens(tokenizer):
        tokens, dropped = infill_prompt(infill, marks, tokenizer, budget, request.add_bos)
        cut = f"{dropped} tokens of other files and far text were left out to fit the context"
        return Prompt(tokens, tokenizer.decode(tokens), end_ids=marks.ends, warnings=(cut,) * bool(dropped))
    lack = "this model has no tokens for filling in the middle"
    if infill.required:
        raise RequestError(f"Infill is not possible: {lack}; use a code model", "prompt")
    prompt = render(replace(request, prompt=infill.prefix + infill.middle), tokenizer, context_size)
    return replace(prompt, warnings=(f"suffix was ignored: {lack}",))


def _start_of_text(tokenizer: "Tokenizer") -> list[int]:
    """What a document follows, for an empty prompt to a model that adds no BOS."""
    return sorted(tokenizer.eos_ids)[:1] if tokenizer.bos_id is None else [tokenizer.bos_id]


def _without_empty_ending(chat: Chat) -> Chat:
    """To continue a message that has not begun is to write it."""
    last = chat.messages[-1]
    if (
        chat.continue_last
        and len(chat.messages) > 1
        and not (last.content or last.reasoning or last.pictures)
    ):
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


def _newest_turns(
    chat: Chat, tokenizer: "Tokenizer", budget: int, placeholders: Placeholders | None
) -> Prompt:
    """Drops the fewest whole turns that bring it within `budget`. System text and the last turn stay."""
    whole = _render(chat, chat.messages, tokenizer, placeholders)
    turn_starts = [index for index, message in enumerate(chat.messages) if message.role == "user"]
    if len(whole.tokens) <= budget or not turn_starts:
        return whole

    def since(start: int) -> Prompt:
        system = [message for message in chat.messages[:start] if message.role == "system"]
        return _render(chat, [*system, *chat.messages[start:]], tokenizer, placeholders)

    first = bisect_left(turn_starts[:-1], True, key=lambda start: len(since(start).tokens) <= budget)
    return since(turn_starts[first])


def _render(
    chat: Chat, messages: Sequence[Message], tokenizer: "Tokenizer", placeholders: Placeholders | None
) -> Prompt:
    laid_out = lay_out(chat, messages, tokenizer, placeholders)
    require_unicode(laid_out.text, "messages")
    dialect = laid_out.dialect
    is_transcript = dialect.layout is None
    tokens = dialect.literal.encode(laid_out.text, add_bos=is_transcript)  # a template writes its own BOS
    pictures = None
    if placeholders and laid_out.pictures:
        tokens, pictures = placeholders.sight.place(tokens, laid_out.pictures)
    return Prompt(
        tokens,
        dialect.literal.show(laid_out.text),
        (f"\n{chat.user_name}:", f"\n{chat.assistant_name}:") if is_transcript else (),
        len(chat.messages) - len(messages),
        form=dialect.form,
        place=laid_out.place,
        warnings=laid_out.warnings,
        pictures=pictures,
    )
