"""One adapter's update of one product, on the card."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from halfbyte.kernels.adapter import JoinedUpdate
from halfbyte.kernels.cuda.gpu import Gpu, Launch
from halfbyte.kernels.cuda.matrices import gain_of
from halfbyte.kernels.cuda.rows import CudaNorm, norm_arguments
from halfbyte.kernels.cuda.variants import LOW_RANK, THREADS


@dataclass(frozen=True, slots=True)
class CudaLowRank:
    a: Tensor  # float16 [ranks, inputs]
    b: Tensor  # float16 [window, columns]
    firsts: Tensor  # int32 [columns]
    gain: float

    @classmethod
    def of(cls, gpu: Gpu, joined: JoinedUpdate) -> Self:
        a_gain, b_gain = gain_of(joined.a, 15), gain_of(joined.b, 15)
        a, b = (gpu.keep(values, torch.float16) for values in (joined.a / a_gain, joined.b.T / b_gain))
        return cls(a, b, gpu.keep(joined.firsts), a_gain * b_gain)


class Update(NamedTuple):
    """A CudaLowRank in a step."""

    weights: CudaLowRank
    row_adapters: Tensor
    adapter: int  # what `row_adapters` has for its rows
    reduced: Tensor  # room for each row times A

    def reduce(self, gpu: Gpu, x: Tensor, norm: CudaNorm | None, rows: int) -> None:
        weights, ranks = self.weights, len(self.weights.a)
        chosen = self.row_adapters, self.adapter
        arguments = (
            x,
            x.shape[1],
            *norm_arguments(norm),
            *chosen,
            weights.a,
            ranks,
            weights.gain,
            self.reduced,
        )
        gpu.launch(Launch(LOW_RANK, "reduce_ranks", (rows, -(-32 * ranks // THREADS)), THREADS, 0, arguments))

    def add(self, gpu: Gpu, sums: Tensor, first_column: int, row_scales: Tensor, gain: float) -> None:
        """`sums` times `gain` and `row_scales` are some of the product's columns."""
        weights, (rows, columns) = self.weights, sums.shape
        arguments = (
            *(self.reduced, len(weights.a), self.row_adapters, self.adapter),
            *(weights.b, weights.firsts, *weights.b.shape),
            *(sums, columns, first_column, row_scales, gain),
        )
        gpu.launch(Launch(LOW_RANK, "add_update", (rows, -(-columns // THREADS)), THREADS, 0, arguments))
