"""Repacks weights with a table on the card, into the layout that csrc/table.cuh describes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from halfbyte.kernels.cuda.gpu import Argument, Gpu, Launch
from halfbyte.kernels.cuda.matrices import TiledMatrix, join_parts, peak_of, tiles_at_once
from halfbyte.kernels.cuda.variants import TABLE_ROWS, TILE, FusedKernel, table_kernel
from halfbyte.kernels.packing import unpack_bits
from halfbyte.kernels.weight import QuantizedWeight, counting_table

E4M3_GAIN = 256.0  # the kernels move its bits into float16's fields, whose exponent has a larger bias


@dataclass(frozen=True, slots=True)
class CodeForm:
    """How a code becomes its value: the last MATRIX_PARAMETERS in csrc/table.cuh."""

    bits: int  # 4, 5, 6 or 8
    table: tuple[int, ...] | None  # None if it counts up in ones, which needs no looking up
    zero: int
    center: int

    @classmethod
    def of(cls, weight: QuantizedWeight) -> "CodeForm":
        table = weight.table
        assert table is not None
        if table != counting_table(weight.bits, table[0]):
            center = 0 if weight.offsets is None else (min(table) + max(table)) // 2
            return cls(4, table, 128 + center, center)
        center = 0 if weight.offsets is None else table[len(table) // 2]
        return cls(max(weight.bits, 4), None, center - table[0], center)

    def arguments(self) -> tuple[Argument, ...]:
        entries = bytes(128 + value for value in self.table or ()).ljust(16, b"\0")
        words = np.frombuffer(entries, "<i4").tolist()
        return self.bits, self.table is not None, *words, float(self.zero), float(self.center)


@dataclass(frozen=True, slots=True, eq=False)
class TableMatrix(TiledMatrix):
    form: CodeForm
    floats: Tensor | None  # uint8 [tiles, stages or pairs of stages, levels, bytes]
    integers: Tensor | None  # uint8 [tiles, stages, levels, bytes]; without `floats`, they are E4M3 scales

    @property
    def nbytes(self) -> int:
        return sum(one.nbytes for one in (self.codes, self.floats, self.integers) if one is not None)

    @property
    def timing_key(self) -> tuple[int, ...]:
        return *self.codes.shape, self.nbytes, self.form.table is not None

    @property
    def stage_bytes(self) -> int:
        return sum(self._stage_bytes())

    def arguments(self) -> tuple[Argument, ...]:
        """MATRIX_PARAMETERS in csrc/table.cuh."""
        floats, integers = self.floats, self.integers
        levels, blocks, shift = 1, 0, False
        if floats is not None:
            levels, blocks, shift = (
                floats.shape[2],
                floats.shape[3] // (2 * TILE),
                floats.shape[1] < self.stages,
            )
        groups = 0 if integers is None else integers.shape[3] // TILE
        layout = *self._stage_bytes(), levels, blocks, shift, groups
        return self.codes, floats, integers, *layout, *self.form.arguments()

    def kernel(self, rows: int) -> FusedKernel:
        return table_kernel(self.stage_bytes, rows)

    def _stage_bytes(self) -> list[int]:
        tensors = (self.codes, self.floats, self.integers)
        return [0 if one is None else math.prod(one.shape[2:]) for one in tensors]

    def dequantizing(self, first_tile: int, to: Tensor) -> Launch:
        grid = (self.stages, len(to) // TILE)
        return Launch(TABLE_ROWS, "table_dequantize", grid, 256, 0, (*self.arguments(), first_tile, to))


def repack_table(gpu: Gpu, weights: Sequence[QuantizedWeight], gated: bool) -> TableMatrix:
    """One matrix from weights of one layout. If `gated`, the outputs of the two alternate."""
    first, form = weights[0], CodeForm.of(weights[0])
    tiles = -(-sum(weight.out_features for weight in weights) // TILE)
    stages = -(-first.in_features // TILE)

    def joined(name: str, dtype: torch.dtype) -> Tensor:
        parts = [weight.tensors()[name].detach().to(gpu.device).to(dtype) for weight in weights]
        return join_parts(parts, 1, gated)

    codes = gpu.empty(tiles, stages, TILE * TILE * form.bits // 8, dtype=torch.uint8)
    step = tiles_at_once(stages * TILE)
    for words, to in zip(joined("codes", torch.int32).split(step * TILE, 1), codes.split(step), strict=True):
        unpacked = unpack_bits(words, first.bits, first.in_features)
        to.copy_(_by_owner(_padded(unpacked, stages * TILE, len(to) * TILE), form))

    stage_groups = TILE // first.group_size
    if has_byte_scales(weights):
        scales = (joined("scales", torch.float32) / E4M3_GAIN).half().view(torch.int16) >> 7
        scales = _by_level([scales.byte()], tiles, stages, stage_groups)
        return TableMatrix(codes, None, b"", first.gain * E4M3_GAIN, form, None, scales)

    levels = [("scales", "subscales"), ("offsets", "suboffsets")][: 1 + (first.offsets is not None)]
    gain = _gain(weights)
    halves = [(joined(name, torch.float32) / gain).half() for name, _ in levels]
    block, spans = first.block_groups * first.group_size, stages
    if block > TILE and stages % 2:  # the kernels pair the stages of all tiles, end to end
        halves = [level.repeat_interleave(2, 0)[:stages] for level in halves]
    elif block > TILE:
        spans = stages // 2
    floats, integers = _by_level(halves, tiles, spans, max(1, TILE // block)), None
    if first.subscales is not None or first.suboffsets is not None:
        ones = codes.new_ones((), dtype=torch.int8).expand(first.groups, halves[0].shape[1])
        found = [joined(name, torch.int8) if name in first.tensors() else ones for _, name in levels]
        integers = _by_level(found, tiles, stages, stage_groups) ^ 128
    return TableMatrix(codes, None, b"", first.gain * gain, form, floats, integers)


def has_byte_scales(weights: Sequence[QuantizedWeight]) -> bool:
    """Whether one unsigned E4M3 for each group is all there is. Any other E4M3 fits float16."""
    return all(
        weight.scales.dtype == torch.float8_e4m3fn
        and weight.block_groups == 1
        and weight.tensors().keys() == {"codes", "scales"}
        and int(weight.scales.view(torch.uint8).max()) < 128
        for weight in weights
    )


def _gain(weights: Sequence[QuantizedWeight]) -> float:
    """The power of two that, as a divisor, keeps every possible weight under 2^15.

    For any real model it is below 1, so float16 scales stay exact. Their products with integers cannot
    underflow, since those of subnormals are exact.
    """

    def peak(floats: Tensor | None, integers: Tensor | None) -> float:
        return 0 if floats is None else peak_of(floats.detach().float()) * (1 if integers is None else 128)

    largest = max(1, *map(abs, weights[0].table or ()))
    bound = max(peak(w.scales, w.subscales) * largest + peak(w.offsets, w.suboffsets) for w in weights)
    return 2.0 ** max(-100, math.frexp(bound)[1] - 15)


def _padded(values: Tensor, rows: int, columns: int) -> Tensor:
    return functional.pad(values, (0, columns - values.shape[1], 0, rows - len(values)))


def _by_owner(codes: Tensor, form: CodeForm) -> Tensor:
    """uint8 [inputs, outputs], both whole tiles, as [tiles, stages, bytes]."""
    stages, tiles = codes.shape[0] // TILE, codes.shape[1] // TILE
    axes = codes.reshape(stages, 2, 4, 2, 8, tiles, 2, 8, 8)
    stage, half, t, q, k, tile, panel, i, g = range(axes.ndim)
    units = axes.permute(tile, stage, half, panel, g, t, q, i, k).reshape(-1, 16, 8)  # of each owner
    if form.bits < 8:
        if form.table is None:
            units = torch.cat([units[..., 0::2], units[..., 1::2]], -1)
        if high := form.bits - 4:
            sharers = (units >> 4).unflatten(1, (-1, 4 // high)).unbind(2)
            nibbles = sharers[0].clone()
            for place, bits in enumerate(sharers[1:], 1):
                nibbles |= bits << place * high
            units = torch.cat([units & 15, nibbles], 1)
        units = units[..., 0::2] | units[..., 1::2] << 4
    return units.reshape(tiles, stages, TILE, form.bits, 16).transpose(2, 3).flatten(2)


def _by_level(levels: Sequence[Tensor], tiles: int, spans: int, count: int) -> Tensor:
    """Each [spans * count, outputs] or less, as uint8 [tiles, spans, levels, bytes]. The padding is zeros."""
    values = torch.stack([_padded(level, spans * count, tiles * TILE) for level in levels])
    axes = values.view(len(levels), spans, count, tiles, 2, 8, 8)
    level, span, place, tile, panel, i, g = range(axes.ndim)
    return axes.permute(tile, span, level, panel, g, place, i).contiguous().flatten(3).view(torch.uint8)
