"""Arranges a linear's weights as the native packer wants them: fused where they can be, in whole panels."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from halfbyte.kernels.weight import QuantizedWeight

PANEL = 32  # kPanel and kBlock in csrc/types.h
BLOCK = 32


def join_outputs(tensors: Sequence[Tensor], axis: int, gated: bool) -> Tensor:
    """Joins parts along their output axis: end to end, or if gated in alternating half panels."""
    if not gated:
        return _padded(torch.cat(list(tensors), axis) if len(tensors) > 1 else tensors[0], axis, PANEL)
    halves = [_padded(tensor, axis, PANEL // 2).unflatten(axis, (-1, PANEL // 2)) for tensor in tensors]
    return torch.stack(halves, axis + 1).flatten(axis, axis + 2)


def _padded(tensor: Tensor, axis: int, multiple: int) -> Tensor:
    shape = list(tensor.shape)
    shape[axis] = -shape[axis] % multiple
    return torch.cat([tensor, tensor.new_zeros(shape)], axis) if shape[axis] else tensor


def to_halves(values: Tensor) -> tuple[Tensor, float]:
    """float16 values and a power-of-two gain, which spares wider types from overflow and underflow."""
    if values.dtype == torch.float16:
        return values, 1.0
    lowest, highest = values.aminmax()
    exponent = max(-100, math.frexp(max(-float(lowest), float(highest)))[1] - 15)
    return (values * 2.0**-exponent).half(), 2.0**exponent


def input_blocks(weight: QuantizedWeight) -> tuple[Tensor, Tensor | None]:
    """Each group's count of blocks, and the inputs that fill those blocks (None if they are in order).

    A group is padded to whole blocks with the index `in_features`, so it may have any size.
    """
    groups = weight.input_groups()
    sizes = torch.bincount(groups, minlength=len(weight.scales))
    blocks = (sizes + BLOCK - 1) // BLOCK
    sorted_groups, inputs = groups.sort(stable=True)
    padding = blocks * BLOCK - sizes
    if not padding.any() and torch.equal(sorted_groups, groups):
        return blocks.int(), None
    order = torch.full((int(blocks.sum()) * BLOCK,), weight.in_features)
    order[torch.arange(len(groups)) + (padding.cumsum(0) - padding)[sorted_groups]] = inputs
    return blocks.int(), order.int()
