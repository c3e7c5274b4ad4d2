"""Ends a prompt before, inside or after the reply's thought, as the request wants."""

import re
from dataclasses import dataclass

from halfbyte.modules.engine.reply.form import THINK_TAGS, Form, Place, Thought
from halfbyte.modules.engine.reply.marks import Mark, spelled, stripped
from halfbyte.modules.engine.request import Message

TAIL = 400  # characters, more than any marks take


@dataclass(frozen=True, slots=True)
class Begun:
    """A reply that has a thought, and is to be continued."""

    thought: str
    text: str | None  # None while the thought is open
    verbatim: str | None = None  # all of it, where it holds the model's own tags


def opening(prompt: str, form: Form, thinks: bool | None) -> tuple[str, Place]:
    """A generation prompt, and where the reply starts. `thinks` is what the template has not seen to."""
    if (thought := form.thought) is None:
        return prompt, Place.START
    if _start_of_last(prompt, thought.opens, form) is not None:
        return (
            (prompt + spelled(thought.closes), Place.ANSWER) if thinks is False else (prompt, Place.THOUGHT)
        )
    if thinks and _is_empty(prompt, thought, form):
        return prompt[: _start_of_last(prompt, thought.closes, form)], Place.THOUGHT
    if any(_start_of_last(prompt, each, form) is not None for each in form.text_opens):
        return prompt, Place.TEXT
    return prompt, Place.ANSWER if _has_closed(prompt, thought, form) else Place.START


def begun(message: Message, form: Form) -> Begun | None:
    if form.thought is None:
        return None
    if message.reasoning:
        return Begun(message.reasoning, message.content or None)
    content, own_tags = message.content.lstrip(), form.thought.tags
    for tags in filter(None, (own_tags, THINK_TAGS)):
        if content.startswith(tags[0]) or (
            tags == own_tags and tags[1] in content and tags[0] not in content
        ):
            thought, closed, text = content.removeprefix(tags[0]).partition(tags[1])
            if tags == own_tags:
                return Begun(thought, text if closed else None, tags[0] + content.removeprefix(tags[0]))
            return Begun(thought.strip(), text.lstrip()) if closed else Begun(thought.lstrip(), None)
    return None


def continued(prompt: str, reply: Begun, form: Form) -> tuple[str, Place]:
    """The reply after a generation prompt, in place of any thought that the prompt opens itself."""
    thought = form.thought
    assert thought is not None
    for mark in (*form.text_opens, *[thought.closes] * _has_closed(prompt, thought, form), thought.opens):
        prompt = prompt[: _start_of_last(prompt, mark, form)]
    written = spelled(thought.opens) + reply.thought
    if reply.text is not None:
        written += spelled(thought.closes) + "".join(map(spelled, form.text_opens[:1])) + reply.text
    place = Place.THOUGHT if reply.text is None else Place.TEXT if reply.text.strip() else Place.ANSWER
    return prompt + (reply.verbatim or written), place


def _is_empty(prompt: str, thought: Thought, form: Form) -> bool:
    return _start_of_last(prompt, (*thought.opens, " ", *thought.closes), form) is not None


def _has_closed(prompt: str, thought: Thought, form: Form) -> bool:
    """A closing mark that is no tag of its own may be how every turn starts, as Harmony's is."""
    if thought.tags:
        return _start_of_last(prompt, thought.closes, form) is not None
    return _is_empty(prompt, thought, form)


def _start_of_last(prompt: str, mark: Mark, form: Form) -> int | None:
    """Where the mark starts, if the prompt ends with it."""
    ending = re.compile(rf"{form.alphabet.pattern(stripped(mark))}\s*\Z")
    found = ending.search(prompt, max(0, len(prompt) - TAIL))
    return found.start() if found else None
