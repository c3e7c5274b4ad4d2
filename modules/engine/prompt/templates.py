"""Lays a chat out as text: by a chat template, or as a transcript of named speakers."""

import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from halfbyte.loaders.tokenizer.jinja import variables_read
from halfbyte.loaders.tokenizer.time_limit import OutOfTime, time_limit
from halfbyte.modules.engine.errors import RequestError
from halfbyte.modules.engine.pictures.placed import Expansion
from halfbyte.modules.engine.prompt import history, thoughts, tools
from halfbyte.modules.engine.prompt.dialect import SWITCHES, Dialect, dialect_of, switched
from halfbyte.modules.engine.prompt.habits import PART_FIELDS
from halfbyte.modules.engine.prompt.pictures import Placeholders
from halfbyte.modules.engine.reply.form import Place
from halfbyte.modules.engine.request import Chat, Message

if TYPE_CHECKING:
    from halfbyte.loaders.tokenizer.tokenizer import Tokenizer

NEAREST_EFFORTS = {"minimal": "low", "xhigh": "high", "max": "high"}  # templates know three
# A request has fields for these, or they would put control tokens into the prompt.
OWN_VARIABLES = ("messages", "tools", "add_generation_prompt", "chat_template", "self")


@dataclass(frozen=True, slots=True)
class LaidOut:
    text: str  # with the users' spellings of control tokens hidden
    dialect: Dialect
    place: Place
    warnings: tuple[str, ...]
    pictures: Sequence[tuple[bytes, Expansion]] = ()  # one for each marker in the text


def lay_out(
    chat: Chat, messages: Sequence[Message], tokenizer: "Tokenizer", placeholders: Placeholders | None = None
) -> LaidOut:
    """Messages with pictures need `placeholders`."""
    given = messages
    if placeholders:  # this decodes new pictures, which is not the template's time
        messages = [placeholders.marked(each) for each in messages]
    template = None if chat.transcript else chat.template or tokenizer.template_for(tools=bool(chat.tools))
    try:
        with time_limit():
            dialect = dialect_of(tokenizer, template, bool(chat.tools))
            if placeholders and dialect.layout:
                dialect = replace(dialect, layout=dialect.layout.with_pictures(placeholders))
            kept = {role: dialect.tokens_kept(role, tokenizer) for role in {each.role for each in messages}}
            messages = [history.hidden(each, dialect.literal, kept[each.role]) for each in messages]
            if template is None:
                text, place = (
                    _transcript(chat, messages, dialect),
                    Place.TEXT if chat.continue_last else Place.START,
                )
            else:
                text, place = _by_template(chat, messages, dialect, template)
    except OutOfTime as error:
        raise RequestError(
            f"the model's chat template failed on these messages: {error}", "messages"
        ) from None
    pictures: Sequence[tuple[bytes, Expansion]] = ()
    if placeholders:
        text, pictures = placeholders.resolve(placeholders.spelled(text) if template is None else text, given)
    warnings = (*_unread(chat, dialect, template), *(placeholders.warnings if placeholders else ()))
    return LaidOut(text, dialect, place, warnings, pictures)


def _transcript(chat: Chat, messages: Sequence[Message], dialect: Dialect) -> str:
    hide = dialect.literal.hide
    names = {"user": hide(chat.user_name), "assistant": hide(chat.assistant_name)}
    plain = tools.with_results_spelled(tools.with_calls_spelled(messages, tools.hermes))
    lines = [
        f"{each.content}\n" if each.role == "system" else f"{names.get(each.role, each.role)}: {each.content}"
        for each in tools.with_tools_listed(
            plain, dialect.literal.hide_within(chat.tools), tools.HERMES_EXAMPLE
        )
    ]
    opens_turn = chat.add_generation_prompt and not chat.continue_last
    return "\n".join([*lines, f"{names['assistant']}:"] if opens_turn else lines)


def _by_template(chat: Chat, messages: list[Message], dialect: Dialect, template: str) -> tuple[str, Place]:
    form, offered = dialect.form, dialect.literal.hide_within(chat.tools)
    variables: dict[str, Any] = switched(chat.thinks)
    if chat.reasoning_effort not in (None, "none"):
        variables["reasoning_effort"] = NEAREST_EFFORTS.get(chat.reasoning_effort, chat.reasoning_effort)
    variables |= {name: value for name, value in chat.template_options.items() if name not in OWN_VARIABLES}
    variables = dialect.literal.hide_within(variables)

    def render(messages: Sequence[Message], prompt: bool) -> str:
        assert dialect.layout is not None
        return dialect.layout.render(messages, offered, prompt, variables)

    if not chat.continue_last:
        text = render(messages, chat.add_generation_prompt)
        if not chat.add_generation_prompt:
            return text, Place.START
        has_switch = not variables_read(template).isdisjoint(SWITCHES)
        return thoughts.opening(text, form, None if has_switch and chat.thinks else chat.thinks)
    *earlier, last = messages
    if earlier and (begun := thoughts.begun(last, form)):
        return thoughts.continued(render(earlier, True), begun, form)
    # Many templates trim a message. The reply must follow the text that the caller has.
    nonce = secrets.token_hex(8)
    text, found, _ = render(
        [*earlier, replace(last, content=last.content + nonce, tool_calls=())], False
    ).partition(nonce)
    if not found:
        raise RequestError(
            "The model's chat template does not show the last message, so it cannot be continued", "messages"
        )
    return text, Place.TEXT


def _unread(chat: Chat, dialect: Dialect, template: str | None) -> tuple[str, ...]:
    asks = chat.enable_thinking or chat.reasoning_effort not in (None, "none") or chat.template_options
    read = variables_read(template) if template and asks else frozenset()
    if dialect.layout and dialect.layout.habits.template.style.parts:
        read |= set(PART_FIELDS)
    names = [name for name in chat.template_options if name in OWN_VARIABLES or name not in read]
    names = [f"chat_template_kwargs.{name}" for name in names if name not in SWITCHES]
    if chat.reasoning_effort not in (None, "none") and "reasoning_effort" not in read:
        names.append("reasoning_effort")
    warnings = [f"{name} was ignored: the model's chat template does not read it" for name in names]
    if chat.enable_thinking and dialect.form.thought is None and read.isdisjoint(SWITCHES):
        warnings.append("Thinking was asked for, but the model's chat template knows none")
    return tuple(warnings)
