"""Chooses each matrix's type, for the least divergence that fits in the room."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from halfbyte.loaders.checkpoints.native import NativeCheckpoint
from halfbyte.loaders.progress import Report
from halfbyte.modules.quantize.outer import read_matrix
from halfbyte.modules.quantize.rounding.gptq import round_plainly
from halfbyte.modules.quantize.rounding.grids import Grid
from halfbyte.modules.quantize.targets import Slot, Target

SAMPLED_WEIGHTS = 1 << 16
SAMPLED_LINEARS = 4  # of a slot, which may have hundreds of experts
SIZE_STEPS = 1 << 16  # the spare room is shared out in so many steps


def choose_options(
    checkpoint: NativeCheckpoint, target: Target, effects: Mapping[str, float], report: Report
) -> list[int]:
    """The index of each slot's option. An effect is a linear's divergence for each unit of relative error."""
    losses = []
    for done, slot in enumerate(target.slots):
        report("Choosing types", done, len(target.slots))
        sample, effect = _sample(checkpoint, slot), sum(effects.get(one.name, 0.0) for one in slot.linears)
        losses.append([effect * relative_error(sample, option.grid) for option in slot.options])
    report("Choosing types", len(target.slots), len(target.slots))
    sizes = [[option.nbytes for option in slot.options] for slot in target.slots]
    return least_loss(sizes, losses, target.room)


def relative_error(rows: Tensor, grid: Grid | None) -> float:
    """The mean square error of rounding rows whose own mean square is 1."""
    if grid is None:
        return 0.0
    width = grid.group_inputs(rows.shape[1]) * grid.block_groups
    blocks = rows[:, : rows.shape[1] // width * width].reshape(-1, width)
    return float((round_plainly(blocks, grid).dequantize() - blocks).square().mean())


def least_loss(sizes: Sequence[Sequence[int]], losses: Sequence[Sequence[float]], room: int) -> list[int]:
    """One index for each list, with the least sum of losses whose sizes fit: a knapsack, solved in steps."""
    extras = [np.array(own) - min(own) for own in sizes]
    spare = min(room - sum(map(min, sizes)), sum(int(own.max()) for own in extras) * 2)
    step = max(1, -(-spare // SIZE_STEPS))
    steps = [-(-own // step) for own in extras]
    best, choices = np.zeros(spare // step + 1), []  # the least loss so far, within each number of steps
    for own_steps, own_losses in zip(steps, losses, strict=True):
        totals = np.full((len(own_steps), len(best)), np.inf)
        for total, size, loss in zip(totals, own_steps, own_losses, strict=True):
            total[size:] = best[: max(0, len(best) - size)] + loss
        best = totals.min(0)
        choices.append(totals.argmin(0).astype(np.uint8))
    left, found = len(best) - 1, []
    for own_steps, own_choices in zip(reversed(steps), reversed(choices), strict=True):
        found.append(int(own_choices[left]))
        left -= own_steps[found[-1]]
    return found[::-1]


def _sample(checkpoint: NativeCheckpoint, slot: Slot) -> Tensor:
    linears, parts = slot.linears[:: -(-len(slot.linears) // SAMPLED_LINEARS)], []
    for linear in linears:
        weight = read_matrix(checkpoint, linear)
        parts.append(weight[:: max(1, weight.numel() * len(linears) // SAMPLED_WEIGHTS)].float())
    rows = torch.cat(parts)
    return rows / rows.square().mean(1, keepdim=True).sqrt().clamp(min=1e-20)
