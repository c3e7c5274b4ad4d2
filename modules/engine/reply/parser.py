"""Splits a reply into its thought, its text and its calls as it streams.

It decides letter by letter, so how the reply is cut into pieces changes nothing.
"""

from collections import deque
from dataclasses import dataclass

from halfbyte.modules.engine.reply.calls import CallReader
from halfbyte.modules.engine.reply.form import THINK_TAGS, Form, Place
from halfbyte.modules.engine.reply.patterns import Meaning, patterns_of
from halfbyte.modules.engine.request import Chat, ToolCall


@dataclass(slots=True)
class Parts:
    reasoning: str = ""
    text: str = ""

    def __add__(self, more: "Parts") -> "Parts":
        return Parts(self.reasoning + more.reasoning, self.text + more.text)


class Parser:
    def __init__(self, form: Form, place: Place, chat: Chat, hidden_ids: frozenset[int]) -> None:
        """The tokens in `hidden_ids` show nowhere, even where they are no part of a mark."""
        self.place = place
        self.call_text = ""  # all since a call may have begun
        self.calls: list[ToolCall] = []
        self.cut_short = False  # a required call ended before its arguments did
        self._schemas, self._choice = chat.parameters, chat.tool_choice
        self.reader = CallReader(form, self._schemas) if form.calls else None
        self._patterns = patterns_of(form)
        stand_ins = form.alphabet.stand_ins
        self._shown = form.alphabet.spellings | {
            ord(stand_ins[each]): "" for each in hidden_ids & stand_ins.keys()
        }
        self._inline = chat.inline_reasoning
        self._tags = (form.thought and not chat.think_tags and form.thought.tags) or THINK_TAGS
        self._thought_is_empty = not chat.continue_last
        self._owed = ""  # a tag that the prompt has in the reply's place
        if place is Place.THOUGHT and chat.think_tags and not chat.continue_last:
            self._owed = f"{THINK_TAGS[0]}\n"
        self._held = ""  # what may become a mark
        self._parts = Parts()

    def add(self, text: str) -> Parts:
        self._read(deque(text))
        return self._take()

    def finish(self, ended: bool) -> Parts:
        """The rest. `ended` tells that the model itself ended the reply. Now `calls` is filled."""
        while self._held:
            self._read(self._give_up())
        if self.reader and self.call_text:
            text, calls = self.reader.read(self.call_text, ended)
            if self._choice.required and not calls and (call := self.reader.unfinished(self.call_text)):
                text, calls, self.cut_short = "", [call], True
            self.calls = calls if self._choice.parallel else calls[:1]
            self._parts.text += text
            self.call_text = ""
        return self._take()

    def _take(self) -> Parts:
        parts, self._parts = self._parts, Parts()
        return Parts(parts.reasoning.translate(self._shown), parts.text.translate(self._shown))

    def _read(self, letters: deque[str]) -> None:
        while letters:
            if self.place is Place.CALLS:
                self.call_text += "".join(letters)
                return
            self._held += letters.popleft()
            is_fresh = self.place is Place.THOUGHT and self._thought_is_empty
            lookout = self._patterns.empty_thought if is_fresh else self._patterns.lookouts[self.place]
            found = lookout.any and lookout.any.fullmatch(self._held, partial=True)
            if not found:
                letters.extendleft(reversed(self._give_up()))
                continue
            for meaning, pattern in () if found.partial else lookout.meanings.items():
                whole = pattern.fullmatch(self._held)
                if whole and ((name := whole.groupdict().get("name")) is None or name in self._schemas):
                    self._act(meaning)
                    break

    def _give_up(self) -> deque[str]:
        """What is held will become no mark that acts at once. Gives the letters to read again."""
        held, self._held = self._held, ""
        ends = self._patterns.lookouts[self.place].text_ends
        if ends and (end := ends.match(held)):
            self.place = Place.ANSWER
            return deque(held[end.end() :])
        if self._choice.required and self.place is not Place.THOUGHT and not held[0].isspace():
            self.place = Place.CALLS
            return deque(held)
        self._pass_on(held[0])
        return deque(held[1:])

    def _pass_on(self, letter: str) -> None:
        self._thought_is_empty &= letter.isspace()
        if self.place is Place.THOUGHT and self._inline:
            self._parts.text += self._owed + letter
            self._owed = ""
        elif self.place is Place.THOUGHT:
            self._parts.reasoning += "" if self._thought_is_empty else letter
        elif not letter.isspace():
            self._parts.text += letter
            self.place = self.place if self._shown.get(ord(letter)) == "" else Place.TEXT
        elif self.place is not Place.ANSWER or self._inline:
            self._parts.text += letter

    def _act(self, meaning: Meaning) -> None:
        held, self._held = self._held, ""
        if meaning is Meaning.CALL_OPENS:
            follows_thought = self.place is Place.ANSWER and not self._inline
            self.place, self.call_text = Place.CALLS, held.lstrip() if follows_thought else held
        elif meaning is Meaning.TEXT_OPENS:
            self.place = Place.TEXT
        else:
            closes = meaning is Meaning.THOUGHT_CLOSES
            self.place, self._thought_is_empty = Place.ANSWER if closes else Place.THOUGHT, True
            if self._inline:
                space = held.removesuffix(held.lstrip())
                self._parts.text += self._owed * closes + space + self._tags[closes]
                self._owed = ""
