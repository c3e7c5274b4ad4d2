"""All that is learned from one chat template, once."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING

from halfbyte.loaders.tokenizer.literal import Literal
from halfbyte.modules.engine.errors import RequestError
from halfbyte.modules.engine.prompt import tools
from halfbyte.modules.engine.prompt.habits import habits_of
from halfbyte.modules.engine.prompt.layout import Layout
from halfbyte.modules.engine.reply import probes
from halfbyte.modules.engine.reply.form import Form
from halfbyte.modules.engine.reply.learning import learn
from halfbyte.modules.engine.request import Message

if TYPE_CHECKING:
    from halfbyte.loaders.tokenizer.tokenizer import Tokenizer

REMEMBERED_DIALECTS = 16
SWITCHES = ("enable_thinking", "thinking")  # the variables that templates read


@dataclass(frozen=True, slots=True)
class Dialect:
    literal: Literal
    form: Form
    layout: Layout | None  # None for a transcript

    def tokens_kept(self, role: str, tokenizer: "Tokenizer") -> frozenset[str]:
        """The marks that stay tokens in a message: past replies hold them, and system texts teach them."""
        if role not in ("assistant", "system"):
            return frozenset()
        kept = {text for text, token in self.form.alphabet.ids.items() if token not in tokenizer.special_ids}
        thought = self.form.thought
        return frozenset(kept.union((thought and role == "assistant" and thought.tags) or ()))


def switched(thinking: bool | None) -> dict[str, bool]:
    return {} if thinking is None else dict.fromkeys(SWITCHES, thinking)


@lru_cache(REMEMBERED_DIALECTS)
def literal_of(tokenizer: "Tokenizer") -> Literal:
    """For text that no template lays out."""
    return Literal(tokenizer)


@lru_cache(REMEMBERED_DIALECTS)
def dialect_of(tokenizer: "Tokenizer", template: str | None, with_tools: bool) -> Dialect:
    if template is None:
        return Dialect(literal_of(tokenizer), learn(_transcribed, tokenizer, "", with_calls=with_tools), None)

    def knows(tag: str) -> bool:
        return tag in template or tokenizer.backend.token_to_id(tag) is not None

    def render(messages: Sequence[Message], prompt: bool, thinking: bool | None) -> str:
        with contextlib.suppress(RequestError):
            return layout.render(messages, probes.TOOLS if with_tools else (), prompt, switched(thinking))
        return ""

    layout = Layout(habits_of(tokenizer, template, with_tools), tools.spelling_for(knows))
    form = learn(render, tokenizer, template, with_calls=with_tools or layout.habits.shows_calls)
    if with_tools and form.calls is None and layout.habits.are_known:  # then it is asked for Hermes' form
        habits = replace(layout.habits, shows_calls=False, shows_results=False, lists_tools=False)
        layout = Layout(habits, tools.hermes)
        form = learn(render, tokenizer, template, with_calls=True)
    if with_tools and form.calls is None:
        form = dialect_of(tokenizer, None, True).form
    layout = replace(layout, form=form)  # past calls are laid out even where no new ones may come
    literal = Literal(tokenizer, " ".join([template, *form.alphabet.ids]))
    return Dialect(literal, form if with_tools else replace(form, calls=None), layout)


def _transcribed(messages: Sequence[Message], prompt: bool, thinking: bool | None) -> str:
    return "\n".join(each.content for each in tools.with_calls_spelled(messages, tools.hermes))
