"""Finds out what a chat template shows of a chat, and in what shape it wants one."""

import contextlib
import copy
import json
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import TYPE_CHECKING, Any

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.modules.engine.prompt import history
from halfbyte.modules.engine.prompt.history import Style
from halfbyte.modules.engine.prompt.pictures import Fields, Placeholders
from halfbyte.modules.engine.prompt.tools import Tool
from halfbyte.modules.engine.reply import probes
from halfbyte.modules.engine.reply.probes import ASKED, KEYS, NAMES, QUESTION, RESULT, STRING, TEXT, THOUGHT
from halfbyte.modules.engine.request import Message

if TYPE_CHECKING:
    from halfbyte.loaders.tokenizer.tokenizer import Tokenizer

# A translator's template takes its two languages from each part of a message.
PART_FIELDS = {"source_lang_code": "en", "target_lang_code": "en"}
ROLES_WITH_PARTS = ((), ("system", "user", "assistant", "tool"), ("user",))


@dataclass(frozen=True, slots=True)
class Template:
    """A template and the shape that it wants."""

    tokenizer: "Tokenizer"
    source: str
    style: Style = Style()  # noqa: RUF009
    placeholders: Placeholders | None = None  # of the pictures in the messages that it is given

    def render(
        self, messages: Sequence[Message], tools: Sequence[Tool], prompt: bool, variables: Mapping[str, Any]
    ) -> str:
        # One template reads the tools and the day from variables of its own.
        given: dict[str, Any] = {"datetime": time.strftime("%b %d %Y")}
        if self.style.functions:
            given["functions"] = json.dumps(
                [each["function"] for each in tools], indent=2, ensure_ascii=False
            )
        if tools or self.style.empty_tools:
            given["tools"] = list(tools)
        parts = {key: variables.get(key, usual) for key, usual in PART_FIELDS.items()}

        def render(fields: list[Fields]) -> str:
            return self.tokenizer.render_chat(
                fields,
                add_generation_prompt=prompt,
                chat_template=self.source,
                **copy.deepcopy({**given, **variables}),
            )

        fields = [history.fields(each, self.style, parts) for each in messages]
        return self.placeholders.render(render, fields) if self.placeholders else render(fields)


@dataclass(frozen=True, slots=True)
class Habits:
    template: Template
    are_known: bool = True  # false for a template that takes none of the made-up chats
    shows_system: bool = True
    always_shows_system: bool = True  # and not only when the user has the last word
    shows_late_system: bool = True  # where it stands
    lists_tools: bool = True
    shows_calls: bool = True
    shows_results: bool = True
    short_ids: bool = False
    several_calls: bool = True  # in one turn
    text_with_calls: bool = True
    all_with_calls: bool = True  # it takes a thought and a text together beside them


def habits_of(tokenizer: "Tokenizer", source: str, with_tools: bool) -> Habits:
    tools = probes.TOOLS if with_tools else ()

    def shown(template: Template, *messages: Message, short_ids: bool = False) -> str:
        with contextlib.suppress(HalfbyteError):
            linked = history.linked(messages, named_ids=template.style.named_ids, short_ids=short_ids)
            return template.render(linked, tools, True, {})
        return ""

    def shows_text(template: Template) -> bool:
        text = shown(template, ASKED, probes.answer(TEXT), Message("user", RESULT))
        return RESULT in text and f"'{RESULT}'" not in text

    def shows_call(template: Template) -> bool:
        call = shown(template, ASKED, probes.answer("", probes.call()), *results).partition(QUESTION)[2]
        return NAMES[0] in call and STRING in call and f"{{'{KEYS[0]}'" not in call

    plain = Template(tokenizer, source)
    shapes = [Style(roles, *rest) for roles in ROLES_WITH_PARTS for rest in product((False, True), repeat=3)]
    found = next(filter(shows_text, (replace(plain, style=each) for each in shapes)), None)
    if found is None:
        knows = "tools" in source
        return Habits(plain, are_known=False, lists_tools=knows, shows_calls=knows, shows_results=knows)
    template, results = found, [probes.result()]
    # One that prints any role as it is does not know that one.
    shows_results = "tool" in source and RESULT in shown(template, ASKED, probes.answer(TEXT), *results)
    shapes = [
        replace(template.style, named_ids=named, null_content=null, string_arguments=string)
        for named, null, string in product((False, True), repeat=3)
    ]
    calling = next(filter(shows_call, (replace(plain, style=each) for each in shapes)), None)
    template = calling or template

    def after(*turn: Message) -> str:
        return shown(template, ASKED, *turn).partition(QUESTION)[2]

    called = probes.answer("", probes.call())
    both = after(
        probes.answer("", probes.call(), probes.call({KEYS[0]: TEXT}, 1)), *results, probes.result(1)
    )
    system, late = Message("system", THOUGHT), Message("system", STRING)
    return Habits(
        template,
        shows_system=THOUGHT in shown(template, system, ASKED),
        always_shows_system=THOUGHT in shown(template, system, ASKED, probes.answer(TEXT)),
        shows_late_system=STRING
        in after(probes.answer(TEXT), late, Message("user", RESULT)).partition(TEXT)[2],
        lists_tools=NAMES[1] in shown(template, ASKED),
        shows_calls=calling is not None,
        shows_results=RESULT in after(called, *results) if calling else shows_results,
        short_ids=not after(probes.answer("", replace(probes.call(), id="call_a_long_one")), *results),
        several_calls=all(each in both for each in (STRING, TEXT, f"{RESULT}0", f"{RESULT}1")),
        text_with_calls=all(
            each in after(replace(called, content=TEXT), *results) for each in (TEXT, STRING)
        ),
        all_with_calls=bool(after(replace(called, content=TEXT, reasoning=THOUGHT), *results)),
    )
