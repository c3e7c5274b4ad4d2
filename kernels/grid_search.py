"""The quantizer's inner loop: rounds one group of inputs on each of many grids, and keeps each output's best.

A grid's values are scale * table + offset. With `spread`, every grid is judged by running GPTQ on it.
Feedback moves the values before they are rounded, so the grid that suits them as they stand is seldom the one
that suits them then.
"""

from typing import NamedTuple

import torch
from torch import Tensor

LEAF_INPUTS = 8
CPU_TRIAL_WEIGHTS = 1 << 21  # the search's many passes stay in the cache
GPU_TRIAL_WEIGHTS = 1 << 26


class Trials(NamedTuple):
    """All are float32."""

    values: Tensor  # [inputs, outputs]
    costs: Tensor  # [inputs], of an error's square
    spread: Tensor | None  # [inputs, inputs]: a later input j gives up spread[i, j] times input i's error
    scales: Tensor  # [grids, outputs]
    offsets: Tensor  # [grids, outputs]
    table: Tensor  # rising whole numbers


class Found(NamedTuple):
    codes: Tensor  # [inputs, outputs], whole floats
    errors: Tensor  # [inputs, outputs]: each value, once the earlier errors had moved it, less its rounding
    scales: Tensor  # [outputs]
    offsets: Tensor  # [outputs]


def search_grids(trials: Trials) -> Found:
    """In torch, on any device. `CpuBackend.search_grids` is many times faster on a CPU."""
    budget = CPU_TRIAL_WEIGHTS if trials.values.is_cpu else GPU_TRIAL_WEIGHTS
    step, found = max(1, budget // (len(trials.scales) * len(trials.values))), []
    parts = (part.split(step, dim=1) for part in (trials.values, trials.scales, trials.offsets))
    for values, scales, offsets in zip(*parts, strict=True):
        errors = (values[:, None] - offsets).flatten(1)  # [inputs, grids * outputs]
        codes = torch.empty_like(errors)
        _sweep(errors, codes, trials.spread, scales.flatten(), trials.table)
        best = (trials.costs @ errors.square()).view_as(scales).min(0, keepdim=True).indices
        by_input = (
            part.unflatten(1, scales.shape).gather(1, best.expand(len(part), 1, -1))[:, 0]
            for part in (codes, errors)
        )
        found.append((*by_input, scales.gather(0, best)[0], offsets.gather(0, best)[0]))
    return Found(*(torch.cat(parts, dim=-1) for parts in zip(*found, strict=True)))


def _sweep(values: Tensor, codes: Tensor, spread: Tensor | None, scales: Tensor, table: Tensor) -> None:
    """Fills `codes`, and leaves the rounding errors in `values`."""
    if spread is None:
        _round(values, codes, scales, table)
    elif len(values) > LEAF_INPUTS:  # by halves, so that most of the feedback is a matrix product
        half = len(values) // 2
        _sweep(values[:half], codes[:half], spread[:half, :half], scales, table)
        values[half:].addmm_(spread[:half, half:].T, values[:half], alpha=-1)
        _sweep(values[half:], codes[half:], spread[half:, half:], scales, table)
    else:
        for index, (value, code) in enumerate(zip(values, codes, strict=True)):
            if index:
                value.addmv_(values[:index].T, spread[:index, index], alpha=-1)
            _round(value, code, scales, table)


def _round(values: Tensor, codes: Tensor, scales: Tensor, table: Tensor) -> None:
    nearest = torch.bucketize((values / scales).where(scales != 0, 0), (table[:-1] + table[1:]) / 2)
    codes.copy_(nearest)
    values.addcmul_(table[nearest], scales, value=-1)
