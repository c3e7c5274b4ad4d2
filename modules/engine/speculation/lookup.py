"""Prompt lookup: guesses that a text goes on as it did before."""

from itertools import cycle, islice
from typing import NamedTuple

from halfbyte.modules.engine.cache.sequence import Sequence
from halfbyte.modules.engine.speculation.record import LEARNING_RATE, outcomes
from halfbyte.modules.engine.speculation.shares import Offer

# Lengths of match, with how often the token after such a match repeats, until the text shows otherwise.
FIRST_HIT_RATES = {1: 0.1, 2: 0.2, 3: 0.35, 5: 0.55, 8: 0.8}
LONGEST_MATCH = max(FIRST_HIT_RATES)
COPY_TOKENS = 3  # a match this long is taken for a copy in progress
EDIT_TOKENS = 8  # an edit within a copy removes and adds fewer than this
RESUMING_BONUS = 2  # a match just past an edit counts as this many tokens longer


class Match(NamedTuple):
    """The tokens before `position` also stand before `source`, which is earlier."""

    length: int  # how many do, and any bonus
    source: int
    position: int


class PromptLookup:
    """Guesses that the text goes on as it did when its last few tokens last occurred.

    It also scores the guesses that are not taken, so it learns at no cost when to start again.
    """

    def __init__(self, sequence: Sequence) -> None:
        self._sequence = sequence
        self._hit_rates = dict(FIRST_HIT_RATES)
        self._previous: tuple[Match, list[int]] = (Match(0, 0, 0), [])  # and the guesses made from it
        self._copy: Match | None = None  # the latest, as far as it held

    def offer(self, most: int) -> Offer:
        """Up to `most` tokens to follow the sequence's last."""
        self._learn(*self._previous)
        match = self._longest_match()
        if (resumed := self._resumed_copy()) and resumed.length >= match.length:
            match = resumed
        guesses = list(islice(cycle(self._sequence.tokens[match.source : match.source + most]), most))
        self._previous = (match, guesses)
        rates = [self._hit_rates[_tracked_length(match.length + index)] for index in range(len(guesses))]
        return Offer(rates, guesses)

    def _learn(self, match: Match, guesses: list[int]) -> None:
        hits = 0
        for hit in outcomes(self._sequence, match.position, guesses):
            length = _tracked_length(match.length + hits)
            self._hit_rates[length] += LEARNING_RATE * (hit - self._hit_rates[length])
            hits += hit
        if hits and match.length + hits >= COPY_TOKENS:
            self._copy = Match(match.length + hits, match.source + hits, match.position + hits)

    def _longest_match(self) -> Match:
        """The latest longest match of the sequence's last tokens. If there is none, its source is the end."""
        tokens = self._sequence.tokens
        data, width = tokens.tobytes(), tokens.itemsize
        matched, end = 0, len(data)
        for length in FIRST_HIT_RATES:
            tail = data[-length * width :]
            # A longer match holds a shorter one, so it cannot lie later.
            start = data.rfind(tail, 0, min(end, len(data) - width))
            while start > 0 and start % width:
                start = data.rfind(tail, 0, start + len(tail) - 1)
            if start < 0:
                break
            matched, end = length, start + len(tail)
        return Match(matched, end // width, len(tokens))

    def _resumed_copy(self) -> Match | None:
        """A text that is being rewritten goes on, after an edit, from near where it broke off."""
        tokens, copy = self._sequence.tokens, self._copy
        if copy is None or not 0 < len(tokens) - copy.position <= EDIT_TOKENS:
            return None
        nearby = tokens[copy.source : min(copy.source + EDIT_TOKENS, len(tokens) - 1)]
        if tokens[-1] not in nearby:
            return None
        source, length = copy.source + nearby.index(tokens[-1]) + 1, 1
        while length < min(source, LONGEST_MATCH) and tokens[source - 1 - length] == tokens[-1 - length]:
            length += 1
        return Match(length + RESUMING_BONUS, source, len(tokens))


def _tracked_length(matched: int) -> int:
    return max(length for length in FIRST_HIT_RATES if length <= matched)
