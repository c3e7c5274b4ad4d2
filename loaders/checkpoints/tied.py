"""Tied embeddings, read once and given to both the lookup and the head, so that a backend holds them once."""

from dataclasses import replace

from halfbyte.kernels.weight import Weight
from halfbyte.loaders.checkpoints.native import NativeCheckpoint
from halfbyte.loaders.spec import InputWeights, LayerWeights, OutputWeights


class TiedWeights:
    """A WeightReader for a checkpoint whose head is its token table. It keeps the table in between."""

    def __init__(self, checkpoint: NativeCheckpoint) -> None:
        self._checkpoint = checkpoint
        self._table: Weight | None = None

    def inputs(self) -> InputWeights:
        weights = self._checkpoint.inputs()
        self._table = weights.tokens
        return replace(weights, tied=True)

    def layer(self, index: int) -> LayerWeights:
        return self._checkpoint.layer(index)

    def outputs(self) -> OutputWeights:
        table, self._table = self._table, None
        return self._checkpoint.outputs(table)
