"""Compares a backend with the reference on small inputs, on the machine where it is about to be used."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from halfbyte.kernels.backend import Backend, Limits
from halfbyte.kernels.batch import Batch
from halfbyte.kernels.check_cases import ENTRIES, PAGES, SLOTS, Case, cases, replay_cases
from halfbyte.kernels.reference import ReferenceBackend


@dataclass(frozen=True, slots=True)
class CheckResult:
    name: str
    passed: bool
    detail: str  # the error, or why there is none


def self_check(
    backend: Backend,
    rows: Sequence[int] = (1, 5, 33),
    tolerance: float = 0.03,
    uncaptured: Backend | None = None,
) -> list[CheckResult]:
    """Linears run on each count of `rows`. The default tolerance allows for 8-bit activations.

    A backend that replays steps must also give the very bits of `uncaptured`, its twin that does not.
    """
    results = [_compare(case, backend, ReferenceBackend(), tolerance) for case in cases(rows)]
    if uncaptured is not None:
        results += [_compare(case, backend, uncaptured, 0) for case in replay_cases()]
    return results


def _compare(case: Case, backend: Backend, oracle: Backend, tolerance: float) -> CheckResult:
    batches = [Batch.of(spans) for spans in case.steps]
    rows = max(len(batch.tokens) for batch in batches)
    limits = Limits(rows, ENTRIES, PAGES, slots=SLOTS, kv_bits=case.kv_bits)
    errors = []
    try:
        programs = backend.compile(case.ops, limits), oracle.compile(case.ops, limits)
        for batch in batches:
            for program in programs:
                program.run(batch)
            actual, expected = (one.buffer(case.out)[: len(batch.output_rows)].cpu() for one in programs)
            errors.append((actual - expected).abs().max() / expected.abs().max())
    except Exception as failure:  # whatever a compiler or a driver raises is the finding
        reason = " ".join(str(failure).split())[:300]
        return CheckResult(case.name, False, f"{type(failure).__name__}: {reason}")
    error, step = torch.stack(errors).max(0)  # unlike Python's max, it keeps a NaN
    if error <= tolerance:
        return CheckResult(case.name, True, f"relative error {error:.1e}")
    lengths = " + ".join(str(len(span.tokens)) for span in case.steps[int(step)])
    return CheckResult(case.name, False, f"relative error {error:.1e} in step {step + 1}, of {lengths} rows")
