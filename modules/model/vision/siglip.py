"""The towers that are SigLIP on squares of one size: Idefics3's and SmolVLM's, and Gemma 3's."""

from collections.abc import Callable
from functools import cached_property
from itertools import chain

from PIL.Image import Image
from torch import Tensor

from halfbyte.kernels.backend import Backend
from halfbyte.kernels.ops import Buffer, Linear, Normalize, Projection
from halfbyte.loaders.vision.stored import StoredTower
from halfbyte.modules.model.vision.network import Network, PlainLayers, VisionSpec, patches_of, squares
from halfbyte.modules.model.vision.tower import Decoder, Encoded, Tower, View, as_bytes, between

POSITIONS = "v.position_embd.weight"


class SiglipTower(Tower):
    def __init__(self, stored: StoredTower, decoder: Decoder, backend: Callable[[], Backend]) -> None:
        super().__init__(stored, decoder, backend)
        self.spec = spec = VisionSpec.read(stored.config)
        self.image_size = stored.config.count("image_size")
        self._columns = self.image_size // spec.patch
        if not self._columns or self._columns % spec.merge:
            raise stored.config.wrong("image_size", f"a multiple of {spec.patch * spec.merge}")
        self.tile_tokens = (self._columns // spec.merge) ** 2
        self._layers = PlainLayers(spec, self.weights)
        self.weights.expect(POSITIONS, self._columns**2, spec.width)
        self.weights.expect_norm("v.post_ln", "layer", spec.width)
        self.out = Buffer("out", decoder.width)

    @cached_property
    def _network(self) -> tuple[Network, Tensor]:
        spec = self.spec
        last = Normalize(spec.hidden, spec.hidden, self.weights.norm("v.post_ln", "layer", spec.eps))
        network = Network(self.backend, chain(self._layers.ops({}), [last]), self._columns**2)
        return network, self.weights.store.floats(POSITIONS)

    def features(self, tile: Tensor) -> Tensor:
        """[tokens, patches of a token, width]."""
        spec, (network, positions) = self.spec, self._network
        inputs = {spec.patches: patches_of(tile, spec.patch), spec.hidden: positions}
        return squares(network.run(inputs, spec.hidden), self._columns, spec.merge)


class Idefics3Tower(SiglipTower):
    """A grid of tiles and then the whole picture. A token is its patches side by side, through one linear."""

    marker = text_form = "<image>"
    around = "<fake_token_around_image>"

    def __init__(self, stored: StoredTower, decoder: Decoder, backend: Callable[[], Backend]) -> None:
        super().__init__(stored, decoder, backend)
        self._filler = self.token(self.marker)
        self._joined = Buffer("joined", self.spec.width * self.spec.merge**2)
        self.weights.expect_linear("mm.model.fc", decoder.width, self._joined.width, bias=False)
        self._longest_edge = stored.processor.section("size").count("longest_edge", 4 * self.image_size)
        self._splits = stored.processor.flag("do_image_splitting", True)

    def view(self, image: Image) -> View:
        found = self.processed(
            image,
            "Idefics3ImageProcessorPil",
            size={"longest_edge": self._longest_edge},
            max_image_size={"longest_edge": self.image_size},
            do_image_splitting=self._splits,
            do_pad=False,
            return_row_col_info=True,
        )
        lines = (
            "".join(
                f"{self.around}<row_{row + 1}_col_{column + 1}><image>" for column in range(found.cols[0][0])
            )
            for row in range(found.rows[0][0])
        )
        grid = "\n".join(lines)
        text = f"{grid}\n\n" * bool(grid) + f"{self.around}<global-img><image>{self.around}"
        tokens: list[int] = []
        for token in self.decoder.tokenizer.encode(text, add_bos=False):
            tokens += [token] * (self.tile_tokens if token == self._filler else 1)
        rows = tuple(index for index, token in enumerate(tokens) if token == self._filler)
        return View(tuple(tokens), rows, as_bytes(found.pixel_values[0]))

    @cached_property
    def _projector(self) -> Network:
        linear = Linear(self._joined, self.out, (self.weights.linear("mm.model.fc"),))
        return Network(self.backend, [linear], self.tile_tokens)

    def _encode(self, tile: Tensor) -> Encoded:
        return Encoded(self._projector.run({self._joined: self.features(tile).flatten(1)}, self.out))


class Gemma3Tower(SiglipTower):
    """One square. A token is the mean of its patches, through a norm and a linear."""

    marker = text_form = "<start_of_image>"
    both_ways = "all"

    def __init__(self, stored: StoredTower, decoder: Decoder, backend: Callable[[], Backend]) -> None:
        super().__init__(stored, decoder, backend)
        self._start, self._end = self.token(self.marker), self.token("<end_of_image>")
        soft = decoder.tokenizer.backend.token_to_id("<image_soft_token>")
        # Many GGUFs end just before that token, whose embedding is never used.
        self._filler = soft if soft is not None and soft < decoder.vocab_size else self._start
        self.weights.expect_norm("mm.soft_emb_norm", "rms", self.spec.width)
        self.weights.expect("mm.input_projection.weight", self.spec.width, decoder.width)

    def view(self, image: Image) -> View:
        size = {"height": self.image_size, "width": self.image_size}
        pixels = as_bytes(self.processed(image, "Gemma3ImageProcessorPil", size=size).pixel_values)
        gap = self.decoder.tokenizer.encode("\n\n", add_bos=False)
        return between([*gap, self._start], self._filler, self.tile_tokens, [self._end, *gap], pixels)

    @cached_property
    def _projector(self) -> Network:
        weight = self.weights.store.floats("mm.input_projection.weight").T.contiguous()
        norm = self.weights.norm("mm.soft_emb_norm", "rms", self.spec.eps)
        linear = Linear(self.spec.hidden, self.out, (Projection(weight),), norm)
        return Network(self.backend, [linear], self.tile_tokens)

    def _encode(self, tile: Tensor) -> Encoded:
        return Encoded(self._projector.run({self.spec.hidden: self.features(tile).mean(1)}, self.out))
