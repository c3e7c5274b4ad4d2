"""The gated DeltaNet mixer: a short convolution, then the delta rule on a matrix of state for each head."""

from collections.abc import Mapping
from dataclasses import dataclass

from halfbyte.kernels.ops import Activation, Buffer, Convolve, DeltaRule, Linear, Norm
from halfbyte.loaders.blocks.block import STATE_BYTES, BaseBlock, BlockWeights, Branch, Shapes, TensorShapes
from halfbyte.loaders.cache_shape import CacheShape


@dataclass(frozen=True, slots=True, kw_only=True)
class DeltaNet(BaseBlock):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    taps: int
    activation: Activation = "silu"  # after the convolution
    cycled: bool = False  # value head j reads key head j % key_heads

    @property
    def convolved_width(self) -> int:
        """Queries, keys and values."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    def linear_shapes(self, hidden_size: int) -> Shapes:
        keys, values = self.key_heads * self.key_dim, self.value_heads * self.value_dim
        return {
            "query": (keys, hidden_size),
            "key": (keys, hidden_size),
            "value": (values, hidden_size),
            "gate": (values, hidden_size),
            "output": (hidden_size, values),
        }

    def small_shapes(self, hidden_size: int) -> Shapes:
        """The delta rule's b and a: how strongly a token is written, and how much is forgotten first."""
        return dict.fromkeys(("write", "forget"), (self.value_heads, hidden_size))

    def norm_widths(self, hidden_size: int) -> Mapping[str, int]:
        return {"output": self.value_dim}

    def tensor_shapes(self, hidden_size: int) -> TensorShapes:
        heads = (self.value_heads,)
        return {"taps": (self.convolved_width, self.taps), "log_decay": heads, "decay_bias": heads}

    @property
    def cache(self) -> CacheShape:
        values = self.convolved_width * (self.taps - 1) + self.value_heads * self.key_dim * self.value_dim
        return CacheShape(state_bytes=STATE_BYTES * values)

    @property
    def widest_activation(self) -> int:
        return self.convolved_width + self.value_heads * (self.value_dim + 2)

    def branch(self, hidden: Buffer, norm: Norm | None, weights: BlockWeights) -> Branch:
        linears, tensors = {**weights.linears, **weights.small_linears}, weights.tensors
        projected = Buffer("projected", self.widest_activation)
        convolved = Buffer("convolved", self.convolved_width)
        recalled = Buffer("recalled", self.value_heads * self.value_dim)
        parts = tuple(linears[role] for role in ("query", "key", "value", "gate", "write", "forget"))
        rule = DeltaRule(
            convolved,
            projected,
            recalled,
            self.key_heads,
            self.value_heads,
            self.key_dim,
            self.value_dim,
            -tensors["log_decay"].exp(),
            tensors["decay_bias"],
            weights.norms["output"],
            self.cycled,
        )
        convolve = Convolve(projected, convolved, tensors["taps"], activation=self.activation)
        return Branch(
            (Linear(hidden, projected, parts, norm), convolve, rule),
            (Linear(recalled, hidden, (linears["output"],), accumulate=True),),
        )
