"""Fuses the preparing of a linear's input into the launch that makes it, in decode steps.

csrc/handoff.cuh has the method. Here each linear is paired with the last op that wrote its input.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.nn import functional

from halfbyte.kernels.cuda.attention import CudaAttention
from halfbyte.kernels.cuda.encoder_attention import CudaEncoderAttention
from halfbyte.kernels.cuda.experts import CudaExperts
from halfbyte.kernels.cuda.linear import Handoff, Product
from halfbyte.kernels.cuda.matrices import TiledMatrix, dequantized_pieces
from halfbyte.kernels.cuda.recurrent import CudaConvolve, CudaDeltaRule
from halfbyte.kernels.cuda.rows import (
    CudaElementwise,
    CudaKeepOutputRows,
    CudaLookup,
    CudaNormalize,
    CudaPaste,
)
from halfbyte.kernels.cuda.variants import TILE
from halfbyte.kernels.cuda.workspace import Destination, Moments, Workspace
from halfbyte.kernels.fusing import Combine
from halfbyte.kernels.ops import Buffer

# These hand nothing on, so a linear that reads what they wrote prepares its own input.
PlainOp = (
    CudaLookup
    | CudaNormalize
    | CudaElementwise
    | CudaExperts
    | CudaConvolve
    | CudaDeltaRule
    | CudaEncoderAttention
)
CudaOp = PlainOp | Product | CudaAttention | CudaKeepOutputRows | CudaPaste
# Gives the moments of a buffer's present rows, and makes some launch write them. Its argument says that they
# are for a layer norm, which wants them taken about an estimate of the mean.
Measure = Callable[[bool], Moments]


def link(ops: Iterable[CudaOp], workspace: Workspace) -> None:
    """`ops` follow each other with no callback between them."""
    makers: dict[Buffer, tuple[Handoff | CudaAttention, Measure]] = {}  # that have no reader yet
    measures: dict[Buffer, Measure] = {}
    linears: dict[Product | None, _Linear] = {}
    for op in ops:
        if isinstance(op, CudaKeepOutputRows | CudaPaste):  # a decode step keeps every row as it is
            continue
        previous = measures.pop(op.out, None)
        makers.pop(op.out, None)
        if isinstance(op, CudaAttention):
            makers[op.out] = op, op.measure_output
        elif isinstance(op, Product):
            linear = linears[op] = _Linear(op, workspace, linears.get(op.leader))
            maker, measure = makers.get(op.x, (None, None))
            if linear.leader:
                if linear.leader.product.handoff.source is not None:
                    linear.receive(linear.leader.measure_input)
            # Attention applies no norm's weight.
            elif maker and measure and linear.quantized and (isinstance(maker, Handoff) or op.norm is None):
                maker.destination = linear.receive(measure)
                del makers[op.x]
            else:
                measures[op.x] = linear.measure_input
            writes_rows = op.writes_all and (op.combine == Combine.STORE or previous)
            if linear.quantized and (writes_rows or linear.gate):
                measures[op.out] = partial(linear.measure_output, previous)
                makers[op.out] = op.handoff, measures[op.out]


@dataclass
class _Linear:
    """Fills in a product's Handoff, as far as its neighbours ask for it."""

    product: Product
    workspace: Workspace
    leader: "_Linear | None"

    @property
    def gate(self) -> "_Linear | None":
        """The product whose results this one multiplies, if both read the same input."""
        return self.leader if self.product.combine == Combine.MULTIPLY else None

    @property
    def quantized(self) -> bool:
        return isinstance(self.product.matrix, TiledMatrix)

    def receive(self, measure: Measure) -> Destination:
        """Makes the product take its input ready-made, and says how it wants it."""
        product, handoff, norm = self.product, self.product.handoff, self.product.norm
        matrix, centered = product.matrix, norm is not None and norm.centered
        assert isinstance(matrix, TiledMatrix)
        handoff.source = self.workspace.handed(product.x, matrix.shape[1], matrix.padding)
        handoff.input = measure(centered)
        weights = None
        if norm is not None:
            weights, handoff.gain = norm.weight / norm.gain, handoff.gain * norm.gain
            if centered:
                handoff.mean_weights = self._weighed[1]
            handoff.bias = self._bias if norm.bias is not None else handoff.bias
        # Sorted, the padding comes first and then the place of each input.
        places = None if matrix.order is None else matrix.order.argsort()[-product.x.width :].int()
        return Destination(handoff.source, places, weights)

    def measure_input(self, centered: bool = False) -> Moments:
        """The input's moments. Unless they came with it, `prepare` writes them, about its norm's mean."""
        handoff = self.product.handoff
        if handoff.input.values is None:
            handoff.input = self.leader.measure_input() if self.leader else self.workspace.moments(1)
        return handoff.input

    def measure_output(self, previous: Measure | None, centered: bool) -> Moments:
        """The output's moments. The first to ask sets their origin, and a reader comes before any adder."""
        product, handoff = self.product, self.product.handoff
        if handoff.output.values is None:
            self.measure_input()
            if previous and product.combine == Combine.ADD:
                handoff.previous = previous(centered)
            handoff.output = self.workspace.moments(product.matrix.shape[0] // TILE)
            handoff.centered = centered
            handoff.bounds = self._bounds()
        return handoff.output

    def _bounds(self) -> Tensor:
        """`bounds` in csrc/tile.cuh. They hold because no activation is larger than its argument."""
        lengths, bias, product = self._weighed[0], self._bias, self.product
        zero, one = lengths.new_zeros(()), lengths.new_ones(())
        if product.gated:
            pairs = torch.stack([lengths, bias.abs()], 1).view(-1, 4).amax(0)
            return torch.cat([pairs, zero[None]])
        if self.gate:
            factors = (self.gate._weighed[0], self.gate._bias.abs(), lengths, bias.abs())
            return torch.stack([*(factor.max() for factor in factors), zero])
        mean = zero if product.activated else bias[: product.out.width].mean()
        return torch.stack([lengths.max(), bias.abs().max(), zero, one, mean])

    @cached_property
    def _bias(self) -> Tensor:
        """The linear's own, and what its norm's bias adds to each output."""
        own = self.product.bias
        return self._weighed[2] if own is None else self._weighed[2] + own

    @cached_property
    def _weighed(self) -> list[Tensor]:
        """For each output: the length and the sum of its weights times the norm's, and of the norm's bias."""
        product, norm = self.product, self.product.norm
        matrix, gpu = product.matrix, self.workspace.gpu
        assert isinstance(matrix, TiledMatrix)

        def in_order(values: Tensor) -> Tensor:
            padded = functional.pad(values, (0, matrix.shape[1] - len(values) + 1))  # so that -1 finds a zero
            return padded[:-1] if matrix.order is None else padded[matrix.order.long()]

        gain = 1.0 if norm is None else norm.gain
        weight = in_order(gpu.empty(product.x.width).fill_(1) if norm is None else norm.weight / gain)
        bias = None if norm is None or norm.bias is None else in_order(norm.bias)
        pieces = []
        for halves in dequantized_pieces(gpu, matrix):
            shifts = weight.new_zeros(len(halves)) if bias is None else (halves * bias).sum(1)
            weighed = halves * weight
            pieces.append(torch.stack([weighed.norm(dim=1) * gain, weighed.sum(1) * gain, shifts]))
        lengths, sums, shifts = torch.cat(pieces, 1) * matrix.gain
        return [lengths.abs(), sums, shifts]  # a gain may be negative
