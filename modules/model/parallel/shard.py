"""The sharder: one rank's narrower weights, and the ops that join the ranks' results."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import assert_never

import torch
from torch import Tensor

from halfbyte.kernels.ops import (
    Attention,
    Buffer,
    Callback,
    Convolve,
    DeltaRule,
    EncoderAttention,
    Experts,
    KeepOutputRows,
    Linear,
    Lookup,
    Multiply,
    Normalize,
    Op,
    Paste,
    Projection,
    Scale,
    Section,
)
from halfbyte.kernels.packing import pack_bits
from halfbyte.kernels.weight import TABLE_INPUTS, QuantizedWeight, Weight
from halfbyte.loaders.blocks.block import BlockWeights
from halfbyte.loaders.spec import InputWeights, LayerWeights, OutputWeights, WeightReader
from halfbyte.modules.model.graph import DecoderGraph
from halfbyte.modules.model.parallel.split import BlockShard, Shard


@dataclass(frozen=True, slots=True)
class ShardedWeights:
    """A WeightReader with one rank's shard of `source`. Quantized weights stay quantized."""

    source: WeightReader
    shard: Shard

    def inputs(self) -> InputWeights:
        return replace(self.source.inputs(), tied=False)  # the head is only some of the table

    def layer(self, index: int) -> LayerWeights:
        return LayerWeights(*map(self._block, self.source.layer(index), self.shard.layers[index]))

    def outputs(self) -> OutputWeights:
        weights = self.source.outputs()
        return replace(weights, head=weights.head.select_outputs(_indexes(self.shard.vocabulary)))

    def _block(self, weights: BlockWeights, shard: BlockShard) -> BlockWeights:
        linears = {**weights.linears, **weights.small_linears}
        orders: dict[str, Tensor] = {}
        for role, feeding in shard.any_order.items():
            if (order := _group_order(linears[role].weight)) is not None:
                orders |= dict.fromkeys((role, *feeding), order)

        def own(role: str, columns: Sequence[int]) -> Tensor:
            return orders[role][_indexes(columns)] if role in orders else _indexes(columns)

        for role, outputs in shard.outputs.items():
            linears[role] = linears[role].select_outputs(own(role, outputs))
        for role, inputs in shard.inputs.items():
            linears[role] = self._row_parallel(linears[role], own(role, inputs))
        tensors = {role: weights.tensors[role][_indexes(rows)] for role, rows in shard.rows.items()}
        return replace(
            weights,
            linears={role: linears[role] for role in weights.linears},
            small_linears={role: linears[role] for role in weights.small_linears},
            tensors={**weights.tensors, **tensors},
        )

    def _row_parallel(self, part: Projection, inputs: Tensor) -> Projection:
        """The projection of some inputs alone. The ranks' results add up, so only one has the bias."""
        weight = part.weight
        return Projection(
            select_inputs(weight, inputs) if isinstance(weight, QuantizedWeight) else weight[:, inputs],
            None if self.shard.rank else part.bias,
        )


class ShardedGraph(DecoderGraph):
    """One rank's graph. Rank 0 embeds the tokens for all, and between blocks all have the same `hidden`."""

    def __init__(
        self, shard: Shard, broadcast: Callable[[Tensor], None], all_reduce: Callable[[Tensor], None]
    ) -> None:
        super().__init__(shard.spec)
        self._shard, self._broadcast, self._all_reduce = shard, broadcast, all_reduce

    def ops(self, weights: WeightReader) -> Iterator[Op]:
        if self._shard.rank == 0:
            yield from self.input_ops(weights.inputs())
        yield from (Callback(buffer, self._broadcast) for buffer in self.carried)
        yield from self.later_ops(weights, range(len(self.spec.layers)))

    def layer_ops(self, index: int, weights: LayerWeights) -> Iterator[Op]:
        """A layer's ops, with an all-reduce wherever a buffer that holds this rank's addend is next read.

        Rank 0 adds to the residual and the others overwrite theirs, so that the sum holds it once.
        """
        blocks = zip(weights, self._shard.layers[index], strict=True)
        row_parallel = {own.linears[role] for own, shard in blocks for role in shard.inputs}
        unsummed: list[Buffer] = []

        def sums(buffers: Sequence[Buffer]) -> Iterator[Op]:
            for buffer in [buffer for buffer in unsummed if buffer in buffers]:
                unsummed.remove(buffer)
                yield Callback(buffer, self._all_reduce)

        for op in super().layer_ops(index, weights):
            if isinstance(op, Experts) or (isinstance(op, Linear) and op.parts[0] in row_parallel):
                yield from sums((op.x,))
                if op.out in unsummed:
                    yield op
                else:
                    yield replace(op, accumulate=op.accumulate and self._shard.rank == 0)
                    unsummed.append(op.out)
            else:
                yield from sums(_touched(op))
                yield op
        yield from sums(unsummed)


