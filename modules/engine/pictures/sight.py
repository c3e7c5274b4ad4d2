"""A model's tower, as the engine uses it: each picture is decoded once, and known by its file's digest."""

import hashlib
from collections.abc import Sequence
from itertools import takewhile
from threading import Event, Lock
from typing import TYPE_CHECKING

import numpy as np

from halfbyte.loaders.pictures import PictureError, open_picture
from halfbyte.modules.engine.errors import RequestError
from halfbyte.modules.engine.pictures.placed import Expansion, Placed, PromptPictures, Values, runs_of
from halfbyte.modules.engine.pictures.recent import Recent

if TYPE_CHECKING:
    from halfbyte.loaders.tokenizer.tokenizer import Tokenizer
    from halfbyte.modules.model.runner import Runner
    from halfbyte.modules.model.vision.tower import Tower, View

EXPANSION_BYTES = 16 * 2**20  # a few thousand pictures' tokens
VIEW_BYTES = 256 * 2**20  # of pixels that wait for the tower. One that is dropped is decoded again
REFUSAL = "Could not process image content"  # on these words Claude Code drops a picture, and goes on


class Sight:
    """Any thread may use it."""

    def __init__(self, tower: "Tower", tokenizer: "Tokenizer", runner: "Runner") -> None:
        from halfbyte.loaders.spec import DecoderSpec  # it imports torch

        assert isinstance(runner.spec, DecoderSpec)
        self.marker, self.text_form = tower.marker, tower.text_form
        self._tower, self._tokenizer = tower, tokenizer
        self._max_rows = runner.limits.max_rows
        self._stand_in = runner.spec.picture_token
        self._expansions: Recent[Expansion] = Recent(EXPANSION_BYTES)
        self._views: Recent[View] = Recent(VIEW_BYTES)
        self._decoding = Lock()  # a large photo takes hundreds of megabytes, so one is open at a time

    def expand(self, data: bytes) -> Expansion:
        """Raises RequestError for a picture that cannot be shown to this model."""
        key = hashlib.blake2b(data, digest_size=16).digest()
        if known := self._expansions.get(key):
            return known
        with self._decoding:
            if known := self._expansions.get(key):
                return known
            view = self._view(data)
            expansion = self._expansion(key, view)
            self._views.put(key, view, view.pixels.nbytes)
            self._expansions.put(key, expansion, 12 * len(expansion.tokens) + 512)
            return expansion

    def place(
        self, tokens: Sequence[int], pictures: Sequence[tuple[bytes, Expansion]]
    ) -> tuple[list[int], PromptPictures]:
        """Puts each picture's tokens in the place of its marker."""
        marker = self._tokenizer.backend.token_to_id(self.marker)
        if sum(token == marker for token in tokens) != len(pictures):
            raise RequestError(
                f"The chat's text or template spells {self.marker}, which marks a picture; remove it",
                "messages",
            )
        expanded, placed, left = list[int](), [], iter(pictures)
        for token in tokens:
            if token == marker:
                data, expansion = next(left)
                placed.append(Placed(expansion, len(expanded), data))
                expanded += expansion.tokens
            else:
                expanded.append(token)
        if placed[-1].end == len(expanded):
            raise RequestError("The prompt ends within a picture; add text after it", "messages")
        return expanded, PromptPictures(placed, self._tower.both_ways is not None, self._stand_in)

    def encode(self, picture: Placed, cancelled: Event) -> Values:
        """Runs the tower."""
        if (view := self._views.pop(picture.key)) is None:
            with self._decoding:
                view = self._view(picture.data)
        encoded = self._tower.encode(view, cancelled)
        return np.stack([level.numpy(force=True) for level in (encoded.rows, *encoded.deepstack)])

    def _view(self, data: bytes) -> "View":
        try:
            return self._tower.view(open_picture(data))
        except PictureError as error:
            raise RequestError(f"{REFUSAL}. {error}", "messages") from error

    def _expansion(self, key: bytes, view: "View") -> Expansion:
        tokens, rows = list(view.tokens), np.array(view.rows, np.int32)
        longest = max(map(len, runs_of(rows)))
        if self._tower.both_ways and longest > self._max_rows:
            raise RequestError(
                f"{REFUSAL}. The model must read the picture's {longest} tokens in one step, which holds "
                f"{self._max_rows}; lower the tokens of a picture in its processor's config",
                "messages",
            )
        before, after = self._plain(tokens[: rows[0]]), self._plain(tokens[: rows[-1] : -1])[::-1]
        texts = (b"".join(map(self._tokenizer.token_bytes, each)).decode() for each in (before, after))
        inner = tokens[len(before) : len(tokens) - len(after)]
        return Expansion(key, next(texts), next(texts), inner, rows - len(before), view.grid)

    def _plain(self, tokens: Sequence[int]) -> list[int]:
        """The first of them that are white space."""
        return list(takewhile(lambda token: self._tokenizer.token_bytes(token).isspace(), tokens))
