"""The attention mixer: causal self-attention with grouped queries, over all earlier tokens or a window."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch

from halfbyte.kernels.ops import (
    KV_STEP_BYTES,
    Attention,
    Buffer,
    Linear,
    Multiply,
    Norm,
    Op,
    Projection,
    QueryGrowth,
    Rotary,
)
from halfbyte.loaders.blocks.block import BaseBlock, BlockWeights, Branch, Shapes, TensorShapes
from halfbyte.loaders.cache_shape import CacheShape


@dataclass(frozen=True, slots=True, kw_only=True)
class SelfAttention(BaseBlock):
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    rotary: Rotary | None = None
    scale: float | None = None  # of the scores; None is head_dim ** -0.5
    sliding_window: int | None = None
    qk_norm: bool = False  # each head's queries and keys are normed before they are rotated
    value_norm_eps: float | None = None  # each head's values get an RMS norm that has no weights
    softcap: float | None = None  # of the scores
    sinks: bool = False  # each head's softmax has one more logit, which is learned
    gated: bool = False  # the heads' results are multiplied by the sigmoid of one more projection
    keys_as_values: bool = False  # the key projection gives the values too
    query_growth: QueryGrowth | None = None
    lends: str | None = None  # a name for its keys and values
    borrows: str | None = None  # the name of an earlier layer's, which it reads in place of its own
    both_ways: bool = False  # a picture's tokens all see each other, if its tower asks for that

    @property
    def qkv_roles(self) -> tuple[str, ...]:
        """The linears whose outputs lie side by side as attention's input."""
        if self.borrows:
            return ("query",)
        return "query", "key", "key" if self.keys_as_values else "value"

    def linear_shapes(self, hidden_size: int) -> Shapes:
        queries, keys = self.num_attention_heads * self.head_dim, self.num_key_value_heads * self.head_dim
        shapes = dict.fromkeys(("query", "gate") if self.gated else ("query",), (queries, hidden_size))
        shapes |= dict.fromkeys(self.qkv_roles[1:], (keys, hidden_size))
        return shapes | {"output": (hidden_size, queries)}

    def norm_widths(self, hidden_size: int) -> Mapping[str, int]:
        return dict.fromkeys(self.qkv_roles[:2], self.head_dim) if self.qk_norm else {}

    def tensor_shapes(self, hidden_size: int) -> TensorShapes:
        return {"sinks": (self.num_attention_heads,)} if self.sinks else {}

    @property
    def cache(self) -> CacheShape:
        """A key and a value for each KV head."""
        if self.borrows:
            return CacheShape(window=self.sliding_window or 0)
        size, window = 4 * self.num_key_value_heads * self.head_dim, self.sliding_window
        saving = size - 2 * self.num_key_value_heads * (self.head_dim + KV_STEP_BYTES)
        if window:
            return CacheShape(window_bytes=size, window=window, window_saving=saving)
        return CacheShape(size, full_saving=saving)

    @property
    def widest_activation(self) -> int:
        return (
            self.num_attention_heads + (0 if self.borrows else 2 * self.num_key_value_heads)
        ) * self.head_dim

    def branch(self, hidden: Buffer, norm: Norm | None, weights: BlockWeights) -> Branch:
        linears = weights.linears
        qkv = Buffer("qkv", self.widest_activation)
        attended = Buffer("attended", self.num_attention_heads * self.head_dim)
        parts = tuple(self._key(linears[role]) if role == "key" else linears[role] for role in self.qkv_roles)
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
            softcap=self.softcap,
            sinks=weights.tensors.get("sinks"),
            value_norm=self._value_norm(),
            query_growth=self.query_growth,
            lends=self.lends,
            borrows=self.borrows,
            both_ways=self.both_ways,
        )
        ops: tuple[Op, ...] = Linear(hidden, qkv, parts, norm), attend
        if self.gated:
            gate = Buffer("attention_gate", attended.width)
            ops += Linear(hidden, gate, (linears["gate"],), norm), Multiply(attended, gate, sigmoid=True)
        return Branch(ops, (Linear(attended, hidden, (linears["output"],), accumulate=True),))

    def _value_norm(self) -> Norm | None:
        if self.value_norm_eps is None or self.borrows:
            return None
        return Norm("rms", torch.ones(self.head_dim), None, self.value_norm_eps)

    def _key(self, key: Projection) -> Projection:
        """The key projection without the bias of its unrotated dimensions.

        That bias adds the same to all of a query's scores, so a plain softmax ignores it. Training lets it
        drift (to 40 in Pythia), and it would then cost 16-bit keys most of their precision.
        """
        if key.bias is None or self.qk_norm or self.softcap or self.sinks or self.keys_as_values:
            return key
        bias = key.bias.reshape(-1, self.head_dim).clone()
        bias[:, 2 * len(self.rotary.frequencies) if self.rotary else 0 :] = 0
        return replace(key, bias=bias.flatten())
