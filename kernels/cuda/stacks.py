"""Repacks the same linear of many experts into stacks: their tiles end to end, which one launch reads.

A layer may have 512 experts, so several are repacked at a time, as the parts of one matrix.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from halfbyte.kernels.cuda.gpu import Argument, Gpu
from halfbyte.kernels.cuda.matrices import (
    arrange_inputs,
    gain_of,
    is_in_order,
    repack_floats,
    tile_codes,
    tile_groups,
    tiles_at_once,
)
from halfbyte.kernels.cuda.tables import has_byte_scales, repack_table
from halfbyte.kernels.cuda.variants import TILE, zero_point_stage_bytes
from halfbyte.kernels.ops import Projection
from halfbyte.kernels.packing import unpack_bits
from halfbyte.kernels.weight import QuantizedWeight, Weight


@dataclass(frozen=True, slots=True, eq=False)
class Stack:
    """The matrices of those experts that have one form, which are its members."""

    bits: int | None  # 4 or 8 with zero-points, 16 for floats, and None with a table
    arguments: tuple[Argument, ...]  # what a kernel is told of them; each tensor starts with their tiles
    stage_bytes: int
    tiles: int  # of one member
    stages: int
    members: Tensor  # int32 [experts]: each one's place in the stack, or -1
    gains: Tensor  # [members]
    biases: Tensor | None  # [members, tiles * TILE]
    orders: Tensor | None  # int32 [members, stages * TILE], each as a TiledMatrix's

    @property
    def nbytes(self) -> int:
        return sum(one.nbytes for one in self.arguments if isinstance(one, Tensor))


class _Member(NamedTuple):
    expert: int
    parts: Sequence[Projection]  # of one form, side by side
    order: Tensor | None = None  # with zero-points, these two are from `arrange_inputs`
    span_groups: Tensor | None = None


class _Packed(NamedTuple):
    """Some members of a stack."""

    bits: int | None
    arguments: tuple[Argument, ...]
    stage_bytes: int
    gains: list[float]


def can_join(first: Weight, second: Weight) -> bool:
    """Whether two weights of one shape can be the parts of a member."""
    if not (isinstance(first, QuantizedWeight) and isinstance(second, QuantizedWeight)):
        return isinstance(first, Tensor) and isinstance(second, Tensor)
    if _form(first) != _form(second) or first.gain != second.gain:
        return False
    in_order = first.group_index is None and second.group_index is None
    return in_order or torch.equal(first.input_groups(), second.input_groups())


def stacks_of(gpu: Gpu, experts: Sequence[Sequence[Projection]]) -> Iterator[Stack]:
    """`experts` has each one's parts. Nearly always they have one form, and so make one stack."""
    kinds: dict[object, list[_Member]] = defaultdict(list)
    plain_orders: dict[int, tuple[Tensor, Tensor, bool]] = {}  # by the size of a group

    def arranged(weight: QuantizedWeight) -> tuple[Tensor, Tensor, bool]:
        order, span_groups = arrange_inputs(weight)
        return order, span_groups, is_in_order(order, weight.in_features)

    for expert, parts in enumerate(experts):
        weight = parts[0].weight
        if not isinstance(weight, QuantizedWeight) or weight.table is not None:
            kinds[_form(weight)].append(_Member(expert, parts))
            continue
        if weight.group_index is None and weight.group_size not in plain_orders:
            plain_orders[weight.group_size] = arranged(weight)
        order, span_groups, in_order = (
            plain_orders[weight.group_size] if weight.group_index is None else arranged(weight)
        )
        kind = _form(weight), len(order), len(span_groups), in_order
        kinds[kind].append(_Member(expert, parts, order, span_groups))
    for members in kinds.values():
        yield _stack(gpu, members, len(experts))


def _form(weight: Weight) -> object:
    """A weight's layout but for its gain, which each member has for itself."""
    if isinstance(weight, Tensor):
        return None
    scales = None if weight.table is None else (weight.scales.dtype, has_byte_scales([weight]))
    sizes = weight.bits, weight.groups, weight.group_size, weight.block_groups
    return *sizes, weight.table, scales, *weight.tensors()


