"""The fused operations that a model is written in. They are plain data; a backend gives them meaning."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from halfbyte.kernels.weight import QuantizedWeight, Weight

Activation = Literal["relu", "gelu", "gelu_tanh", "silu"]
NormKind = Literal["rms", "layer"]


@dataclass(frozen=True, slots=True)
class Buffer:
    """Activations between ops: `width` values for each row of the batch."""

    name: str
    width: int


@dataclass(frozen=True, slots=True, eq=False)
class Norm:
    kind: NormKind
    weight: Tensor  # [width]
    bias: Tensor | None
    eps: float


@dataclass(frozen=True, slots=True, eq=False)
class Projection:
    weight: Weight
    bias: Tensor | None = None  # [out_features]

    def select_outputs(self, outputs: Tensor) -> "Projection":
        """A copy with some outputs alone."""
        weight = self.weight
        return Projection(
            weight.select_outputs(outputs) if isinstance(weight, QuantizedWeight) else weight[outputs],
            None if self.bias is None else self.bias[outputs],
        )


@dataclass(frozen=True, slots=True)
class Rotary:
    """Turns pair i of each head by position * frequencies[i]; dimensions past the pairs stay as they are."""

    frequencies: tuple[float, ...]
    interleaved: bool = False  # pair i is (2i, 2i + 1) as in GPT-J, and otherwise (i, i + pairs)
    magnitude: float = 1.0  # multiplies the cosine and the sine (YaRN)


@dataclass(frozen=True, slots=True, eq=False)
class Lookup:
    """out = table[token], or with `by_position` out += table[position]."""

    out: Buffer
    table: Weight  # [entries, out.width]
    by_position: bool = False
    tied: bool = False  # a later Linear may have this very object as its one weight; it is then held once

    def __post_init__(self) -> None:
        if isinstance(self.table, QuantizedWeight) and self.table.zeros is not None:
            raise ValueError("embeddings cannot have zero-points")


@dataclass(frozen=True, slots=True, eq=False)
class Linear:
    """out = activation(norm(x) @ W.T + bias), added to out if `accumulate`. x and out are different buffers.

    The outputs of `parts` lie side by side. If `gated` there are two parts, and the result is
    activation(first) * second, never accumulated. Parts may differ in bits, groups and act-order, and some
    may be float.
    """

    x: Buffer
    out: Buffer
    parts: tuple[Projection, ...]
    norm: Norm | None = None
    activation: Activation | None = None
    gated: bool = False
    accumulate: bool = False


@dataclass(frozen=True, slots=True, eq=False)
class Normalize:
    """out = norm(x), in place if they are the same buffer."""

    x: Buffer
    out: Buffer
    norm: Norm


@dataclass(frozen=True, slots=True, eq=False)
class Attention:
    """Norms and rotates queries and keys, appends keys and values to this op's own pages, and attends.

    It may overwrite `qkv`. Raises ValueError for a soft cap or sinks that make no sense.
    """

    qkv: Buffer  # heads queries, then kv_heads keys, then kv_heads values, each head_dim wide
    out: Buffer  # heads * head_dim
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rotary: Rotary | None = None
    query_norm: Norm | None = None  # over one head, before the rotation
    key_norm: Norm | None = None
    window: int | None = None  # a token sees this many tokens, itself included
    softcap: float | None = None  # a scaled score s becomes softcap * tanh(s / softcap)
    sinks: Tensor | None = None  # [heads]: one more logit in each softmax, unscaled and with no value

    def __post_init__(self) -> None:
        if self.softcap is not None and not 0 < self.softcap < math.inf:
            raise ValueError(f"a soft cap on scores must be positive and finite, not {self.softcap}")
        if self.sinks is not None and self.sinks.shape != (self.heads,):
            raise ValueError(f"sinks of shape {list(self.sinks.shape)} do not suit {self.heads} heads")


@dataclass(frozen=True, slots=True, eq=False)
class KeepOutputRows:
    """Drops every row but the batch's `output_rows` from `buffers`. Later ops run on those rows alone."""

    buffers: tuple[Buffer, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Callback:
    """Calls `function` with the step's rows of `buffer`, if there are any, to read or to change in place."""

    buffer: Buffer
    function: Callable[[Tensor], None]


Op = Lookup | Linear | Normalize | Attention | KeepOutputRows | Callback
