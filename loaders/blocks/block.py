"""What every block takes and gives."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from halfbyte.kernels.ops import Buffer, Experts, Linear, Norm, Normalize, Op, Projection
from halfbyte.loaders.cache_shape import CacheShape

Shapes = Mapping[str, tuple[int, int]]  # each linear's outputs and inputs, by role
TensorShapes = Mapping[str, tuple[int, ...]]

STATE_BYTES = 4  # recurrent state is float32


@dataclass(frozen=True, slots=True)
class BlockWeights:
    """Each mapping is by role. A matrix that a file holds fused arrives split."""

    norm: Norm | None  # of the residual stream, before the block or after it
    linears: Mapping[str, Projection]
    norms: Mapping[str, Norm]  # inside the block
    small_linears: Mapping[str, Projection] = field(default_factory=dict)
    tensors: Mapping[str, Tensor] = field(default_factory=dict)  # float32
    branch_norm: Norm | None = None  # of the block's result, before it is added
    stream_scale: float = 1.0  # multiplies the residual stream after the block


@dataclass(frozen=True, slots=True)
class Branch:
    """A block's ops. The last are kept apart, since the layer decides when the residual stream changes."""

    ops: tuple[Op, ...]
    # Each adds a part of the block's result to the residual stream. Only the first may read that stream.
    adds: tuple[Linear | Experts | Normalize, ...]


class BaseBlock(ABC):
    __slots__ = ()

    @abstractmethod
    def linear_shapes(self, hidden_size: int) -> Shapes:
        """The linears that a quantized model has quantized, in about the order in which they run."""

    def small_shapes(self, hidden_size: int) -> Shapes:
        """The linears that are never rounded, such as a router: they weigh little and decide much."""
        return {}

    def norm_widths(self, hidden_size: int) -> Mapping[str, int]:
        """The norms inside it."""
        return {}

    def tensor_shapes(self, hidden_size: int) -> TensorShapes:
        """The weights that are neither linears nor norms."""
        return {}

    @property
    def cache(self) -> CacheShape:
        """What it keeps of each sequence."""
        return CacheShape()

    @property
    def kv_bytes_per_token(self) -> int:
        return self.cache.full_bytes + self.cache.window_bytes

    @property
    @abstractmethod
    def widest_activation(self) -> int:
        """The values in a row of its widest buffer."""

    @abstractmethod
    def branch(self, hidden: Buffer, norm: Norm | None, weights: BlockWeights) -> Branch:
        """Its ops, which read the residual stream `hidden` under `norm`."""
