"""Arranges a linear's weights as the native packer wants them: fused where they can be, in whole panels."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from halfbyte.kernels.weight import TABLE_SCALE_TYPES, QuantizedWeight, Weight

PANEL = 32  # kPanel and kBlock in csrc/types.h
BLOCK = 32
WORD_LENGTH = 65000  # see csrc/vector/words.h
MOST_WORD_INPUTS = 2**17  # beyond this, rounding could lengthen a row enough to overflow a sum
TABLE_TENSORS = ("codes", "scales", "offsets", "subscales", "suboffsets")  # as add_table_matrix takes them


class PackedMatrix(NamedTuple):
    number: int  # in its program
    nbytes: int


def pack_matrix(
    native: ModuleType, program: object, weights: Sequence[Weight], gated: bool, half_precision: bool = False
) -> PackedMatrix:
    """Weights of one layout become one matrix of a native program. `half_precision` is a Linear's."""
    parts = [weight for weight in weights if isinstance(weight, QuantizedWeight)]
    if not parts:
        values = join_outputs([weight for weight in weights if isinstance(weight, Tensor)], 0, gated)
        if half_precision and values.shape[1] <= MOST_WORD_INPUTS and native.multiplies_words(program):
            words = map(as_bytes, to_words(values))
            return PackedMatrix(*native.add_word_matrix(program, values.shape[1], len(values), *words))
        add, gain = native.add_float_matrix, 1.0
        if values.dtype != torch.float32:
            add, (values, gain) = native.add_half_matrix, to_halves(values)
        return PackedMatrix(*add(program, values.shape[1], len(values), gain, as_bytes(values)))
    if parts[0].table is None:
        return PackedMatrix(*native.add_quantized_matrix(program, *_with_zero_points(parts, gated)))
    return PackedMatrix(*native.add_table_matrix(program, *_with_table(parts), gated))


def _with_zero_points(parts: Sequence[QuantizedWeight], gated: bool) -> tuple[object, ...]:
    first = parts[0]
    codes = join_outputs([part.codes for part in parts], 1, gated)
    scales, gain = to_halves(join_outputs([part.scales for part in parts], 1, gated))
    zeros = join_outputs([part.zero_points for part in parts], 1, gated)
    arrays = (None if one is None else as_bytes(one) for one in (codes, scales, zeros, *input_blocks(first)))
    return first.in_features, codes.shape[1], gain, first.bits, *arrays


def _with_table(parts: Sequence[QuantizedWeight]) -> tuple[object, ...]:
    def arrays(part: QuantizedWeight) -> tuple[object, ...]:
        tensors = part.tensors()
        return part.out_features, *(
            as_bytes(tensors[name]) if name in tensors else None for name in TABLE_TENSORS
        )

    first = parts[0]
    table = as_bytes(torch.tensor(first.table, dtype=torch.int8))
    levels = first.group_size, first.block_groups, TABLE_SCALE_TYPES.index(first.scales.dtype)
    return first.in_features, first.gain, first.bits, table, *levels, [arrays(part) for part in parts]


def as_bytes(tensor: Tensor) -> NDArray[Any]:
    return tensor.detach().contiguous().flatten().view(torch.uint8).numpy()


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


def to_words(values: Tensor) -> tuple[Tensor, Tensor]:
    """int16 values in whole pairs, and each output's step."""
    values = _padded(values, 1, 2).float()
    steps = torch.maximum(values.norm(dim=1) / WORD_LENGTH, values.abs().amax(1) / 32767).clamp(min=1e-20)
    return (values / steps[:, None]).round_().short(), steps


def input_blocks(weight: QuantizedWeight) -> tuple[Tensor, Tensor | None]:
    """Each group's count of blocks, and the inputs that fill those blocks (None if they are in order).

    A group is padded to whole blocks with the index `in_features`, so it may have any size.
    """
    if weight.group_index is None and not (
        weight.group_size % BLOCK or weight.in_features % weight.group_size
    ):
        return torch.full((weight.groups,), weight.group_size // BLOCK, dtype=torch.int32), None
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
