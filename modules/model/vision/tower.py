"""What every tower provides."""

import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import version
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from PIL.Image import Image, Resampling
from torch import Tensor

from halfbyte.kernels.backend import Backend
from halfbyte.loaders.config import Config
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.pictures import PictureError
from halfbyte.loaders.tokenizer.tokenizer import Tokenizer
from halfbyte.loaders.vision.stored import StoredTower, TowerWeights
from halfbyte.modules.model.fingerprint import file_stamps

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True, eq=False)
class View:
    """A picture as its model is to see it."""

    tokens: tuple[int, ...]  # in place of the tower's marker
    rows: tuple[int, ...]  # the indexes into `tokens` whose embeddings the tower gives
    pixels: Tensor  # uint8 [tiles, 3, height, width]
    grid: tuple[int, int] | None = None  # height and width in tokens, if positions have three axes


class Encoded(NamedTuple):
    rows: Tensor  # float32 [len(view.rows), width], as they enter the first layer
    deepstack: tuple[Tensor, ...] = ()  # shaped alike, to be added after the decoder's first layers


class Decoder(NamedTuple):
    """What a tower must know of the model that it serves."""

    config: Config  # its own, without the tower's
    width: int
    vocab_size: int
    tokenizer: Tokenizer
    has_deepstack: bool


class Tower(ABC):
    """Making one checks every tensor's presence and shape. The weights are read at the first picture."""

    marker: str  # what a template writes for a picture, and `View.tokens` replaces
    text_form: str  # what to write for a picture where the template knows of none
    both_ways: Literal["all", "windows"] | None = None  # the layers in which a picture's rows see each other
    levels = (0.5, 0.5)  # the mean and the deviation of pixels, unless the files state them

    def __init__(self, stored: StoredTower, decoder: Decoder, backend: Callable[[], Backend]) -> None:
        """`backend` makes one that nothing else uses, so that a step never waits for a picture."""
        self.path = stored.tensors.path
        self.decoder = decoder
        self._settings = stored.kind, stored.config.values, stored.processor.values
        self._stamps, self._is_read = file_stamps(stored.tensors.files), False
        self.weights = TowerWeights(stored)
        self._make_backend = backend
        self._turn = threading.Lock()
        settings = stored.processor
        for key, usual in (("do_resize", True), ("do_rescale", True), ("do_pan_and_scan", False)):
            if settings.flag(key, usual) != usual:
                raise settings.wrong(key, str(usual).lower())
        self._resample = {"resample": _resampling(settings)} if "resample" in settings else {}
        mean, deviation = torch.zeros(3, 1, 1), torch.ones(3, 1, 1)
        if settings.flag("do_normalize", True):
            mean = _by_colour(settings, "image_mean", self.levels[0])
            deviation = _by_colour(settings, "image_std", self.levels[1])
        self._gain = settings.number("rescale_factor", 1 / 255) / deviation
        self._offset = mean / deviation
        if not self._gain.isfinite().all():
            raise settings.wrong("image_std", "above zero")

    @property
    def origin(self) -> str:
        """Differs whenever a picture's rows may."""
        return repr((self._settings, self._stamps, version("pillow"), version("transformers")))

    @abstractmethod
    def view(self, image: Image) -> View:
        """Scales and tiles an RGB picture, and runs no network. Raises PictureError if it cannot."""

    def encode(self, view: View, cancelled: threading.Event | None = None) -> Encoded:
        """Any thread may call it, and it holds the GIL only for moments. It may stop between tiles."""
        tiles = []
        with self._turn:
            for tile in view.pixels:
                if cancelled and cancelled.is_set():
                    raise CancelledError
                self._require_same_files()
                tiles.append(self._encode(tile * self._gain - self._offset))
                self._require_same_files()
                self._is_read = True
        return Encoded(torch.cat([tile.rows for tile in tiles]), tiles[0].deepstack)

    def _require_same_files(self) -> None:
        """Until the weights are read. Another file would give the wrong ones, from the old one's offsets."""
        if self._is_read:
            return
        for before, now in zip(self._stamps, file_stamps(self.weights.store.files), strict=True):
            if now.contents != before.contents:
                raise LoadError(f"{before.path} has changed since the model was loaded; unload and load it")

    @abstractmethod
    def _encode(self, tile: Tensor) -> Encoded:
        """`tile` is normalized, [3, height, width]."""

    @cached_property
    def backend(self) -> Backend:
        backend = self._make_backend()
        logger.info(
            "Reading the tower for pictures from %s; its kernels are %s", self.path, backend.description
        )
        return backend

    def token(self, spelling: str) -> int:
        found = self.decoder.tokenizer.backend.token_to_id(spelling)
        if found is None or found >= self.decoder.vocab_size:
            raise LoadError(f"{self.path} is for a model with the token {spelling}, which this one lacks")
        return int(found)

    def processed(self, image: Image, processor: str, **settings: Any) -> Any:
        """What one of transformers' image processors makes of a picture, with its pixels left as bytes."""
        import transformers  # it takes seconds

        process = getattr(transformers, processor)(**self._resample, **settings)
        try:
            return process([image], do_rescale=False, do_normalize=False)
        except (ValueError, ZeroDivisionError) as error:
            size = f"{image.width} by {image.height} pixels"
            raise PictureError(f"This model cannot take a picture of {size} ({error}); crop it") from error


def as_bytes(pixels: Any) -> Tensor:
    return torch.from_numpy(np.array(pixels, dtype=np.uint8))


def between(before: Sequence[int], filler: int, count: int, after: Sequence[int], pixels: Tensor) -> View:
    """A view whose rows are one run."""
    return View((*before, *[filler] * count, *after), tuple(range(len(before), len(before) + count)), pixels)


def _resampling(settings: Config) -> Resampling:
    if (number := settings.count("resample", minimum=0)) not in list(Resampling):
        raise settings.wrong("resample", "one of Pillow's filters, from 0 to 5")
    return Resampling(number)


def _by_colour(settings: Config, key: str, usual: float) -> Tensor:
    values = settings.items(key) or [usual]
    if len(values) not in (1, 3) or not all(isinstance(value, int | float) for value in values):
        raise settings.wrong(key, "three numbers")
    return torch.tensor(values, dtype=torch.float32).view(-1, 1, 1)
