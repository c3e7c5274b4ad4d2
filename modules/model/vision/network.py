"""The parts that towers share: patches, the layers of a vision transformer, and ops run as a function."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from halfbyte.kernels.backend import Backend, Limits
from halfbyte.kernels.batch import Batch
from halfbyte.kernels.ops import Activation, Buffer, Callback, EncoderAttention, Linear, Op, Projection
from halfbyte.loaders.config import Config
from halfbyte.loaders.families.family import activation
from halfbyte.loaders.vision.stored import PATCHES, TowerWeights
from halfbyte.modules.model.graph import in_half_precision


class Network:
    """A program whose rows are one sequence."""

    def __init__(self, backend: Backend, ops: Iterable[Op], max_rows: int) -> None:
        self.program = backend.compile(map(in_half_precision, ops), Limits(max_rows, max_rows, pages=0))

    def run(self, inputs: Mapping[Buffer, Tensor], out: Buffer) -> Tensor:
        rows = len(next(iter(inputs.values())))
        for buffer, values in inputs.items():
            self.program.buffer(buffer)[:rows] = values
        self.program.run(Batch.of_rows(rows))
        return self.program.buffer(out)[:rows].clone()


@dataclass(frozen=True, slots=True, kw_only=True)
class VisionSpec:
    width: int
    inner: int
    layers: int
    heads: int
    patch: int  # a patch's side in pixels
    merge: int  # a token's side in patches
    eps: float
    activation: Activation

    @classmethod
    def read(cls, config: Config) -> Self:
        width, heads = config.count("hidden_size"), config.count("num_attention_heads")
        if width % heads:
            raise config.wrong("num_attention_heads", f"a divisor of {width}")
        return cls(
            width=width,
            inner=config.count("intermediate_size"),
            layers=config.count("num_hidden_layers"),
            heads=heads,
            patch=config.count("patch_size"),
            merge=config.count("merge_size"),
            eps=config.number(config.spelling("layer_norm_eps", "rms_norm_eps"), 1e-6),
            activation=activation(config, config.spelling("hidden_act", "hidden_activation"), "gelu_new"),
        )

    @property
    def head_dim(self) -> int:
        return self.width // self.heads

    @property
    def patches(self) -> Buffer:
        return Buffer("patches", 3 * self.patch**2)

    @property
    def hidden(self) -> Buffer:
        return Buffer("hidden", self.width)


def patches_of(tile: Tensor, side: int) -> Tensor:
    """[3, height, width] as [patches, 3 * side * side], row by row."""
    return tile.unfold(1, side, side).unfold(2, side, side).permute(1, 2, 0, 3, 4).flatten(2).flatten(0, 1)


def squares(rows: Tensor, columns: int, side: int) -> Tensor:
    """A grid's [patches, width] as [tokens, side * side, width]: the patches that make each token."""
    grid = rows.view(-1, side, columns // side, side, rows.shape[1])
    return grid.transpose(1, 2).reshape(-1, side * side, rows.shape[1])


class GridRotary:
    """Turns half of each head's pairs by one of a patch's coordinates, and half by the other.

    Queries and keys are reordered so that a pair lies together, which makes the turn one complex product.
    """

    def __init__(
        self, config: Config, spec: VisionSpec, usual_theta: float, *, pairs_span_head: bool
    ) -> None:
        if spec.head_dim % 4:
            raise config.wrong("num_attention_heads", "such that a head's width is a multiple of 4")
        theta = config.section("rope_parameters").number(
            "rope_theta", config.number("rope_theta", usual_theta)
        )
        quarter, self._heads = spec.head_dim // 4, spec.heads
        self._frequencies = theta ** -(torch.arange(quarter) / quarter)
        # A pair is (i, i + half a head), or else (i, i + a quarter) within each half.
        runs = torch.arange(spec.head_dim).view(1 if pairs_span_head else 2, 2, -1)
        self.head_order = runs.transpose(1, 2).flatten()
        self._order = (torch.arange(spec.heads)[:, None] * spec.head_dim + self.head_order).flatten()
        self._turns = torch.empty(0)

    def reordered(self, projection: Projection) -> Projection:
        return projection.select_outputs(self._order)

    def aim(self, first: Tensor, second: Tensor) -> None:
        """Sets the two coordinates of each patch for the next run."""
        angles = torch.cat([axis[:, None] * self._frequencies for axis in (first, second)], 1)
        self._turns = torch.polar(torch.ones_like(angles), angles)[:, None]

    def turn(self, qkv: Tensor) -> None:
        pairs = qkv.view(len(qkv), 3 * self._heads, -1, 2)[:, : 2 * self._heads]
        torch.view_as_complex(pairs).mul_(self._turns)


def coordinates(rows: int, columns: int) -> tuple[Tensor, Tensor]:
    """Each patch's row and column."""
    index = torch.arange(rows * columns)
    return index // columns, index % columns


class PlainLayers:
    """SigLIP's patch embedding and layers, which Qwen's tower has too, with a rotary."""

    def __init__(self, spec: VisionSpec, weights: TowerWeights, rotary: GridRotary | None = None) -> None:
        self._spec, self._weights, self._rotary = spec, weights, rotary
        width = spec.width
        self._is_fused = any(name.startswith("v.blk.0.attn_qkv.") for name in weights.store)
        linears = {"attn_qkv": (3 * width, width)} if self._is_fused else {}
        linears = linears or {f"attn_{role}": (width, width) for role in "qkv"}
        linears |= {
            "attn_out": (width, width),
            "ffn_up": (spec.inner, width),
            "ffn_down": (width, spec.inner),
        }
        weights.expect(PATCHES, width, 3, spec.patch, spec.patch)
        weights.expect("v.patch_embd.bias", width)
        for index in range(spec.layers):
            for name, shape in linears.items():
                weights.expect_linear(f"v.blk.{index}.{name}", *shape, bias=True)
            for name in ("ln1", "ln2"):
                weights.expect_norm(f"v.blk.{index}.{name}", "layer", width)

    def ops(self, after_layer: Mapping[int, Callable[[Tensor], None]]) -> Iterator[Op]:
        """The hidden buffer starts as the embeddings of the positions."""
        spec, weights, hidden = self._spec, self._weights, self._spec.hidden
        qkv, attended = Buffer("qkv", 3 * spec.width), Buffer("attended", spec.width)
        inner = Buffer("inner", spec.inner)
        yield Linear(spec.patches, hidden, (weights.patch_linear(bias=True),), accumulate=True)
        for index in range(spec.layers):
            layer = f"v.blk.{index}"
            first, second = (weights.norm(f"{layer}.{name}", "layer", spec.eps) for name in ("ln1", "ln2"))
            yield Linear(hidden, qkv, self._qkv(layer), first)
            if self._rotary:
                yield Callback(qkv, self._rotary.turn)
            yield EncoderAttention(qkv, attended, spec.heads, spec.head_dim**-0.5)
            yield Linear(attended, hidden, (weights.linear(f"{layer}.attn_out"),), accumulate=True)
            yield Linear(hidden, inner, (weights.linear(f"{layer}.ffn_up"),), second, spec.activation)
            yield Linear(inner, hidden, (weights.linear(f"{layer}.ffn_down"),), accumulate=True)
            if index in after_layer:
                yield Callback(hidden, after_layer[index])

    def _qkv(self, layer: str) -> tuple[Projection, ...]:
        if self._is_fused:
            thirds = torch.arange(3 * self._spec.width).chunk(3)
            query, key, value = map(self._weights.linear(f"{layer}.attn_qkv").select_outputs, thirds)
        else:
            query, key, value = (self._weights.linear(f"{layer}.attn_{role}") for role in "qkv")
        if self._rotary:
            query, key = self._rotary.reordered(query), self._rotary.reordered(key)
        return query, key, value
