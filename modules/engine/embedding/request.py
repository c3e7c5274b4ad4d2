"""What an embedder or a reranker is asked, and what it answers. Both cross between the processes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from halfbyte.modules.engine.errors import RequestError
from halfbyte.modules.engine.request import require_unicode

MAX_TEXTS = 8192  # in one request; OpenAI takes 2,048
MAX_CHARACTERS = 5_000_000  # in one text, and in those that are tokenized at once


@dataclass(frozen=True, slots=True, kw_only=True)
class EmbedRequest:
    texts: Sequence[str]
    truncate: bool = False  # a text past the model's length is cut, with a note, and not refused
    dimensions: int | None = None  # keeps the first so many of each vector, before it is normalized
    normalize: bool | None = None  # to length 1; None is as the model's own files say
    prompt_name: str | None = None  # which of the model's prompts goes before each text, such as "query"

    def __post_init__(self) -> None:
        _check_texts(self.texts, "input")
        if self.dimensions is not None and self.dimensions < 1:
            raise RequestError(f"dimensions is {self.dimensions}, but should be 1 or more", "dimensions")

    @property
    def size(self) -> int:
        """About how many bytes the engine has to tokenize."""
        return sum(len(text) + 1 for text in self.texts)


@dataclass(frozen=True, slots=True)
class Embeddings:
    vectors: NDArray[np.float32]  # [texts, dimensions]
    tokens: Sequence[int]  # how many of each text the model read
    notes: tuple[str, ...] = ()  # warnings for the caller


@dataclass(frozen=True, slots=True, kw_only=True)
class RerankRequest:
    query: str
    documents: Sequence[str]
    truncate: bool = True  # a pair past the model's length is cut, with a note, and not refused
    instruction: str | None = None  # what relevant means, for a model that takes one

    def __post_init__(self) -> None:
        _check_texts([self.query], "query")
        _check_texts([self.instruction or ""], "instruction")
        _check_texts(self.documents, "documents")

    @property
    def size(self) -> int:
        """About how many bytes the engine has to tokenize."""
        return len(self.query) + len(self.instruction or "") + sum(len(text) + 1 for text in self.documents)


@dataclass(frozen=True, slots=True)
class Ranking:
    logits: NDArray[np.float32]  # [documents], in the request's order; the log-odds that each is relevant
    tokens: Sequence[int]  # how many of each pair the model read
    notes: tuple[str, ...] = ()

    @property
    def scores(self) -> NDArray[np.float64]:
        """From 0 to 1."""
        return np.exp(-np.logaddexp(0, -self.logits.astype(np.float64)))


def _check_texts(texts: Sequence[str], param: str) -> None:
    if len(texts) > MAX_TEXTS:
        raise RequestError(f"{param} has {len(texts):,} texts; send at most {MAX_TEXTS:,} at a time", param)
    for text in texts:
        if len(text) > MAX_CHARACTERS:
            raise RequestError(f"{param} has a text of over {MAX_CHARACTERS:,} characters; split it", param)
        require_unicode(text, param)
