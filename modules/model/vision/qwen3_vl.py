"""The tower of Qwen3-VL and Qwen3.5, which takes a picture of any size whole."""

import math
from collections.abc import Callable
from functools import cached_property

import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn.functional import interpolate

from halfbyte.kernels.backend import Backend
from halfbyte.kernels.ops import Buffer, Linear, Normalize
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.vision.stored import StoredTower
from halfbyte.modules.model.vision.network import (
    GridRotary,
    Network,
    PlainLayers,
    VisionSpec,
    coordinates,
    patches_of,
    squares,
)
from halfbyte.modules.model.vision.tower import Decoder, Encoded, Tower, View, as_bytes

POSITIONS = "v.position_embd.weight"
MAX_TOKENS = 2048  # a full HD screen keeps its size; the makers allow 16,384, and attention takes the square
LEAST_PIXELS = 65536
MERGER_EPS = 1e-6


class QwenTower(Tower):
    marker = "<|image_pad|>"
    text_form = "<|vision_start|><|image_pad|><|vision_end|>"

    def __init__(self, stored: StoredTower, decoder: Decoder, backend: Callable[[], Backend]) -> None:
        super().__init__(stored, decoder, backend)
        config, settings, weights = stored.config, stored.processor, self.weights
        self._spec = spec = VisionSpec.read(config)
        self._filler = self.token(self.marker)
        self._rotary = GridRotary(config, spec, 10000, pairs_span_head=True)
        self._layers = PlainLayers(spec, weights, self._rotary)
        self._table_side = math.isqrt(weights.store[POSITIONS].shape[0])
        weights.expect(POSITIONS, self._table_side**2, spec.width)

        size, limit = settings.section("size"), MAX_TOKENS * (spec.patch * spec.merge) ** 2
        most = min(limit, settings.count("max_pixels", size.count("longest_edge", limit)))
        least = min(most, settings.count("min_pixels", size.count("shortest_edge", LEAST_PIXELS)))
        self.size = {"shortest_edge": least, "longest_edge": most}

        self._joined, self._out = Buffer("joined", spec.width * spec.merge**2), Buffer("out", decoder.width)
        self._tapped = sorted(config.ids("deepstack_visual_indexes"))
        if self._tapped and not decoder.has_deepstack:
            raise LoadError(
                f"{self.path} has Qwen3-VL's deepstack, and the model has none; get its own tower"
            )
        self._taps: list[Tensor] = []
        # Each one's norm, with its width, and its two linears. The first is the last layer's.
        self._merger_names = [("v.post_ln", spec.width, "mm.0", "mm.2")] + [
            (f"{name}.norm", self._joined.width, f"{name}.fc1", f"{name}.fc2")
            for name in (f"v.deepstack.{layer}" for layer in self._tapped)
        ]
        for norm, width, first, second in self._merger_names:
            weights.expect_norm(norm, "layer", width)
            weights.expect_linear(first, self._joined.width, self._joined.width, bias=True)
            weights.expect_linear(second, decoder.width, self._joined.width, bias=True)

    def view(self, image: Image) -> View:
        patch, merge = self._spec.patch, self._spec.merge
        sizes = {"size": dict(self.size), "patch_size": patch, "merge_size": merge, "temporal_patch_size": 1}
        found = self.processed(image, "Qwen2VLImageProcessorPil", **sizes)
        rows, columns = (int(patches) // merge for patches in found.image_grid_thw[0][1:])
        blocks = as_bytes(found.pixel_values).view(rows, columns, merge, merge, 3, patch, patch)
        pixels = blocks.permute(4, 0, 2, 5, 1, 3, 6).reshape(1, 3, rows * merge * patch, -1)
        return View((self._filler,) * (rows * columns), tuple(range(rows * columns)), pixels, (rows, columns))

    @cached_property
    def _networks(self) -> tuple[Network, Tensor, list[Network]]:
        spec, weights, joined = self._spec, self.weights, self._joined
        most = 2 * MAX_TOKENS  # the processor rounds a narrow side up
        taps = dict.fromkeys(self._tapped, lambda hidden: self._taps.append(hidden.clone()))
        encoder = Network(self.backend, self._layers.ops(taps), most * spec.merge**2)
        table = weights.store.floats(POSITIONS).T.reshape(1, -1, self._table_side, self._table_side)
        inner, mergers = Buffer("inner", joined.width), []
        for norm, _, first, second in self._merger_names:
            ops = (
                Normalize(joined, joined, weights.norm(norm, "layer", MERGER_EPS)),
                Linear(joined, inner, (weights.linear(first),), activation="gelu"),
                Linear(inner, self._out, (weights.linear(second),)),
            )
            mergers.append(Network(self.backend, ops, most))
        return encoder, table.contiguous(memory_format=torch.channels_last), mergers

    def _encode(self, tile: Tensor) -> Encoded:
        spec, (encoder, table, mergers) = self._spec, self._networks
        rows, columns = (side // spec.patch for side in tile.shape[1:])
        positions = interpolate(table, (rows, columns), mode="bilinear", align_corners=True)[0].flatten(1).T
        self._taps = []  # a run that failed may have left some
        self._rotary.aim(*coordinates(rows, columns))
        last = encoder.run({spec.patches: patches_of(tile, spec.patch), spec.hidden: positions}, spec.hidden)
        states, self._taps = [last, *self._taps], []
        merged = [
            merger.run({self._joined: squares(hidden, columns, spec.merge).flatten(1)}, self._out)
            for merger, hidden in zip(mergers, states, strict=True)
        ]
        return Encoded(merged[0], tuple(merged[1:]))
