"""Runs steps on the model and fetches their logits. On a GPU it keeps the next step queued.

The next step's tokens are then the GPU's prediction of what the host will sample. Where one proves wrong,
its row is dropped and computed again, so the text is the same as without it.
"""

import time
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from halfbyte.kernels.batch import Batch, Span
from halfbyte.modules.engine.generation import Generation, Row
from halfbyte.modules.engine.scheduler import Scheduler

if TYPE_CHECKING:
    from torch import Tensor

    from halfbyte.modules.model.runner import Runner

Work = list[tuple[Generation, Span]]


@dataclass(slots=True)
class Step:
    """A step that has been started, and may still be running."""

    work: Work
    logits: "Tensor"
    began: float
    predicted: list[int] | None = None  # the tokens that it was given, if it started before they were known

    def is_valid(self, index: int) -> bool:
        """Whether that part of its work is still wanted, and was done on the right token."""
        generation, _ = self.work[index]
        is_right = self.predicted is None or self.predicted[index] == generation.sequence.tokens[-1]
        return is_right and not generation.ended


def work_ahead(runner: "Runner", scheduler: Scheduler, work: Work) -> Work | None:
    """The next step, if it will be one more token of the same sequences. It takes the room for that."""
    if not runner.profile.takes_device_tokens or scheduler.waiting or len(work) < len(scheduler.running):
        return None
    if not all(
        generation.reply_tokens
        and generation.sequence.pending_tokens == len(span.tokens) == 1
        and generation.tokens_left > 1
        and generation.is_predictable
        for generation, span in work
    ):
        return None
    ahead = []
    for generation, _ in work:
        if not (following := scheduler.plan_ahead(generation.sequence, 0)):
            return None
        ahead.append((generation, following))
    return ahead


def start_step(runner: "Runner", work: Work, device_tokens: "Tensor | None" = None) -> Step:
    began, batch = time.perf_counter(), Batch.of([span for _, span in work])
    if device_tokens is not None:
        batch = replace(batch, device_tokens=device_tokens)
    return Step(work, runner.forward(batch), began)


def finish_step(runner: "Runner", step: Step, ahead: Work | None = None) -> tuple[list[Row], Step | None]:
    """The step's rows of logits. It first starts `ahead`, the next token of each of its sequences."""
    if not runner.profile.logits_on_gpu:
        return list(step.logits.numpy(force=True)), None
    from halfbyte.modules.engine.sampling.device_logits import DeviceLogits

    needs = [generation.needs() for generation, span in step.work for _ in range(span.outputs)]
    logits = DeviceLogits(step.logits, needs, predicts=ahead is not None)
    if ahead is None:
        return logits.rows(), None
    following = start_step(runner, ahead, logits.predicted)
    rows = logits.rows()
    following.predicted = logits.predicted_tokens()
    return rows, following
