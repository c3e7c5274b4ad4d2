"""Marks: what a model writes around a thought, a text or a call. A mark is a row of atoms and slots."""

import enum
import re
from collections.abc import Iterable, Mapping
from itertools import pairwise

from halfbyte.loaders.tokenizer.literal import any_of


class Slot(enum.Enum):
    """What differs from call to call. Each value is a pattern."""

    NAME = r"""(?P<name>[^\s<>"'(){}\[\],\ud800-\udfff]{1,128})"""
    KEY = r"""(?P<key>(?!/)[^\n<>"=:,(){}\ud800-\udfff]{1,256})"""
    ID = r"[A-Za-z0-9_.:-]{1,64}"
    NUMBER = r"[0-9]{1,4}"
    WORD = r"[a-z]{1,16}"
    VALUE = "value"  # only while a form is learned


Atom = str | Slot  # an added token, a tag, a word, a run of whitespace or one other character
Mark = tuple[Atom, ...]

TAG = r"""</?[^<>\s"=]+>|\[/?[A-Z_]{3,}\]"""
ENCLOSED_KEY = r"""(?P<key>(?!/)[^\n<>"\ud800-\udfff]{1,256})"""  # in a tag, it may hold any other sign
SPACE = r"\s{0,24}"
FIRST_STAND_IN = 0xD800


def is_space(atom: Atom) -> bool:
    return isinstance(atom, str) and atom.isspace()


def is_word(atom: Atom) -> bool:
    return isinstance(atom, str) and re.fullmatch(r"\w+", atom) is not None


def is_tag(atom: Atom) -> bool:
    return isinstance(atom, str) and len(atom) > 2 and not (atom.isspace() or is_word(atom))


def solid(mark: Mark) -> Mark:
    return tuple(atom for atom in mark if not is_space(atom))


def spelled(mark: Mark, name: str = "NAME", key: str = "KEY") -> str:
    values = {Slot.NAME: name, Slot.KEY: key, Slot.ID: "call00001", Slot.NUMBER: "0", Slot.WORD: "number"}
    return "".join(atom if isinstance(atom, str) else values[atom] for atom in mark)


def shared_start(first: Mark, second: Mark) -> int:
    """How many atoms other than whitespace they start with alike."""
    pairs = list(zip(solid(first), solid(second), strict=False))
    return next((index for index, (one, other) in enumerate(pairs) if one != other), len(pairs))


def starts_with(mark: Mark, start: Mark) -> bool:
    return shared_start(mark, start) == len(solid(start))


def cut(mark: Mark, count: int) -> tuple[Mark, Mark]:
    """Parts it after so many atoms other than whitespace."""
    ends = [0, *(index + 1 for index, atom in enumerate(mark) if not is_space(atom))]
    return mark[: ends[count]], mark[ends[count] :]


def without_start(mark: Mark, start: Mark) -> Mark:
    return cut(mark, len(solid(start)))[1] if starts_with(mark, start) else mark


def without_end(mark: Mark, end: Mark) -> Mark:
    return without_start(mark[::-1], end[::-1])[::-1]


def without_space(mark: Mark, space: Mark) -> Mark:
    """Without as much whitespace at its start as `space` ends with, which stands before it."""
    if not (mark and space and is_space(mark[0]) and is_space(space[-1])):
        return mark
    rest = str(mark[0]).removeprefix(str(space[-1]))
    return (rest, *mark[1:]) if rest else mark[1:]


def stripped(mark: Mark) -> Mark:
    places = [index for index, atom in enumerate(mark) if not is_space(atom)]
    return mark[places[0] : places[-1] + 1] if places else ()


def distinct(marks: Iterable[Mark]) -> tuple[Mark, ...]:
    firsts: dict[Mark, Mark] = {}
    for mark in marks:
        firsts.setdefault(solid(mark), mark)
    return tuple(firsts.values())


class Alphabet:
    """The added tokens that marks are made of.

    A parser sees each as one lone surrogate, which no text can hold. So it tells a token from its spelling.
    """

    def __init__(self, ids: Mapping[str, int]) -> None:
        self.ids = dict(ids)  # by spelling
        self._letters = {spelling: chr(FIRST_STAND_IN + index) for index, spelling in enumerate(ids)}
        self.stand_ins = {ids[spelling]: letter for spelling, letter in self._letters.items()}
        self.spellings = {ord(letter): spelling for spelling, letter in self._letters.items()}  # to translate
        self._spelling = re.compile(f"({any_of(ids)})")

    def split(self, text: str) -> list[str]:
        """Text and tokens' spellings in turn."""
        return self._spelling.split(text.translate(self.spellings))

    def pattern(self, mark: Mark, *, strict: bool = False) -> str:
        """Whitespace may differ. Unless `strict`, a token may be spelled out in ordinary ones."""
        parts = []
        for before, atom in pairwise(("", *mark)):
            if is_space(atom):
                parts.append(SPACE)
            elif isinstance(atom, Slot):
                parts.append(ENCLOSED_KEY if atom is Slot.KEY and before else atom.value)
            else:
                letter = self._letters.get(atom)
                gap = SPACE if may_have_space(before, atom) else ""
                if letter is None:
                    parts.append(gap + re.escape(atom))
                else:
                    parts.append(gap + (letter if strict else f"(?:{letter}|{re.escape(atom)})"))
        return "".join(parts)


def may_have_space(before: Atom, after: Atom) -> bool:
    """Whether a model may put whitespace between two atoms that the template writes with none."""
    if isinstance(before, Slot) or isinstance(after, Slot) or not before.strip() or after.isspace():
        return False
    if is_tag(before) and is_tag(after):
        return True
    return before in ("{", "[", ",", ";", ":", "}", "]") and after in ('"', "{", "}", "]")
