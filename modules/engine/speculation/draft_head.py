"""Guesses with the model's own head for multi-token prediction."""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from halfbyte.kernels.batch import Batch, Pass
from halfbyte.modules.engine.cache.sequence import Sequence
from halfbyte.modules.engine.generation import Generation
from halfbyte.modules.engine.scheduler import Scheduler
from halfbyte.modules.model.info import HeadShares

if TYPE_CHECKING:
    from torch import Tensor

    from halfbyte.modules.model.runner import Runner


class HeadDrafter:
    """A Drafter that keeps nothing: all that the head knows of a sequence is in its pages and its slot."""

    def __init__(self, runner: "Runner", scheduler: Scheduler, shares: HeadShares) -> None:
        row_cost = runner.profile.row_cost
        self.step_cost = shares.guess * (1 - row_cost)
        self.row_cost = shares.guess * row_cost + shares.other_experts * (1 - row_cost)
        self._runner, self._scheduler = runner, scheduler

    def reach(self, sequence: Sequence) -> int:
        return self._runner.limits.max_positions - len(sequence.tokens)

    def next_guesses(self, runs: Mapping[Generation, list[int]]) -> dict[Generation, int]:
        batch = Batch.of([self._scheduler.plan_draft(own.sequence, run) for own, run in runs.items()])
        kind = Pass.LATER_GUESS if any(runs.values()) else Pass.FIRST_GUESS
        logits = self._runner.forward(replace(batch, kind=kind))
        if self._runner.profile.logits_on_gpu:
            return _picked_on_gpu(runs, logits)
        guesses = {}
        for (generation, run), row in zip(runs.items(), logits.numpy(force=True), strict=True):
            if (token := generation.pick(row, run)) is None:
                break  # the next pass takes its rows to be the first of this one's
            guesses[generation] = token
        return guesses

    def forget(self, sequence: Sequence) -> None:
        pass


def _picked_on_gpu(runs: Mapping[Generation, list[int]], logits: "Tensor") -> dict[Generation, int]:
    """The GPU's predictions of what the host would sample, for which no whole row is fetched."""
    from halfbyte.modules.engine.sampling.device_logits import DeviceLogits

    needs = [own.needs(len(run))._replace(whole=False) for own, run in runs.items()]
    on_gpu = DeviceLogits(logits, needs, predicts=True)
    on_gpu.rows()
    return dict(zip(runs, on_gpu.predicted_tokens(), strict=True))
