"""What every block takes and gives."""

from collections.abc import Mapping
from dataclasses import dataclass

from halfbyte.kernels.ops import Linear, Norm, Op, Projection

Shapes = Mapping[str, tuple[int, int]]  # each linear's outputs and inputs, by role


@dataclass(frozen=True, slots=True)
class BlockWeights:
    norm: Norm  # of the residual stream, before the block or after it
    linears: Mapping[str, Projection]  # by role; a matrix that a file holds fused arrives split
    norms: Mapping[str, Norm]  # inside the block, by role


@dataclass(frozen=True, slots=True)
class Branch:
    """A block's ops. The last is kept apart, since the layer decides when the residual stream changes."""

    ops: tuple[Op, ...]
    add: Linear  # adds the block's result to the residual stream
