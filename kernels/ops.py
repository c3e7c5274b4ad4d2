"""The fused operations that a model is written in. They are plain data; a backend gives them meaning."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torch import Tensor

from halfbyte.kernels.batch import Pass
from halfbyte.kernels.weight import QuantizedWeight, Weight

Activation = Literal["relu", "gelu", "gelu_tanh", "silu"]
NormKind = Literal["rms", "layer"]

KV_STEP_BYTES = 2  # beside the 8-bit codes of a key or a value; see `Attention`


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
    site: str | None = None  # its name in an Adapter, whose update a Linear adds to that adapter's rows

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
    # Qwen's pairs take turns among a picture's time, row and column. So many follow each of the last two.
    grid_pairs: tuple[int, int] = (0, 0)
    # The settings that gave the frequencies, for a writer of files. No backend reads them.
    stated: Mapping[str, object] = field(default_factory=dict, compare=False, repr=False)

    @property
    def axes(self) -> list[int]:
        """For each pair, which of a row's `rotary_positions` turns it."""
        counts = (0, *self.grid_pairs)
        return [pair % 3 if pair // 3 < counts[pair % 3] else 0 for pair in range(len(self.frequencies))]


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
class Paste:
    """Writes one level of the batch's pictures into their rows, if it has that level.

    Level 0 replaces them, and any other is added. It comes before KeepOutputRows.
    """

    out: Buffer
    level: int = 0


@dataclass(frozen=True, slots=True, eq=False)
class Linear:
    """out = activation(norm(x) @ W.T + bias), added to out if `accumulate`. x and out are different buffers.

    The outputs of `parts` lie side by side. If `gated` there are two parts, and the result is
    activation(first) * second, never accumulated. Parts may differ in bits, groups and act-order, and some
    may be float. With `half_precision`, a backend may round float parts and their input to 16 bits if that
    is faster, as the CUDA kernels always do.
    """

    x: Buffer
    out: Buffer
    parts: tuple[Projection, ...]
    norm: Norm | None = None
    activation: Activation | None = None
    gated: bool = False
    accumulate: bool = False
    half_precision: bool = False


@dataclass(frozen=True, slots=True, eq=False)
class Normalize:
    """out = norm(x), added to out if `accumulate`. They may be the same buffer.

    If the norm is narrower than x, each run of its width is normed apart.
    """

    x: Buffer
    out: Buffer
    norm: Norm
    accumulate: bool = False

    def __post_init__(self) -> None:
        if self.x.width != self.out.width or self.x.width % len(self.norm.weight):
            raise ValueError(f"a norm of {len(self.norm.weight)} does not suit {self.x} and {self.out}")


@dataclass(frozen=True, slots=True, eq=False)
class Scale:
    """out *= factor, and then with a cap, out = cap * tanh(out / cap)."""

    out: Buffer
    factor: float
    cap: float | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Multiply:
    """out *= by, or with `sigmoid`, out *= sigmoid(by). They are different buffers.

    A `by` of one column multiplies the whole row. A wider one is read from `first_column` on.
    """

    out: Buffer
    by: Buffer
    first_column: int = 0
    sigmoid: bool = False

    def __post_init__(self) -> None:
        needed = 1 if self.by.width == 1 else self.out.width
        if not 0 <= self.first_column <= self.by.width - needed:
            raise ValueError(f"{self.by} has no {needed} columns from {self.first_column}")


@dataclass(frozen=True, slots=True)
class QueryGrowth:
    """Multiplies a query by 1 + rate * ln(1 + position // period)."""

    rate: float
    period: int


@dataclass(frozen=True, slots=True, eq=False)
class Attention:
    """Norms and rotates queries and keys, appends keys and values to this op's own pages, and attends.

    With a window, the pages are those of the batch's `window_table`, and `Limits.window_pages` in number.
    An op that `borrows` has no pages: it reads those of an earlier op of its program with the same KV heads
    and window, and its `qkv` holds queries alone.

    If `Limits.kv_bits` is 8, a token's key and its value for each KV head are each head_dim codes, from -127
    to 127, times one bfloat16 step: their largest size over 127, rounded up. A token attends to its own
    rounded key and value too, while queries and softmax weights are never rounded to 8 bits. To spread
    outliers, keys and queries are first mixed, after their norm and rotation, by an orthonormal
    Walsh-Hadamard transform, which changes no score. It is in Sylvester's order, on consecutive blocks whose
    size is the largest power of two that divides head_dim. Values are not mixed.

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
    value_norm: Norm | None = None
    query_growth: QueryGrowth | None = None
    lends: str | None = None  # a name for its pages
    borrows: str | None = None  # the name of the pages that it reads
    both_ways: bool = False  # a token also sees the later ones up to the batch's `last_seen`

    def __post_init__(self) -> None:
        if self.softcap is not None and not 0 < self.softcap < math.inf:
            raise ValueError(f"a soft cap on scores must be positive and finite, not {self.softcap}")
        if self.sinks is not None and self.sinks.shape != (self.heads,):
            raise ValueError(f"sinks of shape {list(self.sinks.shape)} do not suit {self.heads} heads")


@dataclass(frozen=True, slots=True, eq=False)
class EncoderAttention:
    """Each token attends to every token of its sequence, which lies whole in the step.

    It keeps nothing, reads no positions, and comes before KeepOutputRows.
    """

    qkv: Buffer  # the heads' queries, then their keys, then their values
    out: Buffer
    heads: int
    scale: float

    def __post_init__(self) -> None:
        if self.heads < 1 or self.out.width % self.heads or self.qkv.width != 3 * self.out.width:
            raise ValueError(f"{self.heads} heads do not suit {self.qkv} and {self.out}")

    @property
    def head_dim(self) -> int:
        return self.out.width // self.heads


@dataclass(frozen=True, slots=True, eq=False)
class Convolve:
    """out = activation(a causal convolution of each of the first columns of x along its sequence).

    Its state, in each of the program's slots, is the inputs of the last taps - 1 tokens.
    """

    x: Buffer
    out: Buffer  # another buffer, no wider than x
    weight: Tensor  # [out.width, taps]; the last tap is the token's own
    bias: Tensor | None = None
    activation: Activation | None = None

    def __post_init__(self) -> None:
        if self.weight.ndim != 2 or not len(self.weight) == self.out.width <= self.x.width:
            raise ValueError(f"taps of shape {list(self.weight.shape)} do not suit {self.x} and {self.out}")


@dataclass(frozen=True, slots=True, eq=False)
class DeltaRule:
    """The gated delta rule. Its state, in each slot, is a float32 S [key_dim, value_dim] for each value head.

    q and k are divided by sqrt(their sum of squares + 1e-6), and q by sqrt(key_dim) too. For each token:

        S *= exp(decay * softplus(a + decay_bias))
        S += outer(k, sigmoid(b) * (v - k @ S))
        out = norm(q @ S) * silu(z)
    """

    qkv: Buffer  # key_heads queries and key_heads keys of key_dim, then value_heads values of value_dim
    gates: Buffer  # its last columns are z, as wide as `out`, then b and then a, one for each value head
    out: Buffer  # value_heads * value_dim
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    decay: Tensor  # [value_heads], negative
    decay_bias: Tensor  # [value_heads]
    norm: Norm  # over one head
    cycled: bool = False  # value head j reads key head j % key_heads, not j // (value_heads // key_heads)

    def __post_init__(self) -> None:
        heads, values = self.value_heads, self.value_heads * self.value_dim
        if (
            heads % self.key_heads
            or (self.qkv.width, self.out.width) != (2 * self.key_heads * self.key_dim + values, values)
            or self.gates.width < values + 2 * heads
            or not self.decay.shape == self.decay_bias.shape == (heads,)
            or self.norm.weight.shape != (self.value_dim,)
        ):
            raise ValueError(f"the delta rule's buffers and weights do not suit {heads} value heads")


@dataclass(frozen=True, slots=True, eq=False)
class Routing:
    """How a row's logits, one for each expert, choose and weigh experts. Of equals, the first is chosen.

    Scores are the softmax or the sigmoid of the logits. The best by score + bias are chosen, and weighed by
    their plain scores: over their sum if `normalize`, and times `scale`.
    """

    chosen: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True
    scale: float = 1.0
    bias: Tensor | None = None  # [experts]
    groups: int = 1  # equal runs of experts, each ranked by the sum of its two best
    chosen_groups: int = 1  # the best groups, in which alone experts are chosen
    expert_scales: Tensor | None = None  # [experts], one more factor on each one's weight


class Expert(NamedTuple):
    gate: Projection
    up: Projection
    down: Projection


@dataclass(frozen=True, slots=True, eq=False)
class Experts:
    """out = the weighted sum of each row's chosen experts on norm(x), added to out if `accumulate`.

    An expert gives down(activation(g) * u), where g = gate(x) and u = up(x). With a `limit`, g is at most
    that and u within it either way, and the expert gives down(g * sigmoid(1.702 g) * (u + 1)).

    x and out may be the same buffer. Experts have equal shapes, and may differ as a Linear's parts may.
    """

    x: Buffer
    logits: Buffer  # the router's, one for each expert
    out: Buffer
    experts: tuple[Expert, ...]
    routing: Routing
    norm: Norm | None = None
    activation: Activation = "silu"
    limit: float | None = None
    accumulate: bool = False

    def __post_init__(self) -> None:
        count, routing = len(self.experts), self.routing
        by_expert = [values for values in (routing.bias, routing.expert_scales) if values is not None]
        if (
            self.logits.width != count
            or any(values.shape != (count,) for values in by_expert)
            or count % routing.groups
            or not 1 <= routing.chosen_groups <= routing.groups
            or not 1 <= routing.chosen <= count // routing.groups * routing.chosen_groups
            or (routing.groups > 1 and count < 2 * routing.groups)
        ):
            raise ValueError(f"a choice of {routing.chosen} does not suit {count} experts and their router")
        inner = self.experts[0].gate.weight.shape[0]
        shapes = [(inner, self.x.width), (inner, self.x.width), (self.out.width, inner)]
        if any([tuple(part.weight.shape) for part in expert] != shapes for expert in self.experts):
            raise ValueError(f"the experts' weights do not all suit {self.x} and {self.out}")


@dataclass(frozen=True, slots=True, eq=False)
class KeepOutputRows:
    """Drops every row but the batch's `output_rows` from `buffers`. Later ops run on those rows alone."""

    buffers: tuple[Buffer, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Callback:
    """Calls `function` with the step's rows of `buffer`, if there are any, to read or to change in place."""

    buffer: Buffer
    function: Callable[[Tensor], None]


@dataclass(frozen=True, slots=True, eq=False)
class Section:
    """The ops from here to the next Section run only in these passes. KeepOutputRows must run in all."""

    passes: tuple[Pass, ...]


RowOp = Linear | Normalize | Scale | Multiply | Experts  # these work on each row alone
MixerOp = Attention | Convolve | DeltaRule  # these keep state, and come before KeepOutputRows
Op = Lookup | Paste | RowOp | MixerOp | EncoderAttention | KeepOutputRows | Callback | Section


def stretches_in(kind: Pass, endings: Iterable[Callback | Section]) -> Iterator[tuple[int, Callback | None]]:
    """The numbers of the stretches of ops that a pass runs, each with any callback that follows it.

    `endings` end every stretch but the last.
    """
    runs = True
    for stretch, ending in enumerate([*endings, None]):
        if runs:
            yield stretch, ending if isinstance(ending, Callback) else None
        if isinstance(ending, Section):
            runs = kind in ending.passes
