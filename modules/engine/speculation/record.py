"""How often a sequence's guesses have come true."""

from collections.abc import Iterable
from itertools import accumulate

from halfbyte.modules.engine.cache.sequence import Sequence

LEARNING_RATE = 0.12
FIRST_HIT_RATE = 0.7
RECOVERY_RATE = 0.003  # for each step without a guess, so that a poor start is not final
TRACKED_DEPTHS = 3  # later guesses of a run count as the last of these


def outcomes(sequence: Sequence, position: int, guesses: list[int]) -> Iterable[bool]:
    """Whether each guess from `position` on came true, up to the first that did not."""
    for guess, token in zip(guesses, sequence.tokens[position:], strict=False):
        yield guess == token
        if guess != token:
            return


class DraftRecord:
    """A drafter's hit rates for one sequence, by a guess's place in its run."""

    def __init__(self, sequence: Sequence) -> None:
        self._sequence = sequence
        self._rates = [FIRST_HIT_RATE] * TRACKED_DEPTHS
        self._previous: tuple[int, list[int]] = (0, [])  # position, guesses

    def note(self, guesses: list[int]) -> None:
        """Of the tokens that follow the sequence's last."""
        self._previous = (len(self._sequence.tokens), guesses)

    def hit_rates(self, count: int) -> list[float]:
        """Of the next so many guesses, after learning from the last. None is taken to beat an earlier one."""
        rates, (position, guesses) = self._rates, self._previous
        for depth, hit in enumerate(outcomes(self._sequence, position, guesses)):
            tracked = min(depth, TRACKED_DEPTHS - 1)
            rates[tracked] += LEARNING_RATE * (hit - rates[tracked])
        for depth in range(len(guesses), TRACKED_DEPTHS):
            rates[depth] += RECOVERY_RATE * (1 - rates[depth])
        self.note([])
        return list(accumulate((rates[min(depth, TRACKED_DEPTHS - 1)] for depth in range(count)), min))