def _touched(op: Op) -> tuple[Buffer, ...]:
    """The buffers that an op reads or writes."""
    match op:
        case Linear() | Normalize() | Convolve():
            return op.x, op.out
        case Experts():
            return op.x, op.logits, op.out
        case Multiply():
            return op.by, op.out
        case Attention() | EncoderAttention():
            return op.qkv, op.out
        case DeltaRule():
            return op.qkv, op.gates, op.out
        case Lookup() | Paste() | Scale():
            return (op.out,)
        case KeepOutputRows():
            return op.buffers
        case Callback():
            return (op.buffer,)
        case Section():
            return ()
        case _:
            assert_never(op)


def select_inputs(weight: QuantizedWeight, inputs: Tensor) -> QuantizedWeight:
    """The weight of some inputs alone, with the same codes. It keeps only the groups that they are in."""
    first, count, bits = int(inputs[0]), len(inputs), weight.bits
    if weight.table is not None:
        return _cut_table_weight(weight, inputs)
    if (first | count) % 32 == 0 and torch.equal(inputs, torch.arange(first, first + count)):
        codes = weight.codes[first * bits // 32 : (first + count) * bits // 32].clone()  # whole words
    else:
        codes = pack_bits(weight.unpack()[inputs], bits)
    groups, index = weight.input_groups()[inputs].unique(return_inverse=True)
    size = min(weight.group_size, count)
    order = None if torch.equal(index, torch.arange(count) // size) else index
    return QuantizedWeight(codes, weight.scales[groups], weight.zero_points[groups], bits, count, size, order)


def _cut_table_weight(weight: QuantizedWeight, inputs: Tensor) -> QuantizedWeight:
    """If a run of inputs starts inside a block, blocks are shortened to suit, and repeat its floats."""
    firsts = inputs[::TABLE_INPUTS]
    assert not (firsts % TABLE_INPUTS).any()
    assert torch.equal(inputs, (firsts[:, None] + torch.arange(TABLE_INPUTS)).flatten())
    words = (inputs[::32, None] // 32 * weight.bits + torch.arange(weight.bits)).flatten()
    groups = inputs[:: weight.group_size] // weight.group_size
    starts = (groups.diff(prepend=groups[:1]) != 1).nonzero().flatten()  # of the runs, among the kept groups
    block_groups = math.gcd(weight.block_groups, *starts.tolist(), *groups[starts].tolist())
    blocks = groups[::block_groups] // weight.block_groups

    def of_groups(integers: Tensor | None) -> Tensor | None:
        return None if integers is None else integers[groups]

    return replace(
        weight,
        codes=weight.codes[words],
        scales=weight.scales[blocks],
        offsets=None if weight.offsets is None else weight.offsets[blocks],
        subscales=of_groups(weight.subscales),
        suboffsets=of_groups(weight.suboffsets),
        in_features=len(inputs),
        block_groups=block_groups,
    )


def _group_order(weight: Weight) -> Tensor | None:
    """The order of its inputs in which act-order's groups stay whole, if it has act-order."""
    if isinstance(weight, QuantizedWeight) and weight.group_index is not None:
        return weight.group_index.argsort(stable=True)
    return None


def _indexes(items: Sequence[int]) -> Tensor:
    return torch.arange(items.start, items.stop) if isinstance(items, range) else torch.tensor(items)
