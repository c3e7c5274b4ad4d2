"""Guesses with a smaller model that has the same vocabulary."""

import logging
import operator
from array import array
from collections.abc import Iterable
from itertools import takewhile
from typing import TYPE_CHECKING

import numpy as np

from halfbyte.kernels.batch import Batch, Span
from halfbyte.kernels.errors import HalfbyteError
from halfbyte.modules.engine.cache.sequence import Sequence
from halfbyte.modules.engine.errors import Overloaded
from halfbyte.modules.engine.sampling.penalties import Floats
from halfbyte.modules.engine.scheduler import Scheduler
from halfbyte.modules.engine.speculation import LEARNING_RATE, Pick, guess_cost, outcomes, worthwhile_guesses

if TYPE_CHECKING:
    from torch import Tensor

    from halfbyte.modules.model.runner import Runner

logger = logging.getLogger(__name__)

FIRST_HIT_RATE = 0.7
RECOVERY_RATE = 0.003  # for each step without a guess, so that a poor start is not final


class DraftModel:
    """The draft model, with a scheduler and a cache of its own. It follows one sequence at a time."""

    def __init__(self, runner: "Runner", target: "Runner") -> None:
        # Of a guess, as a share of a step.
        self.cost = guess_cost(target) + runner.weight_bytes / target.weight_bytes
        self.context_size = runner.limits.max_positions
        self._target_vocab_size = target.spec.vocab_size
        self._vocab_size = min(runner.spec.vocab_size, target.spec.vocab_size)  # either may be padded
        self._runner = runner
        self._scheduler = Scheduler(runner, reuse_prefixes=True)
        self._followed: tuple[Sequence, Sequence] | None = None  # the target's, and its copy here
        self._guesses: list[int] = []  # computed past the copy's tokens

    def logits_after(self, sequence: Sequence) -> Floats:
        """Catches up with a sequence, and takes back the guesses that were wrong."""
        own = self._copy_of(sequence)
        new = self._readable(sequence.tokens[len(own.tokens) :])
        right = sum(takewhile(bool, map(operator.eq, self._guesses, new[:-1])))
        own.tokens.extend(new)
        own.next_output, self._guesses = len(own.tokens) - 1, []
        if right:
            self._scheduler.advance(own, right)
        while True:
            if not (plan := self._scheduler.plan()):
                raise self._scheduler.shortage()
            [(_, span)] = plan
            logits = self._run(span)
            self._scheduler.advance(own, len(span.tokens))
            if span.outputs:
                return self._padded(logits)

    def logits_after_guess(self, guess: int) -> Floats | None:
        """Goes on by one more token, which may be wrong, if there is room to take it back."""
        assert self._followed
        [token] = self._readable([guess])
        if not (span := self._scheduler.plan_ahead(self._followed[1], token, len(self._guesses))):
            return None
        logits = self._run(span)
        self._guesses.append(token)
        return self._padded(logits)

    def _copy_of(self, sequence: Sequence) -> Sequence:
        """The copy that has been following it, if that has something new to compute, or else a fresh one."""
        if self._followed:
            target, own = self._followed
            if target is sequence and not own.pending_tokens and len(own.tokens) < len(sequence.tokens):
                return own
            self._scheduler.remove(own)
        own = Sequence(0, self._readable(sequence.tokens[: sequence.prompt_tokens]), breaks=sequence.breaks)
        self._followed, self._guesses = (sequence, own), []
        self._scheduler.add(own)
        return own

    def _readable(self, tokens: Iterable[int]) -> list[int]:
        return [token if token < self._vocab_size else 0 for token in tokens]

    def _run(self, span: Span) -> "Tensor":
        return self._runner.forward(Batch.of([span]))

    def _padded(self, logits: "Tensor") -> Floats:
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
        self._context_size = model.context_size
        self._previous: tuple[int, list[int]] = (0, [])  # position, guesses

    def guess(self, most: int) -> list[int]:
        for hit in outcomes(self._sequence, *self._previous):
            self._hit_rate += LEARNING_RATE * (hit - self._hit_rate)
        if not self._previous[1]:
            self._hit_rate += RECOVERY_RATE * (1 - self._hit_rate)

        known = len(self._sequence.tokens)
        most = min(most, self._context_size - known)
        guesses: list[int] = []
        for _ in range(worthwhile_guesses([self._hit_rate] * most, self._model.cost)):
            tokens = self._sequence.tokens + array("i", guesses)
            try:
                if not guesses:
                    logits = self._model.logits_after(self._sequence)
                elif (following := self._model.logits_after_guess(guesses[-1])) is not None:
                    logits = following
                else:
                    break
                guesses.append(self._pick(logits, tokens))
            except Overloaded as error:
                logger.warning("The draft model guesses no more for this request: %s", error)
                self._context_size = 0
                break
            except HalfbyteError:  # a draft's broken logits fail no request
                break
        self._previous = (known, guesses)
        return guesses
