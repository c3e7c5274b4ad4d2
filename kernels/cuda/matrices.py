"""Matrices on the card, and the repacking of floats and of weights with zero-points (csrc/weights.cuh)."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from halfbyte.kernels.cuda.gpu import Argument, Gpu, Launch
from halfbyte.kernels.cuda.variants import TILE, FusedKernel, dequantize_variant, fused_kernel
from halfbyte.kernels.packing import unpack_bits
from halfbyte.kernels.weight import QuantizedWeight

SPANS = (128, 64, 32)
ALIGNMENT = 8  # cuBLAS uses tensor cores on rows of a multiple of 16 bytes
UNPACKED_BYTES = 32 << 20  # at a time, so that repacking needs little spare memory


@dataclass(frozen=True, slots=True, eq=False)
class TiledMatrix(ABC):
    """A quantized matrix, as the fused products read it."""

    codes: Tensor  # uint8 [tiles, stages, bytes]
    order: Tensor | None  # int32 [inputs]: which input lies at each place, or -1; None if they are in order
    padding: bytes  # the places in `order` that hold -1, to compare on the host
    gain: float  # the scales were divided by it

    @property
    def tiles(self) -> int:
        return self.codes.shape[0]

    @property
    def stages(self) -> int:
        """In a tile."""
        return self.codes.shape[1]

    @property
    def shape(self) -> tuple[int, int]:
        """Outputs and inputs, both padded."""
        return self.tiles * TILE, self.stages * TILE

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    @property
    @abstractmethod
    def timing_key(self) -> tuple[int, ...]:
        """Equal for matrices whose products take the same time."""

    @abstractmethod
    def arguments(self) -> tuple[Argument, ...]:
        """What a kernel is told of the matrix."""

    @abstractmethod
    def kernel(self, rows: int) -> FusedKernel:
        """The fused product for blocks of so many rows."""

    @abstractmethod
    def dequantizing(self, first_tile: int, to: Tensor) -> Launch:
        """Fills float16 [whole tiles of outputs, padded inputs], still divided by the gain."""


@dataclass(frozen=True, slots=True, eq=False)
class ZeroPointMatrix(TiledMatrix):
    groups: Tensor  # uint8 [tiles, spans, bytes]
    bits: int  # 4 or 8

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.groups.nbytes

    @property
    def timing_key(self) -> tuple[int, ...]:
        return tuple(self.codes.shape)

    def arguments(self) -> tuple[Argument, ...]:
        return self.codes, self.groups, self.groups.shape[1] // self.stages

    def kernel(self, rows: int) -> FusedKernel:
        return fused_kernel(self.bits, rows)

    def dequantizing(self, first_tile: int, to: Tensor) -> Launch:
        grid, arguments = (self.stages, len(to) // TILE), (*self.arguments(), first_tile, to)
        return Launch(dequantize_variant(self.bits), "dequantize", grid, 256, 0, arguments)


@dataclass(frozen=True, slots=True, eq=False)
class HalfMatrix:
    values: Tensor  # float16 [outputs, inputs], both padded
    gain: float
    order: None = None

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1]

    @property
    def nbytes(self) -> int:
        return self.values.nbytes


def repack_floats(gpu: Gpu, weights: Sequence[Tensor], gated: bool) -> HalfMatrix:
    values = join_parts([weight.detach() for weight in weights], 0, gated)
    gain = 1.0 if values.dtype == torch.float16 else gain_of(values, 15)
    outputs, inputs = values.shape
    halves = gpu.empty(
        _round_up(outputs, ALIGNMENT), _round_up(inputs, ALIGNMENT), dtype=torch.float16
    ).zero_()
    step = max(1, UNPACKED_BYTES // (4 * inputs))
    for rows, to in zip(values.split(step), halves[:outputs, :inputs].split(step), strict=True):
        to.copy_(rows.to(gpu.device).float() / gain)
    return HalfMatrix(halves, gain)


def tiles_at_once(output_bytes: int) -> int:
    """How many to unpack at a time, if each output then takes so many bytes."""
    return max(1, UNPACKED_BYTES // (TILE * output_bytes))


def dequantized_pieces(gpu: Gpu, matrix: TiledMatrix) -> Iterator[Tensor]:
    """The whole matrix, a few tiles at a time."""
    outputs, inputs = matrix.shape
    step = tiles_at_once(2 * inputs) * TILE
    for first in range(0, outputs, step):
        piece = gpu.empty(min(step, outputs - first), inputs, dtype=torch.float16)
        gpu.launch(matrix.dequantizing(first // TILE, piece))
        yield piece


def join_parts(tensors: Sequence[Tensor], axis: int, gated: bool) -> Tensor:
    if gated:
        return torch.stack(list(tensors), axis + 1).flatten(axis, axis + 1)
    return torch.cat(list(tensors), axis) if len(tensors) > 1 else tensors[0]


def arrange_inputs(weight: QuantizedWeight) -> tuple[Tensor, Tensor]:
    """The input at each place (-1 is padding) and the group of each span, for the most compact span.

    Inputs are sorted by group and each group is padded to whole spans, which covers act-order, uneven groups
    and any group size. A group of several spans repeats its scales.
    """
    groups = weight.input_groups().cpu()
    sizes = torch.bincount(groups, minlength=len(weight.scales))

    def places(span: int) -> int:
        return _round_up(int((-(-sizes // span)).sum()) * span, TILE)

    span = min(SPANS, key=lambda span: places(span) * (max(weight.bits, 4) / 8 + 3 / span))
    counts = -(-sizes // span)
    shifts = (counts * span - sizes).cumsum(0) - (counts * span - sizes)
    inputs = groups.argsort(stable=True)
    order = torch.full((places(span),), -1)
    order[torch.arange(len(inputs)) + shifts[groups[inputs]]] = inputs
    span_groups = torch.repeat_interleave(counts)
    return order, functional.pad(span_groups, (0, len(order) // span - len(span_groups)))


def is_in_order(order: Tensor, inputs: int) -> bool:
    return torch.equal(order[:inputs], torch.arange(inputs))


def tile_codes(codes: Tensor, bits: int) -> Tensor:
    """uint8 [inputs, outputs], both whole tiles, as [tiles, stages, bytes]."""
    stages, tiles = codes.shape[0] // TILE, codes.shape[1] // TILE
    # Inputs are (stage, step, far, t, odd) and outputs (tile, panel, fragment / 2, fragment % 2, lower, g),
    # where `far` adds 8 inputs and `lower` 8 outputs.
    axes = codes.reshape(stages, 8, 2, 4, 2, tiles, 2, 2, 2, 2, 8)
    stage, step, far, t, odd, tile, panel, couple, fragment, lower, g = range(axes.ndim)
    if bits == 8:
        packed = axes.permute(tile, stage, panel, step, couple, g, t, fragment, lower, far, odd)
    else:
        nibbles = axes.permute(tile, stage, panel, step, g, t, couple, fragment, odd, lower, far)
        packed = nibbles[..., 0] | nibbles[..., 1] << 4
    return packed.reshape(tiles, stages, -1)


def repack_zero_points(gpu: Gpu, weights: Sequence[QuantizedWeight], gated: bool) -> ZeroPointMatrix:
    def joined(tensors: list[Tensor]) -> Tensor:
        return join_parts([tensor.detach().to(gpu.device) for tensor in tensors], 1, gated)

    def whole_tiles(columns: Tensor) -> Tensor:
        return functional.pad(columns, (0, -columns.shape[1] % TILE))

    first, bits = weights[0], max(weights[0].bits, 4)
    order, span_groups = arrange_inputs(first)
    tiles, stages = -(-sum(weight.out_features for weight in weights) // TILE), len(order) // TILE
    codes = gpu.empty(tiles, stages, TILE * TILE * bits // 8, dtype=torch.uint8)
    words = joined([weight.codes for weight in weights])
    sources = order.clamp(min=0).to(gpu.device)  # padding meets zeros, so any code will do
    step = tiles_at_once(len(order))
    for columns, to in zip(words.split(step * TILE, 1), codes.split(step), strict=True):
        to.copy_(tile_codes(unpack_bits(whole_tiles(columns), first.bits, first.in_features)[sources], bits))

    # With scales up to 2^7, 255 steps of one still fit in float16.
    gain = gain_of(torch.cat([weight.scales.float() for weight in weights], 1), 7)
    scales = whole_tiles(joined([weight.scales for weight in weights])).float()
    zeros = whole_tiles(joined([weight.zero_points for weight in weights]))
    span_groups = span_groups.to(gpu.device)
    groups = tile_groups(scales[span_groups] / gain, zeros[span_groups])

    in_order = is_in_order(order, first.in_features)
    kept_order, padding = None if in_order else gpu.keep(order, torch.int32), (order < 0).nonzero()
    return ZeroPointMatrix(codes, kept_order, padding.numpy().tobytes(), gain, gpu.keep(groups), bits)


def tile_groups(scales: Tensor, zeros: Tensor) -> Tensor:
    """Both [spans, whole tiles of outputs], as uint8 [tiles, spans, bytes]."""
    return torch.cat([_by_lane(scales.half()).view(torch.uint8), _by_lane(zeros)], -1).flatten(2)


def _by_lane(values: Tensor) -> Tensor:
    """[spans, outputs] as [tiles, spans, panel, 64], with the eight outputs of each lane together."""
    return values.unflatten(1, (-1, 2, 8, 8)).permute(1, 0, 2, 4, 3).contiguous().flatten(3)


def gain_of(values: Tensor, exponent: int) -> float:
    """The power of two that, as a divisor, brings the largest magnitude to just under 2^exponent."""
    return 2.0 ** max(-100, math.frexp(peak_of(values))[1] - exponent)


def peak_of(values: Tensor) -> float:
    return max(-float(values.min()), float(values.max()))


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
