"""Lays any chat out by a template: what the template would refuse or lose is rearranged first."""

import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.modules.engine.errors import RequestError
from halfbyte.modules.engine.prompt import history
from halfbyte.modules.engine.prompt import tools as tool_texts
from halfbyte.modules.engine.prompt.habits import Habits
from halfbyte.modules.engine.prompt.pictures import Placeholders
from halfbyte.modules.engine.prompt.tools import HERMES_EXAMPLE, Spelling, Tool
from halfbyte.modules.engine.reply.form import Form
from halfbyte.modules.engine.reply.marks import spelled
from halfbyte.modules.engine.request import Message


@dataclass(frozen=True, slots=True)
class Layout:
    habits: Habits
    spelling: Spelling  # of calls that the template does not show
    form: Form | None = None  # once it is learned

    def with_pictures(self, placeholders: Placeholders) -> "Layout":
        template = replace(self.habits.template, placeholders=placeholders)
        return replace(self, habits=replace(self.habits, template=template))

    def render(
        self, messages: Sequence[Message], tools: Sequence[Tool], prompt: bool, variables: Mapping[str, Any]
    ) -> str:
        habits, failures = self.habits, []
        nonce = f"n{secrets.token_hex(8)}x"
        if not habits.shows_late_system:
            messages = history.one_opening_system(messages)
        messages, texts = self._with_calls_fitted(list(messages), nonce)
        for offered, listed in self._offers(messages, tools):
            for arranged in self._arrangements(listed):
                try:
                    text = habits.template.render(arranged, offered, prompt, variables)
                except HalfbyteError as error:
                    failures.append(error)
                else:
                    return self._with_texts(text, nonce, texts) if texts else text
        raise RequestError(str(failures[0]), "messages") from failures[0]

    def _with_calls_fitted(self, messages: list[Message], nonce: str) -> tuple[list[Message], list[str]]:
        """Also gives the texts that the template would lose. `nonce` and a number mark their calls."""
        habits, texts = self.habits, list[str]()
        named_ids = habits.template.style.named_ids
        messages = history.linked(messages, named_ids=named_ids, short_ids=habits.short_ids and not named_ids)
        if not habits.shows_calls:
            messages = tool_texts.with_calls_spelled(messages, self.spelling)
        elif not habits.several_calls:
            messages = list(history.one_call_a_turn(messages))
        if not habits.shows_results:
            messages = tool_texts.with_results_spelled(messages)
        for place, each in enumerate(messages):
            if not (each.tool_calls and each.content.strip()):
                continue
            if not habits.text_with_calls and self.form and self.form.calls:
                first, *others = each.tool_calls
                marked = replace(first, name=f"{nonce}{len(texts)}x{first.name}")
                messages[place] = replace(each, content="", tool_calls=(marked, *others))
                texts.append(each.content)
            elif each.reasoning and not habits.all_with_calls:
                messages[place] = replace(each, content="", reasoning=f"{each.reasoning}\n\n{each.content}")
        return messages, texts

    def _with_texts(self, text: str, nonce: str, texts: list[str]) -> str:
        assert self.form and self.form.calls
        head = spelled(tuple(takewhile(lambda atom: isinstance(atom, str), self.form.calls.heads[0])))
        opens, ends = self.form.text_frame
        ends = ends or ("" if head[:1] in ("[", "\n") else "\n")
        pieces, placed = re.split(rf"{nonce}(\d+)x", text), set()
        for place in range(1, len(pieces), 2):
            number, before = int(pieces[place]), pieces[place - 1]
            if number not in placed:
                start = before.rfind(head) if head in before else len(before)
                pieces[place - 1] = before[:start] + opens + texts[number] + ends + before[start:]
            placed.add(number)
            pieces[place] = ""
        return "".join(pieces)

    def _offers(
        self, messages: list[Message], tools: Sequence[Tool]
    ) -> Iterator[tuple[Sequence[Tool], list[Message]]]:
        """The tools to give the template, each time with the messages to go with them."""
        if self.habits.lists_tools and tools:
            yield [*map(tool_texts.completed, tools)], messages
            yield [*map(tool_texts.simplified, tools)], messages
        is_hermes = not self.habits.shows_calls and self.spelling is tool_texts.hermes
        calls = self.form and self.form.calls
        example = calls.example() if calls and not is_hermes else HERMES_EXAMPLE
        listed = tool_texts.with_tools_listed(messages, tools, example)
        yield (), listed
        if any(each.tool_calls or each.role == "tool" for each in messages):
            yield (), tool_texts.with_results_spelled(tool_texts.with_calls_spelled(listed, self.spelling))

    def _arrangements(self, messages: list[Message]) -> Iterator[list[Message]]:
        if not self.habits.shows_late_system and any(each.role == "system" for each in messages[1:]):
            messages = history.alternating(history.system_as_user(messages, 1))
        shows_system = (
            self.habits.shows_system if messages[-1].role == "user" else self.habits.always_shows_system
        )
        if messages[0].role == "system" and not shows_system:
            messages = history.alternating(history.system_as_user(messages))
        tried = []
        joined = history.alternating(messages)
        no_system = history.alternating(history.system_as_user(messages))
        for arranged in (messages, joined, history.answered(joined), history.answered(no_system)):
            if arranged not in tried:
                tried.append(arranged)
                yield arranged
