"""The form in which one model writes a reply."""

import enum
from dataclasses import dataclass

from halfbyte.modules.engine.reply.marks import Alphabet, Mark, spelled, stripped

THINK_TAGS = ("<think>", "</think>")  # stand for any model's marks, where a thought is shown in the text


class Place(enum.Enum):
    """Where a reply stands."""

    START = enum.auto()
    THOUGHT = enum.auto()
    ANSWER = enum.auto()  # after a thought, and before a text or a call
    TEXT = enum.auto()
    CALLS = enum.auto()


@dataclass(frozen=True, slots=True)
class Thought:
    opens: Mark
    closes: Mark

    @property
    def tags(self) -> tuple[str, str] | None:
        """The two marks, if each is one tag."""
        opens, closes = stripped(self.opens), stripped(self.closes)
        return (spelled(opens), spelled(closes)) if len(opens) == len(closes) == 1 else None


@dataclass(frozen=True, slots=True)
class Pair:
    """What stands around one argument's value. `before` holds its key."""

    before: Mark
    after: Mark


@dataclass(frozen=True, slots=True)
class Pairs:
    """Arguments that are written one by one, and not as a JSON object."""

    string: Pair
    other: Pair
    separator: Mark
    quote: str | None = None  # values are literals, whose strings have this at each end
    python: bool = False  # lists and objects may be written as Python's


@dataclass(frozen=True, slots=True)
class CallForm:
    """Calls are a head and arguments, any number of times a join and arguments, and an end.

    Each head and join holds a name. The first of each kind is the template's own.
    """

    heads: tuple[Mark, ...]  # where an answer starts
    heads_in_text: tuple[Mark, ...]
    joins: tuple[Mark, ...]
    ends: tuple[Mark, ...]
    pairs: Pairs | None  # None is JSON
    triggers: tuple[Mark, ...]  # starts of heads that can be nothing else
    triggers_in_text: tuple[Mark, ...]

    def example(self) -> str:
        pair = self.pairs and self.pairs.string
        arguments = f"{spelled(pair.before)}VALUE{spelled(pair.after)}" if pair else "OBJECT"
        return f"{spelled(self.heads[0])}{arguments}{spelled(self.ends[0])}".strip()


@dataclass(frozen=True, slots=True, eq=False)
class Form:
    alphabet: Alphabet
    thought: Thought | None = None
    text_opens: tuple[Mark, ...] = ()
    text_ends: tuple[Mark, ...] = ()
    calls: CallForm | None = None
    text_frame: tuple[str, str] = ("", "")  # what stands around a text that calls follow
