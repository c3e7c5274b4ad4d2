"""Lays a chat out as text: by a chat template, or as a transcript of named speakers."""

import contextlib
import json
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from types import FrameType
from typing import TYPE_CHECKING, Any

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.modules.engine.errors import RequestError
from halfbyte.modules.engine.prompt.tools import spell_out_tools, template_fields
from halfbyte.modules.engine.request import Chat, Message

if TYPE_CHECKING:
    from halfbyte.loaders.tokenizer.tokenizer import Tokenizer

TEMPLATE_SECONDS = 5.0  # of processor time
PROBE = "7f3a9c1e"


def transcript(chat: Chat, messages: Sequence[Message]) -> str:
    names = {"user": chat.user_name, "assistant": chat.assistant_name}
    lines = [
        f"{each.content}\n" if each.role == "system" else f"{names.get(each.role, each.role)}: {each.content}"
        for each in spell_out_tools(messages, chat.tools)
    ]
    return "\n".join(lines if chat.continue_last else [*lines, f"{chat.assistant_name}:"])


def apply_template(chat: Chat, messages: Sequence[Message], tokenizer: "Tokenizer", template: str) -> str:
    """The chat as its template lays it out.

    A template may refuse a greeting or a system message, or drop the latter; then they are rearranged.
    """
    options: dict[str, Any] = {"chat_template": template}
    if chat.enable_thinking is not None:
        options["enable_thinking"] = chat.enable_thinking
    if "tools" not in template and (chat.tools or "tool_calls" not in template):
        messages = spell_out_tools(messages, chat.tools)
    elif chat.tools:
        options["tools"] = json.loads(json.dumps(chat.tools))

    failures = []
    with _time_limit():
        for arranged in (messages, _alternating(messages), _alternating(_without_system(messages))):
            try:
                text = _render(arranged, tokenizer, chat.continue_last, options)
                if _shows_system(arranged, text, tokenizer, options):
                    return text
            except HalfbyteError as error:
                failures.append(error)
                if isinstance(error.__cause__, TimeoutError):
                    break
    raise RequestError(str(failures[0]), "messages") from failures[0]


def _render(
    messages: Sequence[Message], tokenizer: "Tokenizer", continue_last: bool, options: dict[str, Any]
) -> str:
    fields = [template_fields(each) for each in messages]
    if not continue_last:
        return tokenizer.render_chat(fields, **options)
    text = tokenizer.render_chat(fields, add_generation_prompt=False, continue_final_message=True, **options)
    # Many templates trim a message. The reply must follow the text that the caller has.
    content = messages[-1].content
    return text.rstrip() + content[len(content.rstrip()) :]


def _shows_system(
    messages: Sequence[Message], text: str, tokenizer: "Tokenizer", options: dict[str, Any]
) -> bool:
    """A template may also edit the system text, such as to take a switch out of it. A probe tells which."""
    unseen = [each.role == "system" and each.content.strip() not in text for each in messages]
    if not any(unseen):
        return True
    probes = {index: f"{PROBE}{index}x" for index, missing in enumerate(unseen) if missing}
    probed = [replace(each, content=probes.get(index, each.content)) for index, each in enumerate(messages)]
    probed_text = _render(probed, tokenizer, False, options)
    return all(probe in probed_text for probe in probes.values())


def _without_system(messages: Sequence[Message]) -> list[Message]:
    return [replace(each, role="user") if each.role == "system" else each for each in messages]


def _alternating(messages: Sequence[Message]) -> list[Message]:
    """Joins neighbours of one role, and has the user speak before the assistant."""
    joined = []
    for role, group in groupby(messages, lambda each: each.role):
        run = list(group)
        if role == "tool" or any(each.tool_calls for each in run):
            joined += run
        else:
            joined.append(Message(role, "\n\n".join(each.content for each in run)))
    first = int(joined[0].role == "system")
    if joined[first:] and joined[first].role == "assistant":
        joined.insert(first, Message("user", ""))
    return joined


@contextlib.contextmanager
def _time_limit() -> Iterator[None]:
    """Jinja's sandbox bounds one loop but not loops within loops, so a template's lines are traced."""
    deadline = 0.0  # from the template's first line, since importing Jinja may come before it

    def trace(frame: FrameType, event: str, argument: object) -> Any:
        nonlocal deadline
        if frame.f_code.co_filename != "<template>":
            return None
        deadline = deadline or time.thread_time() + TEMPLATE_SECONDS
        if time.thread_time() > deadline:
            raise TimeoutError(f"it ran for over {TEMPLATE_SECONDS:g} seconds")
        return trace

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(previous)
