"""Guesses with a smaller model that has the same vocabulary."""

from array import array
from typing import TYPE_CHECKING

import numpy as np

from halfbyte.kernels.batch import Batch, Span, pages_for
from halfbyte.kernels.errors import HalfbyteError
from halfbyte.modules.engine.sampling.penalties import Floats
from halfbyte.modules.engine.scheduler import Sequence
from halfbyte.modules.engine.speculation import LEARNING_RATE, Pick, outcomes, worthwhile_guesses

if TYPE_CHECKING:
    from halfbyte.modules.model.runner import Runner

FIRST_HIT_RATE = 0.7
RECOVERY_RATE = 0.003  # for each step without a guess, so that a poor start is not final


class DraftModel:
    """The draft model, with the keys and values of the last text that it guessed from."""

    def __init__(self, runner: "Runner", target: "Runner") -> None:
        # Of a guess, as a share of a step.
        self.cost = target.profile.row_cost + runner.weight_bytes / target.weight_bytes
        self.context_size = runner.limits.max_positions
        self._target_vocab_size = target.spec.vocab_size
        self._vocab_size = min(runner.spec.vocab_size, target.spec.vocab_size)  # either may be padded
        self._runner = runner
        self._pages = range(pages_for(self.context_size))
        self._cached = array("i")

    def logits_after(self, tokens: "array[int]") -> Floats:
        start = _common_length(self._cached, tokens[:-1])
        while start < len(tokens):
            end = min(len(tokens), start + self._runner.limits.max_rows)
            known = [token if token < self._vocab_size else 0 for token in tokens[start:end]]
            logits = self._runner.forward(
                Batch.of([Span(known, start, self._pages, int(end == len(tokens)))])
            )
            start = end
        self._cached = tokens[:]
        padded = np.full(self._target_vocab_size, -np.inf, np.float32)
        padded[: self._vocab_size] = logits.numpy(force=True)[0, : self._vocab_size]
        return padded


class Drafter:
    """A Guesser that asks the draft model.

    It samples with the request's own settings and random numbers, so it often makes the same choice.
    """

    def __init__(self, model: DraftModel, sequence: Sequence, pick: Pick) -> None:
        self._model = model
        self._sequence = sequence
        self._pick = pick
        self._hit_rate = FIRST_HIT_RATE
        self._previous: tuple[int, list[int]] = (0, [])  # position, guesses

    def guess(self, most: int) -> list[int]:
        for hit in outcomes(self._sequence, *self._previous):
            self._hit_rate += LEARNING_RATE * (hit - self._hit_rate)
        if not self._previous[1]:
            self._hit_rate += RECOVERY_RATE * (1 - self._hit_rate)

        known = len(self._sequence.tokens)
        most = min(most, self._model.context_size - known)
        guesses: list[int] = []
        for _ in range(worthwhile_guesses([self._hit_rate] * most, self._model.cost)):
            tokens = self._sequence.tokens + array("i", guesses)
            try:
                guesses.append(self._pick(self._model.logits_after(tokens), tokens))
            except HalfbyteError:  # a draft's broken logits fail no request
                break
        self._previous = (known, guesses)
        return guesses


def _common_length(first: "array[int]", second: "array[int]") -> int:
    length = min(len(first), len(second))
    different = np.flatnonzero(
        np.frombuffer(first, np.int32, length) != np.frombuffer(second, np.int32, length)
    )
    return int(different[0]) if len(different) else length
