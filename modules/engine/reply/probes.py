"""Shows a template made-up replies, and cuts what it writes into atoms."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from halfbyte.loaders.tokenizer.literal import any_of
from halfbyte.modules.engine.reply.marks import (
    TAG,
    Atom,
    Mark,
    Slot,
    cut,
    shared_start,
    solid,
    without_space,
    without_start,
)
from halfbyte.modules.engine.request import Message, ToolCall

if TYPE_CHECKING:
    from halfbyte.loaders.tokenizer.tokenizer import Tokenizer

# Words that no template holds.
QUESTION, THOUGHT, TEXT, RESULT = "zqquestion", "zqthought", "zqtext", "zqresult"
NAMES, KEYS, IDS = ("zqfirst", "zqsecond"), ("zqkeya", "zqkeyb"), ("zqidaaaa1", "zqidbbbb2")
STRING, NUMBER = "zqvalue", 7319
OBJECT = {"zqinner": NUMBER}
_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": "string", "description": "One."} for key in KEYS},
    "required": [],
}
TOOLS = tuple(
    {"type": "function", "function": {"name": name, "description": "One.", "parameters": _PARAMETERS}}
    for name in NAMES
)
SLOTS: Mapping[str, Slot] = {
    **dict.fromkeys(NAMES, Slot.NAME),
    **dict.fromkeys(KEYS, Slot.KEY),
    **dict.fromkeys(IDS, Slot.ID),
    **dict.fromkeys((STRING, str(NUMBER)), Slot.VALUE),
}
ASKED = Message("user", QUESTION)

# Messages, whether a generation prompt follows, and whether to think. It gives "" if the template fails.
Render = Callable[[Sequence[Message], bool, bool | None], str]


def call(arguments: Mapping[str, Any] | None = None, index: int = 0) -> ToolCall:
    return ToolCall(
        IDS[index], NAMES[index], json.dumps({KEYS[0]: STRING} if arguments is None else arguments)
    )


def answer(text: str = "", *calls: ToolCall, thought: str = "") -> Message:
    return Message("assistant", text, calls, reasoning=thought)


def result(index: int = 0) -> Message:
    return Message("tool", f"{RESULT}{index}", tool_call_id=IDS[index], tool_name=NAMES[index])


class Probes:
    def __init__(self, render: Render, tokenizer: "Tokenizer", tokens: Mapping[str, int]) -> None:
        """`tokens` are the added ones that are no words."""
        self._render = render
        self._ends = {text for text, token in tokens.items() if token in tokenizer.eos_ids}
        self._ends.add(tokenizer.named_tokens.get("eos_token", ""))
        self._probed = re.compile(f"({any_of([THOUGHT, TEXT, *SLOTS])})")
        self._token = re.compile(f"({any_of(tokens)})")
        self._plain = re.compile(rf"{TAG}|\w+|\s+|.", re.DOTALL)
        self.prompts = [self._after_question([ASKED], True, switch) for switch in (True, None, False)]
        self.header = self._header()

    def atoms(self, text: str) -> Mark:
        atoms: list[Atom] = []
        for index, part in enumerate(self._probed.split(text)):
            if index % 2:
                atoms.append(SLOTS.get(part, part))
                continue
            for place, piece in enumerate(self._token.split(part)):
                atoms += [piece] if place % 2 else self._plain.findall(piece)
        return tuple(atoms)

    def reply(self, message: Message) -> Mark:
        """What the model would write for it, and what the template puts after that."""
        whole = self._after_question([ASKED, message], False, True)
        after_header = without_start(self.prompts[0], self.header)[:1]
        return without_space(cut(whole, shared_start(whole, self.header))[1], after_header)

    def until_end(self, mark: Mark) -> Mark:
        """What comes before a token that ends a generation."""
        return mark[: next((index for index, atom in enumerate(mark) if atom in self._ends), len(mark))]

    def _after_question(self, messages: Sequence[Message], prompt: bool, switch: bool | None) -> Mark:
        _, found, rest = self._render(messages, prompt, switch).rpartition(QUESTION)
        return self.atoms(rest) if found else ()

    def _header(self) -> Mark:
        """What every reply follows."""
        messages = (answer(TEXT), answer(TEXT, thought=THOUGHT))
        first, *others = (self._after_question([ASKED, each], False, True) for each in messages)
        # One template switches thinking off by a word at the end of the user's turn.
        prompts = [each for each in self.prompts if shared_start(each, self.prompts[0])]
        count = min(shared_start(first, each) for each in [first, *prompts, *filter(None, others)])
        # Another puts a system turn before its generation prompt.
        following, last = solid(first)[count : count + 1], solid(self.prompts[0])[-1:]
        if following == last and count + 1 < len(solid(self.prompts[0])):
            count += 1
        return cut(first, min(count, len(solid(first[: first.index(TEXT)])) if TEXT in first else count))[0]
