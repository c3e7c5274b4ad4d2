"""Which of a layer's projections are rounded together, and how they make up the matrices of the file."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from halfbyte.kernels.ops import Linear, Projection
from halfbyte.kernels.weight import Weight
from halfbyte.loaders.checkpoints.native import Matrix, NativeCheckpoint
from halfbyte.loaders.spec import LayerWeights
from halfbyte.modules.quantize.interpreter import WindowOp
from halfbyte.modules.quantize.rounding.gptq import as_floats, joined
from halfbyte.modules.quantize.rounding.grids import Grid


class Form(NamedTuple):
    """How the file holds a matrix."""

    grid: Grid | None  # None is 16 bits
    columns: Tensor | None = None  # its column j is input columns[j]


class LayerMatrices:
    """Projections are known by their sites. `forms` go by the matrices' names."""

    def __init__(
        self, checkpoint: NativeCheckpoint, index: int, layer: LayerWeights, forms: Mapping[str, Form]
    ) -> None:
        self._matrices: list[tuple[Matrix, list[Projection]]] = [
            (matrix, [weights.linears[role] for role in matrix.outputs])
            for block, weights in zip(checkpoint.spec.layers[index], layer, strict=True)
            for matrix in checkpoint.matrices(index, block)
        ]
        self._checkpoint = checkpoint
        self._forms = {part.site: forms[one.linear.name] for one, parts in self._matrices for part in parts}
        self._rounded: dict[str | None, Weight] = {}

    def form(self, part: Projection) -> Form:
        return self._forms[part.site]

    def jobs(self, ops: Sequence[WindowOp]) -> dict[int, tuple[Projection, ...]]:
        """The projections to round at a Linear, by its position. Small linears are in none.

        A file's matrix has one order of inputs, so all its parts are rounded at the first op that has one.
        """
        waiting = {part.site: parts for _, parts in self._matrices for part in parts}
        jobs = {}
        for position, op in enumerate(ops):
            own = [part for part in op.parts if part.site in waiting] if isinstance(op, Linear) else []
            fused = [other for part in own for other in waiting[part.site]]
            if parts := [part for part in (*own, *fused) if waiting.pop(part.site, None)]:
                jobs[position] = tuple(parts)
        return jobs

    def put(self, parts: Sequence[Projection], weights: Sequence[Weight]) -> None:
        """Takes the parts' rounded weights, with their columns in the file's order."""
        self._rounded.update(zip((part.site for part in parts), weights, strict=True))

    def with_rounded(self, op: Linear) -> Linear:
        """The op as the quantized model has it, dequantized once and not for every batch."""

        def rounded(part: Projection) -> Projection:
            weight, columns = as_floats(self._rounded[part.site]), self.form(part).columns
            return replace(
                part, weight=weight.contiguous() if columns is None else weight[:, columns.argsort()]
            )

        return replace(
            op, parts=tuple(rounded(one) if one.site in self._rounded else one for one in op.parts)
        )

    def in_file(self) -> dict[str, Weight]:
        """Every matrix by its name, once all the parts are rounded."""
        found = {}
        for matrix, parts in self._matrices:
            weight = self._rounded[parts[0].site]
            if len(parts) > 1:
                fused = Projection(joined([self._rounded[part.site] for part in parts]))
                weight = fused.select_outputs(_file_order(matrix)).weight
            found[matrix.linear.name] = weight
        return found

    def changed_biases(self, ops: Sequence[WindowOp]) -> dict[str, Tensor]:
        """By their tensors' names, the biases from which a block has dropped a part that changes nothing."""
        used = {part.site: part.bias for op in ops if isinstance(op, Linear) for part in op.parts}
        found = {}
        for matrix, parts in self._matrices:
            biases = [bias for part in parts if (bias := used.get(part.site)) is not None]
            if len(biases) == len(parts) and any(used[part.site] is not part.bias for part in parts):
                found[self._checkpoint.bias_name(matrix.linear)] = torch.cat(biases)[_file_order(matrix)]
        return found


def _file_order(matrix: Matrix) -> Tensor:
    """For each of the matrix's outputs, its place when the parts lie side by side."""
    return torch.cat(list(matrix.rows().values())).argsort()
