"""Guesses with a smaller model that has the same vocabulary."""

import logging
import operator
from collections.abc import Iterable, Iterator, Mapping
from itertools import takewhile
from typing import TYPE_CHECKING

import numpy as np

from halfbyte.kernels.batch import Batch, Span
from halfbyte.modules.engine.cache.sequence import Sequence
from halfbyte.modules.engine.generation import Generation
from halfbyte.modules.engine.sampling.penalties import Floats
from halfbyte.modules.engine.scheduler import Scheduler

if TYPE_CHECKING:
    from halfbyte.modules.model.runner import Runner

logger = logging.getLogger(__name__)


class DraftModel:
    """A Drafter with a scheduler and a cache of its own, which holds a copy of each sequence it reads.

    A sequence that does not fit beside the others gets no guesses until one of them ends.
    """

    def __init__(self, runner: "Runner", target: "Runner") -> None:
        size = runner.weight_bytes / target.weight_bytes
        self.row_cost = size * runner.profile.row_cost
        self.step_cost = size - self.row_cost
        self._target_vocab_size = target.spec.vocab_size
        self._vocab_size = min(runner.spec.vocab_size, target.spec.vocab_size)  # either may be padded
        self._runner = runner
        self._scheduler = Scheduler(runner, reuse_prefixes=True)
        self._copies: dict[Sequence, Sequence] = {}  # by the target's
        self._guesses: dict[Sequence, list[int]] = {}  # likewise: those computed past a copy's tokens
        self._crowded_out: set[Sequence] = set()
        self._too_long: set[Sequence] = set()  # for the free memory, even alone

    def reach(self, sequence: Sequence) -> int:
        if sequence in self._crowded_out or sequence in self._too_long:
            return 0
        return self._runner.limits.max_positions - len(sequence.tokens)

    def next_guesses(self, runs: Mapping[Generation, list[int]]) -> dict[Generation, int]:
        asked = {generation.sequence: generation for generation in runs}
        if any(runs.values()):
            rows = self._after_guesses({own.sequence: run for own, run in runs.items()})
        else:
            rows = self._after_tokens(asked)
        picks = {asked[own]: asked[own].pick(logits, runs[asked[own]]) for own, logits in rows.items()}
        return {generation: token for generation, token in picks.items() if token is not None}

    def forget(self, sequence: Sequence) -> None:
        self._too_long.discard(sequence)
        self._crowded_out.discard(sequence)
        if sequence in self._copies:
            self._drop(sequence)
            self._crowded_out.clear()

    def _after_tokens(self, sequences: Iterable[Sequence]) -> dict[Sequence, Floats]:
        """Catches up with some sequences, and gives the logits that follow those that it has read whole.

        Every stream waits for it, so a long prompt is spread over several calls.
        """
        self._keep_right_guesses()
        asked = {self._extended_copy(sequence): sequence for sequence in sequences}
        rows, tokens_left = {}, self._runner.limits.max_rows
        while tokens_left > 0 and ((plan := self._scheduler.plan()) or self._scheduler.waiting):
            if not plan:
                self._refuse_oldest()
                continue
            logits = self._run([span for _, span in plan])
            for copy, span in plan:
                self._scheduler.advance(copy, len(span.tokens))
                tokens_left -= len(span.tokens)
                if span.outputs:
                    rows[copy] = next(logits)
        return {asked[copy]: row for copy, row in rows.items() if copy in asked}

    def _after_guesses(self, runs: Mapping[Sequence, list[int]]) -> dict[Sequence, Floats]:
        """Goes on by each run's last guess, which may be wrong, if there is room to take it back."""
        spans: dict[Sequence, Span] = {}
        for sequence, run in runs.items():
            copy = self._copies.get(sequence)  # which may have been dropped or preempted for another
            if copy and not copy.pending_tokens and len(spans) < self._runner.limits.max_rows:
                guesses = self._readable(run)
                if span := self._scheduler.plan_ahead(copy, guesses[-1], len(run) - 1):
                    spans[sequence], self._guesses[sequence] = span, guesses
        return dict(zip(spans, self._run(list(spans.values())), strict=True)) if spans else {}

    def _keep_right_guesses(self) -> None:
        """The next plan takes back the others. A sequence's last token is left, for its logits."""
        for sequence, guesses in self._guesses.items():
            copy = self._copies[sequence]
            new = self._readable(sequence.tokens[len(copy.tokens) : -1])
            if right := sum(takewhile(bool, map(operator.eq, guesses, new))):
                copy.tokens.extend(new[:right])
                self._scheduler.advance(copy, right)
        self._guesses.clear()

    def _extended_copy(self, sequence: Sequence) -> Sequence:
        if (copy := self._copies.get(sequence)) is None:
            prompt = self._readable(sequence.tokens[: sequence.prompt_tokens])
            copy = self._copies[sequence] = Sequence(0, prompt, breaks=sequence.breaks)
            self._scheduler.add(copy)
        copy.tokens.extend(self._readable(sequence.tokens[len(copy.tokens) :]))
        copy.next_output = len(copy.tokens) - 1
        return copy

    def _refuse_oldest(self) -> None:
        [sequence] = [own for own, copy in self._copies.items() if copy is self._scheduler.waiting[0]]
        if self._scheduler.running:
            self._crowded_out.add(sequence)
        else:
            logger.warning("The draft model guesses no more for a request: %s", self._scheduler.shortage())
            self._too_long.add(sequence)
            self._crowded_out.clear()
        self._drop(sequence)

    def _drop(self, sequence: Sequence) -> None:
        self._scheduler.remove(self._copies.pop(sequence))
        self._guesses.pop(sequence, None)

    def _readable(self, tokens: Iterable[int]) -> list[int]:
        return [token if token < self._vocab_size else 0 for token in tokens]

    def _run(self, spans: list[Span]) -> Iterator[Floats]:
        """A step's rows of logits, in the target's vocabulary."""
        logits = self._runner.forward(Batch.of(spans)).numpy(force=True)
        padded = np.full((len(logits), self._target_vocab_size), -np.inf, np.float32)
        padded[:, : self._vocab_size] = logits[:, : self._vocab_size]
        return iter(padded)
