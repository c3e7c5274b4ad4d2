"""Which of a layer's projections are rounded together, and how they make up the matrices of the file."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import torch

from halfbyte.kernels.ops import Linear, Projection
from halfbyte.kernels.weight import QuantizedWeight
from halfbyte.loaders.checkpoints.native import Matrix, NativeCheckpoint
from halfbyte.loaders.spec import LayerWeights
from halfbyte.modules.quantize.interpreter import WindowOp


class LayerMatrices:
    """Projections are known by their weights: a block may change a bias, but hands on the weight itself."""

    def __init__(self, checkpoint: NativeCheckpoint, index: int, layer: LayerWeights) -> None:
        self._matrices: list[tuple[Matrix, list[Projection]]] = [
            (matrix, [weights.linears[role] for role in matrix.outputs])
            for block, weights in zip(checkpoint.spec.layers[index], layer, strict=True)
            for matrix in checkpoint.matrices(index, block)
        ]
        self._rounded: dict[int, QuantizedWeight] = {}

    def jobs(self, ops: Sequence[WindowOp]) -> dict[int, tuple[Projection, ...]]:
        """The projections to round at a Linear, by its position. Small linears are in none.

        A file's matrix has one order of inputs, so all its parts are rounded at the first op that has one.
        """
        waiting = {id(part.weight): parts for _, parts in self._matrices for part in parts}
        jobs = {}
        for position, op in enumerate(ops):
            own = [part for part in op.parts if id(part.weight) in waiting] if isinstance(op, Linear) else []
            fused = [other for part in own for other in waiting[id(part.weight)]]
            if parts := [part for part in (*own, *fused) if waiting.pop(id(part.weight), None)]:
                jobs[position] = tuple(parts)
        return jobs

    def put(self, parts: Sequence[Projection], weight: QuantizedWeight) -> None:
        """Takes the rounded weight of these parts side by side."""
        for part, end in zip(parts, accumulate(part.weight.shape[0] for part in parts), strict=True):
            self._rounded[id(part.weight)] = weight.select_outputs(slice(end - part.weight.shape[0], end))

    def with_rounded(self, op: Linear) -> Linear:
        """The op as the quantized model has it, dequantized once and not for every batch."""
        parts = (
            replace(part, weight=new.dequantize().contiguous())
            if (new := self._rounded.get(id(part.weight)))
            else part
            for part in op.parts
        )
        return replace(op, parts=tuple(parts))

    def in_file(self) -> dict[str, QuantizedWeight]:
        """Every matrix by its name, once all the parts are rounded."""
        found = {}
        for matrix, parts in self._matrices:
            first, *others = weights = [self._rounded[id(part.weight)] for part in parts]
            if others:
                fields = {
                    name: torch.cat([w.tensors()[name] for w in weights], 1) for name in first.tensors()
                }
                file_order = torch.cat(list(matrix.rows().values())).argsort()
                first = first.with_tensors(fields).select_outputs(file_order)
            found[matrix.linear.name] = first
        return found
