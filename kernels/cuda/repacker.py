"""Chooses each weight's layout on the card, and holds tied embeddings once."""

from collections.abc import Sequence

import torch
from torch import Tensor

from halfbyte.kernels.cuda.gpu import Gpu
from halfbyte.kernels.cuda.matrices import HalfMatrix, TiledMatrix, repack_floats, repack_zero_points
from halfbyte.kernels.cuda.tables import TableMatrix, repack_table
from halfbyte.kernels.ops import Lookup
from halfbyte.kernels.weight import QuantizedWeight, Weight

HALF_TYPES = (torch.float16, torch.bfloat16)


class Repacker:
    """It refers to the tied weights that it has seen, so it lasts only while a program is compiled."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._tied: list[tuple[Weight, TableMatrix | HalfMatrix]] = []

    def matrix(self, weights: Sequence[Weight], gated: bool) -> TiledMatrix | HalfMatrix:
        """One matrix from weights of one layout. If `gated`, the outputs of the two alternate."""
        for weight, matrix in self._tied:
            if len(weights) == 1 and weights[0] is weight:
                return matrix
        if quantized := [weight for weight in weights if isinstance(weight, QuantizedWeight)]:
            repack = repack_zero_points if quantized[0].table is None else repack_table
            return repack(self._gpu, quantized, gated)
        return repack_floats(self._gpu, [weight for weight in weights if isinstance(weight, Tensor)], gated)

    def embeddings(self, op: Lookup) -> TableMatrix | HalfMatrix | Tensor:
        """A product would round float32 embeddings, so those are never shared."""
        table = op.table
        matrix: TableMatrix | HalfMatrix
        if isinstance(table, QuantizedWeight):
            matrix = repack_table(self._gpu, [table], gated=False)
        elif op.tied and table.dtype in HALF_TYPES:
            matrix = repack_floats(self._gpu, [table], gated=False)
        else:
            return self._gpu.keep(table, None if table.dtype in HALF_TYPES else torch.float32)
        if op.tied:
            self._tied.append((table, matrix))
        return matrix
