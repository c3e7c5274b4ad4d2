"""The clipping search: which scale and zero-point a group of weights gets.

Groups are [inputs, outputs], so that one input's weights are contiguous.
"""

import torch
from torch import Tensor

from halfbyte.modules.quantize.settings import Scheme

# The least and the most of a group's range that the search tries. Fewer levels gain more from clipping.
RANGE_SHARES = {2: (0.4, 1.0), 3: (0.68, 1.06), 4: (0.86, 1.08), 8: (0.98, 1.04)}
FIXED_REACH = 0.7  # a grid that is fixed beforehand may span inputs that hardly matter, or a whole row
GRIDS = 32  # tried for each group of each output
SMALLEST_SCALE = 2.0**-24  # fp16's
LEAF_INPUTS = 8
CPU_TRIAL_WEIGHTS = 1 << 21  # the search's many passes stay in the cache
GPU_TRIAL_WEIGHTS = 1 << 26


def search_grids(
    group: Tensor, costs: Tensor, spread: Tensor | None, scheme: Scheme, count: int = GRIDS
) -> tuple[Tensor, ...]:
    """The codes, scale and zero-point that cost each output least. `costs` and `spread` are a Feedback's.

    With `spread`, every grid is judged by running GPTQ on it. Feedback moves the values before they are
    rounded, so the grid that suits them as they stand is seldom the one that suits them then.
    """
    budget = CPU_TRIAL_WEIGHTS if group.is_cpu else GPU_TRIAL_WEIGHTS
    top, found = 2**scheme.bits - 1, []
    for values in group.split(max(1, budget // (count * len(group))), dim=1):
        scales, zeros = _grids(values, scheme, count, fixed=spread is None)
        errors = torch.addcmul(zeros, values[:, None], scales.reciprocal())  # [inputs, grids, outputs]
        if spread is None:
            codes = errors.round().clamp_(0, top)
            errors -= codes
        else:
            codes = torch.empty_like(errors)
            _sweep(errors.view(len(group), -1), codes.view(len(group), -1), spread, top)
        losses = (costs @ errors.square_().flatten(1)).view_as(scales) * scales.square()
        best = losses.min(0, keepdim=True).indices
        chosen = codes.gather(1, best.expand(len(codes), 1, -1))[:, 0]
        found.append((chosen, scales.gather(0, best)[0], zeros.gather(0, best)[0]))
    return tuple(torch.cat(parts, dim=-1) for parts in zip(*found, strict=True))


def _sweep(levels: Tensor, codes: Tensor, spread: Tensor, top: int) -> None:
    """GPTQ on a grid of whole numbers. Fills `codes`, and leaves the rounding errors in `levels`."""
    if len(levels) > LEAF_INPUTS:  # by halves, so that most of the feedback is a matrix product
        half = len(levels) // 2
        _sweep(levels[:half], codes[:half], spread[:half, :half], top)
        levels[half:].addmm_(spread[:half, half:].T, levels[:half], alpha=-1)
        _sweep(levels[half:], codes[half:], spread[half:, half:], top)
        return
    for index, (level, code) in enumerate(zip(levels, codes, strict=True)):
        if index:
            level.addmv_(levels[:index].T, spread[:index, index], alpha=-1)
        level.sub_(torch.round(level, out=code).clamp_(0, top))


def _grids(values: Tensor, scheme: Scheme, count: int, fixed: bool) -> tuple[Tensor, Tensor]:
    """Scales and zero-points to try, each [count, outputs]."""
    top = 2**scheme.bits - 1
    low, high = values.amin(0).clamp_(max=0), values.amax(0).clamp_(min=0)
    least, most = RANGE_SHARES[scheme.bits]
    least *= FIXED_REACH if fixed else 1
    shares = torch.linspace(least, most, count, device=values.device)[:, None]
    step = (2 * torch.maximum(-low, high) if scheme.symmetric else high - low) / top
    # Rounded to fp16 now, so that the codes are chosen for the scales as stored.
    scales = (shares * step + SMALLEST_SCALE / 2).clamp_(min=SMALLEST_SCALE).half().float()
    if scheme.symmetric:  # negative scales would save a tenth of the error, but some kernels misread them
        return scales, torch.full_like(scales, (top + 1) / 2)
    # By turns, the zero-points below and above the one that centres the grid on the range. None is 0,
    # which GPTQ v1 cannot hold.
    above = torch.arange(count, device=values.device)[:, None] % 2
    return scales, (top / 2 - (high + low) / 2 / scales).floor_().add_(above).clamp_(1, top)
