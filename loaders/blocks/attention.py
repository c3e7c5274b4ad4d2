"""The attention mixer: causal self-attention with grouped queries, over all earlier tokens or a window."""

from collections.abc import Mapping
from dataclasses import dataclass

from halfbyte.kernels.ops import Attention, Buffer, Linear, Norm, Projection, Rotary
from halfbyte.loaders.blocks.block import BlockWeights, Branch, Shapes
from halfbyte.loaders.cache_shape import CacheShape


@dataclass(frozen=True, slots=True, kw_only=True)
class SelfAttention:
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rotary: Rotary | None = None
    scale: float | None = None  # of the scores; None is head_dim ** -0.5
    sliding_window: int | None = None
    qk_norm: bool = False  # each head's queries and keys are normed before they are rotated

    def linear_shapes(self, hidden_size: int) -> Shapes:
        queries, keys = self.num_attention_heads * self.head_dim, self.num_key_value_heads * self.head_dim
        return {
            "query": (queries, hidden_size),
            "key": (keys, hidden_size),
            "value": (keys, hidden_size),
            "output": (hidden_size, queries),
        }

    @property
    def norm_widths(self) -> Mapping[str, int]:
        return {"query": self.head_dim, "key": self.head_dim} if self.qk_norm else {}

    @property
    def kv_bytes_per_token(self) -> int:
        """A key and a value for each KV head, in 16 bits."""
        return 4 * self.num_key_value_heads * self.head_dim

    @property
    def cache(self) -> CacheShape:
        size, window = self.kv_bytes_per_token, self.sliding_window
        return CacheShape(window_bytes=size, window=window) if window else CacheShape(size)

    @property
    def widest_activation(self) -> int:
        return (self.num_attention_heads + 2 * self.num_key_value_heads) * self.head_dim

    def branch(self, hidden: Buffer, norm: Norm | None, weights: BlockWeights) -> Branch:
        linears = weights.linears
        qkv = Buffer("qkv", self.widest_activation)
        attended = Buffer("attended", self.num_attention_heads * self.head_dim)
        project = Linear(hidden, qkv, (linears["query"], self._key(linears["key"]), linears["value"]), norm)
        attend = Attention(
            qkv,
            attended,
            self.num_attention_heads,
            self.num_key_value_heads,
            self.head_dim,
            self.scale or self.head_dim**-0.5,
            self.rotary,
            weights.norms.get("query"),
            weights.norms.get("key"),
            self.sliding_window,
        )
        return Branch((project, attend), Linear(attended, hidden, (linears["output"],), accumulate=True))

    def _key(self, key: Projection) -> Projection:
        """The key projection without the bias of its unrotated dimensions.

        That bias adds the same to all of a query's scores, so the softmax ignores it. Training lets it drift
        (to 40 in Pythia), and it would then cost 16-bit keys most of their precision.
        """
        if key.bias is None or self.qk_norm:
            return key
        bias = key.bias.reshape(-1, self.head_dim).clone()
        bias[:, 2 * len(self.rotary.frequencies) if self.rotary else 0 :] = 0
        return Projection(key.weight, bias.flatten())
