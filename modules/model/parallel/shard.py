"""The sharder: one rank's narrower weights, and the ops that join the ranks' results."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import assert_never

import torch
from torch import Tensor

from halfbyte.kernels.ops import (
    Attention,
    Callback,
    KeepOutputRows,
    Linear,
    Lookup,
    Normalize,
    Op,
    Projection,
)
from halfbyte.kernels.packing import pack_bits
from halfbyte.kernels.weight import TABLE_INPUTS, QuantizedWeight
from halfbyte.loaders.blocks.block import BlockWeights
from halfbyte.loaders.spec import DecoderSpec, InputWeights, LayerWeights, OutputWeights, WeightReader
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
        order = _group_order(weights, shard) if shard.any_order else None

        def own(columns: range) -> Tensor:
            return _indexes(columns) if order is None else order[_indexes(columns)]

        linears = dict(weights.linears)
        for role, outputs in shard.outputs.items():
            linears[role] = linears[role].select_outputs(own(outputs))
        for role, inputs in shard.inputs.items():
            linears[role] = self._row_parallel(linears[role], own(inputs))
        return replace(weights, linears=linears)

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
        self,
        narrowed: DecoderSpec,
        rank: int,
        broadcast: Callable[[Tensor], None],
        all_reduce: Callable[[Tensor], None],
    ) -> None:
        super().__init__(narrowed)
        self._rank = rank
        self._broadcast = Callback(self.hidden, broadcast)
        self._all_reduce = Callback(self.hidden, all_reduce)

    def ops(self, weights: WeightReader) -> Iterator[Op]:
        if self._rank == 0:
            yield from self.input_ops(weights.inputs())
        yield self._broadcast
        yield from self.later_ops(weights, range(len(self.spec.layers)))

    def layer_ops(self, index: int, weights: LayerWeights) -> Iterator[Op]:
        """A layer's ops, with an all-reduce wherever the residual stream is next read.

        Rank 0 adds to the residual and the others overwrite theirs, so that the sum holds it once.
        """
        ops, summed = list(super().layer_ops(index, weights)), True
        for op in ops:
            match op:
                case Linear() if op.accumulate:
                    yield replace(op, accumulate=self._rank == 0 or not summed)
                    summed = op is ops[-1] or not self.spec.parallel_residual
                    if summed:
                        yield self._all_reduce
                # These read only this rank's own columns, or what every rank has whole.
                case Linear() | Attention() | Normalize() | KeepOutputRows() | Lookup() | Callback():
                    yield op
                case _:
                    assert_never(op)


def select_inputs(weight: QuantizedWeight, inputs: Tensor) -> QuantizedWeight:
    """The weight of some inputs alone, with the same codes. It keeps only the groups that they are in."""
    first, count, bits = int(inputs[0]), len(inputs), weight.bits
    if weight.table is not None:
        assert (first | count) % TABLE_INPUTS == 0 and torch.equal(inputs, torch.arange(first, first + count))
        return _cut_table_weight(weight, first, first + count)
    if (first | count) % 32 == 0 and torch.equal(inputs, torch.arange(first, first + count)):
        codes = weight.codes[first * bits // 32 : (first + count) * bits // 32].clone()  # whole words
    else:
        codes = pack_bits(weight.unpack()[inputs], bits)
    groups, index = weight.input_groups()[inputs].unique(return_inverse=True)
    size = min(weight.group_size, count)
    order = None if torch.equal(index, torch.arange(count) // size) else index
    return QuantizedWeight(codes, weight.scales[groups], weight.zero_points[groups], bits, count, size, order)


def _cut_table_weight(weight: QuantizedWeight, start: int, stop: int) -> QuantizedWeight:
    """If `start` is inside a block, blocks are shortened so that one starts there, and repeat its floats."""
    groups = slice(start // weight.group_size, stop // weight.group_size)
    block_groups = math.gcd(weight.block_groups, groups.start)
    blocks = torch.arange(groups.start, groups.stop, block_groups) // weight.block_groups

    def of_groups(integers: Tensor | None) -> Tensor | None:
        return None if integers is None else integers[groups].clone()

    return replace(
        weight,
        codes=weight.codes[start * weight.bits // 32 : stop * weight.bits // 32].clone(),
        scales=weight.scales[blocks],
        offsets=None if weight.offsets is None else weight.offsets[blocks],
        subscales=of_groups(weight.subscales),
        suboffsets=of_groups(weight.suboffsets),
        in_features=stop - start,
        block_groups=block_groups,
    )


def _group_order(weights: BlockWeights, shard: BlockShard) -> Tensor | None:
    """The order of the block's inner columns in which act-order's groups stay whole, if it has act-order."""
    (role,) = shard.inputs
    weight = weights.linears[role].weight
    if isinstance(weight, QuantizedWeight) and weight.group_index is not None:
        return weight.group_index.argsort(stable=True)
    return None


def _indexes(items: range) -> Tensor:
    return torch.arange(items.start, items.stop)