def _stack(gpu: Gpu, members: Sequence[_Member], experts: int) -> Stack:
    first = members[0]
    weight, outputs = first.parts[0].weight, sum(part.weight.shape[0] for part in first.parts)
    inputs = weight.shape[1] if first.order is None else len(first.order)
    tiles, stages = -(-outputs // TILE), -(-inputs // TILE)
    pack = _floats if isinstance(weight, Tensor) else _tables if first.order is None else _zero_points

    arguments: list[Argument] = []
    gains: list[float] = []
    step = max(1, tiles_at_once(stages * TILE) // tiles)
    for done in range(0, len(members), step):
        packed = pack(gpu, members[done : done + step], -outputs % TILE)
        gains += packed.gains
        arguments = arguments or [
            gpu.empty(len(members) * tiles, *one.shape[1:], dtype=one.dtype)
            if isinstance(one, Tensor)
            else one
            for one in packed.arguments
        ]
        for whole, piece in zip(arguments, packed.arguments, strict=True):
            if isinstance(whole, Tensor) and isinstance(piece, Tensor):
                whole[done * tiles :][: len(piece)].copy_(piece)

    places = torch.full((experts,), -1, dtype=torch.int32)
    places[[member.expert for member in members]] = torch.arange(len(members), dtype=torch.int32)
    orders = None
    if first.order is not None and not is_in_order(first.order, weight.shape[1]):
        orders = gpu.keep(torch.stack([one.order for one in members if one.order is not None]), torch.int32)
    return Stack(
        packed.bits,
        tuple(arguments),
        packed.stage_bytes,
        tiles,
        stages,
        gpu.keep(places),
        gpu.keep(torch.tensor(gains), torch.float32),
        _biases(gpu, members, tiles * TILE),
        orders,
    )


def _biases(gpu: Gpu, members: Sequence[_Member], columns: int) -> Tensor | None:
    if all(part.bias is None for member in members for part in member.parts):
        return None
    biases = torch.zeros(len(members), columns, device="cpu")
    for row, member in zip(biases, members, strict=True):
        for index, part in enumerate(member.parts):
            if part.bias is not None:
                row[index * len(part.bias) :][: len(part.bias)] = part.bias.detach()
    return gpu.keep(biases)


def _floats(gpu: Gpu, members: Sequence[_Member], padding: int) -> _Packed:
    """In the layout of csrc/weights.cuh at 16 bits."""
    weights = _with_padding(members, padding)
    matrix = repack_floats(gpu, [one for one in weights if isinstance(one, Tensor)], gated=False)
    values = functional.pad(matrix.values, (0, -matrix.shape[1] % TILE))
    tiles, stages = len(values) // TILE, values.shape[1] // TILE
    axes = values.reshape(tiles, 2, 4, 2, 8, stages, 8, 2, 4, 2)  # as in `tile_codes`
    tile, panel, fragment, lower, g, stage, step, far, t, odd = range(axes.ndim)
    codes = axes.permute(tile, stage, panel, step, fragment, g, t, far, lower, odd).reshape(tiles, stages, -1)
    return _Packed(16, (codes.view(torch.uint8), None, 0), 2 * TILE * TILE, [matrix.gain] * len(members))


def _tables(gpu: Gpu, members: Sequence[_Member], padding: int) -> _Packed:
    weights = [one for one in _with_padding(members, padding) if isinstance(one, QuantizedWeight)]
    gains = [weight.gain for weight in weights[:: len(weights) // len(members)]]
    matrix = repack_table(gpu, [replace(weights[0], gain=1.0), *weights[1:]], gated=False)
    return _Packed(None, matrix.arguments(), matrix.stage_bytes, [matrix.gain * gain for gain in gains])


def _zero_points(gpu: Gpu, members: Sequence[_Member], padding: int) -> _Packed:
    """As `repack_zero_points`, but each member's inputs have an order of their own."""
    weights = [one for one in _with_padding(members, padding) if isinstance(one, QuantizedWeight)]
    first, bits = weights[0], max(weights[0].bits, 4)

    def joined(name: str) -> Tensor:
        return torch.cat([weight.tensors()[name].detach().to(gpu.device) for weight in weights], 1)

    def picked(columns: Tensor, rows: Sequence[Tensor | None]) -> Tensor:
        """Some rows of each member's columns. Padding meets zeros, so any row will do for it."""
        own = torch.stack([one for one in rows if one is not None], 1).clamp(min=0).to(gpu.device)
        by_member = columns.unflatten(1, (len(members), -1))
        return by_member[own, torch.arange(len(members), device=gpu.device)].flatten(1)

    unpacked = unpack_bits(joined("codes"), first.bits, first.in_features)
    codes = tile_codes(picked(unpacked, [member.order for member in members]), bits)
    gain = gain_of(torch.cat([weight.scales.detach() for weight in weights], 1), 7)
    span_groups = [member.span_groups for member in members]
    groups = tile_groups(
        picked(joined("scales").float() / gain, span_groups), picked(joined("zeros"), span_groups)
    )
    arguments = codes, groups, groups.shape[1] // codes.shape[1]
    return _Packed(bits, arguments, zero_point_stage_bytes(bits), [gain] * len(members))


def _with_padding(members: Sequence[_Member], padding: int) -> list[Weight]:
    """Each member's weights, and then as many outputs of zeros as fill its last tile."""
    first = members[0].parts[0].weight
    zeros: list[Weight] = []
    if padding and isinstance(first, Tensor):
        zeros = [first.new_zeros(padding, first.shape[1])]
    elif padding and isinstance(first, QuantizedWeight):
        tensors = {name: one.new_zeros(len(one), padding) for name, one in first.tensors().items()}
        zeros = [first.with_tensors(tensors)]
    return [weight for member in members for weight in (*(part.weight for part in member.parts), *zeros)]
