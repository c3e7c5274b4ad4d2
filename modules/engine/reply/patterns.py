"""A form's marks as regular expressions, which can also tell that a text may yet become one."""

import enum
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache

import regex

from halfbyte.modules.engine.reply.form import Form, Pair, Place
from halfbyte.modules.engine.reply.marks import SPACE, Alphabet, Mark, is_space, is_word, stripped

REMEMBERED_FORMS = 16
LOOSE_OPENS, LOOSE_CLOSES = "<tool_call>", "</tool_call>"  # many models write these whatever they were taught
BARE_OPENS = rf'{SPACE}\{{{SPACE}"(?:name|arguments|parameters|type|id)"'  # other JSON is text, and streams

Pattern = regex.Pattern[str]


class Meaning(enum.Enum):
    THOUGHT_OPENS = enum.auto()
    THOUGHT_CLOSES = enum.auto()
    TEXT_OPENS = enum.auto()
    CALL_OPENS = enum.auto()


@dataclass(frozen=True, slots=True)
class Lookout:
    """The marks that may come in one place."""

    meanings: dict[Meaning, Pattern]  # each acts as soon as it is whole
    text_ends: Pattern | None  # these may be the start of another
    any: Pattern | None


@dataclass(frozen=True, slots=True)
class PairPatterns:
    before: Pattern
    after: Pattern


class Patterns:
    def __init__(self, form: Form) -> None:
        self._alphabet: Alphabet = form.alphabet
        thought, calls = form.thought, form.calls
        ends = [self._opening(each, strict=True) for each in form.text_ends]
        between = {
            Meaning.THOUGHT_OPENS: [self._opening(thought.opens)] if thought else [],
            Meaning.TEXT_OPENS: [*map(self._opening, form.text_opens)],
        }
        in_text: dict[Meaning, list[str]] = {}
        if calls:
            loose = self._opening((LOOSE_OPENS,))
            in_text[Meaning.CALL_OPENS] = [
                *map(self._opening, calls.triggers_in_text + calls.heads_in_text),
                loose,
            ]
            first = [*map(self._opening, calls.triggers + calls.heads), BARE_OPENS]
            between[Meaning.CALL_OPENS] = first + in_text[Meaning.CALL_OPENS]
        closes = {Meaning.THOUGHT_CLOSES: [self._opening(thought.closes)] if thought else []}
        self.lookouts = dict.fromkeys((Place.START, Place.ANSWER), _lookout(between, ends))
        self.lookouts |= {Place.TEXT: _lookout(in_text, ends), Place.THOUGHT: _lookout(closes, [])}
        # A model may open a thought that its prompt has opened.
        self.empty_thought = _lookout(closes | {Meaning.THOUGHT_OPENS: between[Meaning.THOUGHT_OPENS]}, [])
        if not calls:
            return
        self.heads, self.joins, self.ends = (
            [regex.compile(SPACE + self._alphabet.pattern(each)) for each in own]
            for own in (calls.heads + calls.heads_in_text, calls.joins, calls.ends)
        )
        self.next_call = _any(in_text[Meaning.CALL_OPENS])
        self.triggers = _any(
            self._opening(each, strict=True) for each in calls.triggers + calls.triggers_in_text
        )
        self.loose_opens = regex.compile(rf"[\s;]*(?:{self._alphabet.pattern((LOOSE_OPENS,))}\s*)?")
        self.loose_closes = regex.compile(rf"\s*(?:{self._alphabet.pattern((LOOSE_CLOSES,))})?")
        if pairs := calls.pairs:
            self.string, self.other = (
                self._pair(each, pairs.separator) for each in (pairs.string, pairs.other)
            )

    def _opening(self, mark: Mark, *, strict: bool = False) -> str:
        """It takes the whitespace before it. A last word is whole only once whitespace follows."""
        own = stripped(mark)
        needs_space = is_space(mark[-1]) and is_word(own[-1])
        return SPACE + self._alphabet.pattern(own, strict=strict) + r"\s" * needs_space

    def _pair(self, pair: Pair, separator: Mark) -> PairPatterns:
        """Whitespace next to a value is the value's, but for what the template itself puts there."""
        pattern = self._alphabet.pattern
        first, last = (
            regex.escape(str(own[0])) if own and is_space(own[0]) else ""
            for own in (pair.before[::-1], pair.after)
        )
        gap = f"{SPACE}(?:{pattern(stripped(separator))}{SPACE})?"
        before = f"{gap}{pattern(stripped(pair.before))}(?:{first})?"
        return PairPatterns(
            regex.compile(before), regex.compile(f"(?:{last})?{pattern(stripped(pair.after))}")
        )


@lru_cache(REMEMBERED_FORMS)
def patterns_of(form: Form) -> Patterns:
    return Patterns(form)


def _any(patterns: Iterable[str]) -> Pattern | None:
    either = "|".join(dict.fromkeys(patterns))
    return regex.compile(either) if either else None


def _lookout(marks: dict[Meaning, list[str]], text_ends: list[str]) -> Lookout:
    meanings = {meaning: pattern for meaning, own in marks.items() if (pattern := _any(own))}
    return Lookout(
        meanings, _any(text_ends), _any([*(one for own in marks.values() for one in own), *text_ends])
    )
