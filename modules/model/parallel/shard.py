"""One rank's part of a model: narrower weights, and the ops that join the ranks' results."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from halfbyte.kernels.ops import Callback, Linear, Op, Projection
from halfbyte.kernels.packing import pack_bits
from halfbyte.kernels.weight import QuantizedWeight
from halfbyte.loaders.spec import DecoderSpec, InputWeights, LayerWeights, OutputWeights, WeightSource
from halfbyte.modules.model.graph import DecoderGraph
from halfbyte.modules.model.parallel.split import Share


@dataclass(frozen=True, slots=True)
class ShardedWeights:
    """A WeightSource with one rank's share of `source`. Quantized weights stay quantized."""

    source: WeightSource
    share: Share
    head_dim: int

    def inputs(self) -> InputWeights:
        return self.source.inputs()

    def layer(self, index: int) -> LayerWeights:
        layer, share = self.source.layer(index), self.share
        queries, keys = _indexes(share.heads, self.head_dim), _indexes(share.kv_heads, self.head_dim)
        columns = _indexes(share.columns)
        if isinstance(down := layer.down.weight, QuantizedWeight) and down.group_index is not None:
            # The MLP's columns may go in any order. In this one, act-order's groups stay whole.
            columns = down.group_index.argsort(stable=True)[columns]
        return replace(
            layer,
            query=layer.query.select_outputs(queries),
            key=layer.key.select_outputs(keys),
            value=layer.value.select_outputs(keys),
            output=self._addend(layer.output, queries),
            gate=layer.gate and layer.gate.select_outputs(columns),
            up=layer.up.select_outputs(columns),
            down=self._addend(layer.down, columns),
        )

    def outputs(self) -> OutputWeights:
        weights = self.source.outputs()
        return replace(weights, head=weights.head.select_outputs(_indexes(self.share.vocabulary)))

    def _addend(self, part: Projection, inputs: Tensor) -> Projection:
        """The ranks' results add up to the whole, so only one has the bias."""
        weight = part.weight
        return Projection(
            select_inputs(weight, inputs) if isinstance(weight, QuantizedWeight) else weight[:, inputs],
            None if self.share.rank else part.bias,
        )


class ShardedGraph(DecoderGraph):
    """Rank 0 embeds the tokens for all. From then on every rank has the same `hidden` between layers."""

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

    def ops(self, weights: WeightSource) -> Iterator[Op]:
        if self._rank == 0:
            yield from self.input_ops(weights.inputs())
        yield self._broadcast
        yield from self.later_ops(weights, range(self.spec.num_hidden_layers))

    def layer_ops(self, index: int, layer: LayerWeights) -> Iterator[Op]:
        """Rank 0 adds to the residual and the others overwrite theirs, so that the sum holds it once."""
        summed = True
        for op in super().layer_ops(index, layer):
            if not (isinstance(op, Linear) and op.accumulate):
                yield op
                continue
            yield replace(op, accumulate=self._rank == 0 or not summed)
            summed = op.x == self.expanded or not self.spec.parallel_residual
            if summed:
                yield self._all_reduce


def select_inputs(weight: QuantizedWeight, inputs: Tensor) -> QuantizedWeight:
    """The weight of some inputs alone, with the same codes. It keeps only the groups that they are in."""
    first, count, bits = int(inputs[0]), len(inputs), weight.bits
    if (first | count) % 32 == 0 and torch.equal(inputs, torch.arange(first, first + count)):
        codes = weight.codes[first * bits // 32 : (first + count) * bits // 32].clone()  # whole words
    else:
        codes = pack_bits(weight.unpack()[inputs], bits)
    groups, index = weight.input_groups()[inputs].unique(return_inverse=True)
    size = min(weight.group_size, count)
    order = None if torch.equal(index, torch.arange(count) // size) else index
    return QuantizedWeight(codes, weight.scales[groups], weight.zeros[groups], bits, count, size, order)


def _indexes(items: range, width: int = 1) -> Tensor:
    return torch.arange(items.start * width, items.stop * width)
