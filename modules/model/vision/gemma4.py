"""Gemma 4's tower, and the embedder that its "unified" models have in place of one."""

import math
from collections.abc import Callable, Iterator
from functools import cached_property, partial

import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn.functional import gelu, layer_norm

from halfbyte.kernels.backend import Backend
from halfbyte.kernels.ops import Buffer, Callback, EncoderAttention, Linear, Multiply, Norm, Normalize, Op
from halfbyte.loaders.vision.stored import PATCHES, StoredTower
from halfbyte.modules.model.vision.network import (
    GridRotary,
    Network,
    VisionSpec,
    coordinates,
    patches_of,
    squares,
)
from halfbyte.modules.model.vision.tower import Decoder, Encoded, Tower, View, as_bytes, between

POSITIONS = "v.position_embd.weight"  # [2, positions, width]: by column, and by row
TOKEN_BUDGETS = (70, 140, 280, 560, 1120)
BOUNDS = ("input_min", "input_max", "output_min", "output_max")
LAYER_NORM_EPS = 1e-5


class Gemma4Frame(Tower):
    """What both kinds do first and last: scale a picture to a budget of tokens, and norm and project."""

    marker = text_form = "<|image|>"
    levels = (0.0, 1.0)

    def __init__(self, stored: StoredTower, decoder: Decoder, backend: Callable[[], Backend]) -> None:
        super().__init__(stored, decoder, backend)
        config, text = stored.config, decoder.config
        self.patch, self.merge = config.count("patch_size"), config.count("merge_size")
        self.features = Buffer("features", config.count("hidden_size"))
        self.eps = config.number(config.spelling("rms_norm_eps", "layer_norm_eps"), 1e-6)
        self.max_tokens = stored.processor.count("max_soft_tokens", 280)
        if self.max_tokens not in TOKEN_BUDGETS:
            raise stored.processor.wrong("max_soft_tokens", f"one of {TOKEN_BUDGETS}")
        self._start, self._filler, self._end = map(self.token, ("<|image>", self.marker, "<image|>"))
        self._out = Buffer("out", decoder.width)
        self.weights.expect_linear("mm.input_projection", decoder.width, self.features.width, bias=False)
        self.positions = self.weights.store[POSITIONS].shape[1:2]
        self.weights.expect(POSITIONS, 2, *self.positions, self.features.width)
        if text.get("use_bidirectional_attention") == "vision":
            self.both_ways = "windows"

    def view(self, image: Image) -> View:
        patch, merge = self.patch, self.merge
        sizes = {"patch_size": patch, "pooling_kernel_size": merge, "max_soft_tokens": self.max_tokens}
        found = self.processed(image, "Gemma4ImageProcessorPil", **sizes)
        columns, rows = (int(last) + 1 for last in found.image_position_ids[0].max(0))
        grid = as_bytes(found.pixel_values[0][: rows * columns]).view(rows, columns, patch, patch, 3)
        pixels = grid.permute(4, 0, 2, 1, 3).reshape(1, 3, rows * patch, columns * patch)
        return between([self._start], self._filler, rows * columns // merge**2, [self._end], pixels)

    def plain_norm(self, width: int) -> Norm:
        return Norm("rms", torch.ones(width), None, self.eps)

    @cached_property
    def table(self) -> Tensor:
        return self.weights.store.floats(POSITIONS)

    @cached_property
    def _projector(self) -> Network:
        parts, norm = (self.weights.linear("mm.input_projection"),), self.plain_norm(self.features.width)
        return Network(self.backend, [Linear(self.features, self._out, parts, norm)], self.max_tokens)

    def projected(self, features: Tensor) -> Encoded:
        return Encoded(self._projector.run({self.features: features}, self._out))


class Gemma4Embedder(Gemma4Frame):
    """A token is one large patch through a linear, between layer norms."""

    def __init__(self, stored: StoredTower, decoder: Decoder, backend: Callable[[], Backend]) -> None:
        super().__init__(stored, decoder, backend)
        width, self._side = self.features.width, self.patch * self.merge
        self._patches = Buffer("patches", 3 * self._side**2)
        self.weights.expect(PATCHES, width, 3, self._side, self._side)
        self.weights.expect("v.patch_embd.bias", width)
        for number, size in enumerate((self._patches.width, width, width), 1):
            self.weights.expect_norm(f"v.patch_norm.{number}", "layer", size)

    @cached_property
    def _network(self) -> tuple[Network, Norm]:
        first, second, last = (self.weights.norm(f"v.patch_norm.{n}", "layer", LAYER_NORM_EPS) for n in "123")
        linear = Linear(self._patches, self.features, (self.weights.patch_linear(bias=True),), first)
        ops = linear, Normalize(self.features, self.features, second)
        return Network(self.backend, ops, self.max_tokens), last

    def _encode(self, tile: Tensor) -> Encoded:
        network, norm = self._network
        rows, columns = coordinates(*(side // self._side for side in tile.shape[1:]))
        hidden = network.run({self._patches: patches_of(tile, self._side)}, self.features)
        hidden += self.table[0, columns] + self.table[1, rows]
        return self.projected(layer_norm(hidden, hidden.shape[1:], norm.weight, norm.bias, norm.eps))


class Gemma4Tower(Gemma4Frame):
    """Layers as the decoder's. In the small models each linear's input and output are clipped."""

    def __init__(self, stored: StoredTower, decoder: Decoder, backend: Callable[[], Backend]) -> None:
        super().__init__(stored, decoder, backend)
        self._spec = spec = VisionSpec.read(stored.config)
        if spec.activation != "gelu_tanh":
            raise stored.config.wrong("hidden_activation", "gelu_pytorch_tanh")
        self._rotary = GridRotary(stored.config, spec, 100, pairs_span_head=False)
        weights, width = self.weights, spec.width
        self._qkv = Buffer("qkv", 3 * width)
        self._is_clipped = "v.blk.0.attn_q.input_min" in weights.store
        self._standardizes = "v.std_bias" in weights.store
        linears = {f"attn_{role}": (width, width) for role in ("q", "k", "v", "out")}
        linears |= {
            "ffn_gate": (spec.inner, width),
            "ffn_up": (spec.inner, width),
            "ffn_down": (width, spec.inner),
        }
        norms = dict.fromkeys(("ln1", "ln2", "attn_post_norm", "ffn_post_norm"), width)
        norms |= {"attn_q_norm": spec.head_dim, "attn_k_norm": spec.head_dim}
        weights.expect(PATCHES, width, 3, spec.patch, spec.patch)
        for name in ("v.std_bias", "v.std_scale") * self._standardizes:
            weights.expect(name, width)
        for index in range(spec.layers):
            for name, shape in linears.items():
                weights.expect_linear(f"v.blk.{index}.{name}", *shape, bias=False)
                for bound in (f"v.blk.{index}.{name}.{end}" for end in BOUNDS * self._is_clipped):
                    weights.expect(bound, *[1] * len(weights.store[bound].shape))
            for name, size in norms.items():
                weights.expect_norm(f"v.blk.{index}.{name}", "rms", size)

    @cached_property
    def _network(self) -> Network:
        return Network(self.backend, self._ops(), self.max_tokens * self.merge**2)

    @cached_property
    def _standard(self) -> tuple[Tensor | float, Tensor | float]:
        floats = self.weights.store.floats
        return (floats("v.std_bias"), floats("v.std_scale")) if self._standardizes else (0.0, 1.0)

    def _encode(self, tile: Tensor) -> Encoded:
        spec, (bias, scale) = self._spec, self._standard
        height, width = (side // spec.patch for side in tile.shape[1:])
        rows, columns = coordinates(height, width)
        self._rotary.aim(columns, rows)
        positions = self.table[0, columns] + self.table[1, rows]
        inputs = {spec.patches: patches_of(2 * tile - 1, spec.patch), spec.hidden: positions}
        pooled = squares(self._network.run(inputs, spec.hidden), width, spec.merge).mean(1)
        return self.projected((pooled * math.sqrt(spec.width) - bias) * scale)

    def _ops(self) -> Iterator[Op]:
        spec, hidden = self._spec, self._spec.hidden
        attended, branch, inner = Buffer("attended", spec.width), Buffer("branch", spec.width), self._inner
        yield Linear(spec.patches, hidden, (self.weights.patch_linear(bias=False),), accumulate=True)
        for layer in (f"v.blk.{index}" for index in range(spec.layers)):
            yield from self._qkv_ops(layer)
            yield EncoderAttention(self._qkv, attended, spec.heads, 1.0)
            yield from self._linear_ops(f"{layer}.attn_out", attended, branch)
            yield Normalize(branch, hidden, self._norm(f"{layer}.attn_post_norm"), accumulate=True)
            yield from self._gate_ops(layer)
            yield from self._linear_ops(f"{layer}.ffn_down", inner, branch)
            yield Normalize(branch, hidden, self._norm(f"{layer}.ffn_post_norm"), accumulate=True)

    @property
    def _inner(self) -> Buffer:
        return Buffer("inner", self._spec.inner)

    def _norm(self, name: str) -> Norm:
        return self.weights.norm(name, "rms", self.eps)

    def _qkv_ops(self, layer: str) -> Iterator[Op]:
        spec, rotary, norm = self._spec, self._rotary, self._norm(f"{layer}.ln1")
        names = [f"{layer}.attn_{role}" for role in "qkv"]
        query, key, value = map(self.weights.linear, names)
        parts = rotary.reordered(query), rotary.reordered(key), value
        if self._is_clipped:
            normed, third = Buffer("normed", spec.width), Buffer("third", spec.width)
            for place, (name, part) in enumerate(zip(names, parts, strict=True)):
                yield Normalize(spec.hidden, normed, norm)
                yield from self._clipped(name, Linear(normed, third, (part,)))
                yield Callback(third, partial(self._into_qkv, place))
        else:
            yield Linear(spec.hidden, self._qkv, parts, norm)
        yield Normalize(self._qkv, self._qkv, self.plain_norm(spec.head_dim))
        by_head = [self._norm(f"{name}_norm").weight[rotary.head_order] for name in names[:2]]
        gains = torch.cat([gain.repeat(spec.heads) for gain in by_head])

        def scale_and_turn(qkv: Tensor) -> None:
            qkv[:, : len(gains)].mul_(gains)
            rotary.turn(qkv)

        yield Callback(self._qkv, scale_and_turn)

    def _into_qkv(self, place: int, third: Tensor) -> None:
        self._network.program.buffer(self._qkv)[: len(third)].chunk(3, 1)[place].copy_(third)

    def _gate_ops(self, layer: str) -> Iterator[Op]:
        spec, norm, inner = self._spec, self._norm(f"{layer}.ln2"), self._inner
        if not self._is_clipped:
            parts = self.weights.linear(f"{layer}.ffn_gate"), self.weights.linear(f"{layer}.ffn_up")
            yield Linear(spec.hidden, inner, parts, norm, spec.activation, gated=True)
            return
        normed, up = Buffer("normed", spec.width), Buffer("up", spec.inner)
        for role, out in (("gate", inner), ("up", up)):
            yield Normalize(spec.hidden, normed, norm)
            yield from self._linear_ops(f"{layer}.ffn_{role}", normed, out)
        yield Callback(inner, _activate)
        yield Multiply(inner, up)

    def _linear_ops(self, name: str, x: Buffer, out: Buffer) -> list[Op]:
        linear = Linear(x, out, (self.weights.linear(name),))
        return self._clipped(name, linear) if self._is_clipped else [linear]

    def _clipped(self, name: str, linear: Linear) -> list[Op]:
        """Its input is clipped in place."""

        def clip(side: str) -> Callable[[Tensor], None]:
            low, high = (float(self.weights.store[f"{name}.{side}_{end}"].read()) for end in ("min", "max"))
            return partial(_clip, low, high)

        return [Callback(linear.x, clip("input")), linear, Callback(linear.out, clip("output"))]


def _clip(low: float, high: float, rows: Tensor) -> None:
    rows.clamp_(low, high)


def _activate(rows: Tensor) -> None:
    rows.copy_(gelu(rows, approximate="tanh"))
