"""What steps cost on a backend, by which the engine sizes and overlaps them. It imports no torch."""

from collections.abc import Sequence
from dataclasses import dataclass, replace


@dataclass(frozen=True, slots=True, kw_only=True)
class StepProfile:
    max_rows: int  # past this, a larger step is no faster for each row
    prefill_rows_beside_decode: int  # bounds the pause that a long prompt causes in other streams
    row_cost: float  # what one more row adds to a decode step, as a share of that step
    logits_on_gpu: bool = False  # so whole rows of them are slow to fetch
    takes_device_tokens: bool = False  # a run is only queued, and honours Batch.device_tokens


# Fitted on the native CPU kernels. It also serves whatever runs in plain torch.
CPU_STEPS = StepProfile(max_rows=512, prefill_rows_beside_decode=128, row_cost=0.2)


def combine_profiles(profiles: Sequence[StepProfile], logits_on_gpu: bool) -> StepProfile:
    """The profile of several backends that all work on each step: that of the one that rows cost most."""
    slowest = max(profiles, key=lambda profile: profile.row_cost)
    return replace(slowest, logits_on_gpu=logits_on_gpu, takes_device_tokens=False)
