"""Turns a request's texts into the tokens that a model reads, cut to its length."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from halfbyte.modules.engine.embedding.request import MAX_CHARACTERS, EmbedRequest, RerankRequest
from halfbyte.modules.engine.errors import RequestError

if TYPE_CHECKING:
    from halfbyte.modules.model.embedding.retriever import Retriever

Ids = NDArray[np.int32]

TEXTS_AT_ONCE = 256  # the tokenizer holds some 100 bytes for each of their tokens


@dataclass(frozen=True, slots=True)
class Text:
    parts: tuple[Ids, ...]  # the texts of a request share all but their own
    tokens: int
    typed_from: int  # the first token of type 1, if any is
    skipped: int = 0  # tokens at the start that are left out of the pooling


class TextReader:
    """It changes nothing once it is made, so any thread may use it."""

    def __init__(self, model: "Retriever") -> None:
        self._model, self._frame, self._recipe = model, model.frame, model.recipe
        self._before, self._between, self._after = (
            np.array(part, np.int32) for part in (model.frame.before, model.frame.between, model.frame.after)
        )
        self._room = model.info.context_size - model.frame.tokens
        backend = model.tokenizer.backend
        # A document must not end its pair, or answer for the model, by spelling a control token.
        backend.encode_special_tokens = model.info.task == "rerank"
        framing = {
            *model.frame.before,
            *model.frame.between,
            *model.frame.after,
        } & model.tokenizer.special_ids
        self._forbidden = list(framing) if backend.encode_special_tokens else []

    def texts(self, request: EmbedRequest) -> tuple[list[Text], tuple[str, ...]]:
        """With notes on what was cut."""
        prompt, skipped = self._prompt(request.prompt_name), 0
        if prompt and not self._recipe.include_prompt:
            skipped = len(self._before) + len(next(self._encode([prompt])))
        bodies = list(self._encode(request.texts, prompt))
        notes = self._check_lengths(list(map(len, bodies)), request.truncate, "input")
        texts = [self._text(body[:0], body[: self._room], skipped) for body in bodies]
        for index, text in enumerate(texts):
            if not text.tokens:
                raise RequestError(f"input[{index}] is empty, and this model needs a token at least", "input")
        return texts, notes

    def pairs(self, request: RerankRequest) -> tuple[list[Text], tuple[str, ...]]:
        frame, prompt = self._frame, self._recipe.default_prompt
        notes: tuple[str, ...] = ()
        if "{instruction}" in frame.query_format:
            prefix, instruction = "", request.instruction or prompt
        else:
            prefix, instruction = prompt, ""
            notes = ("instruction was ignored, since this model takes none",) * bool(request.instruction)
        (query,) = self._encode(
            [frame.query_format.format(instruction=instruction, query=request.query)], prefix
        )
        documents = list(self._encode(request.documents, frame.text_prefix))
        lengths = [len(query) + len(document) for document in documents]
        notes += self._check_lengths(lengths, request.truncate, "documents")
        return [self._text(*_fit_pair(query, document, self._room)) for document in documents], notes

    def _text(self, query: Ids, body: Ids, skipped: int = 0) -> Text:
        tokens = self._frame.tokens + len(query) + len(body)
        typed_from = tokens - self._frame.typed * (len(body) + len(self._after))
        return Text((self._before, query, self._between, body, self._after), tokens, typed_from, skipped)

    def _prompt(self, name: str | None) -> str:
        prompts = self._recipe.prompts
        if name is not None and name not in prompts:
            known = f"its prompts are {', '.join(prompts)}" if prompts else "it has none"
            message = f"{self._model.info.name} has no prompt named {name!r:.80}; {known}"
            raise RequestError(message, "prompt_name")
        return self._recipe.default_prompt if name is None else prompts[name]

    def _encode(self, texts: Sequence[str], prefix: str = "") -> Iterator[Ids]:
        backend, rows = self._model.tokenizer.backend, self._model.info.vocab_size
        longest = max(map(len, texts), default=0)
        at_once = min(TEXTS_AT_ONCE, max(1, MAX_CHARACTERS // (longest + 1)))
        for first in range(0, len(texts), at_once):
            some = [prefix + text for text in texts[first : first + at_once]]
            some = [text.lower() for text in some] if self._recipe.lower_case else some
            for encoding in backend.encode_batch_fast(some, add_special_tokens=False):
                ids = np.array(encoding.ids, np.int32)
                if ids.max(initial=0) >= rows:
                    token = backend.id_to_token(int(ids.max()))
                    raise RequestError(f"The tokenizer has the token {token!r}, which the model lacks")
                # A unigram vocabulary has its control tokens among its pieces too.
                yield ids[~np.isin(ids, self._forbidden)] if self._forbidden else ids

    def _check_lengths(self, lengths: Sequence[int], truncate: bool, param: str) -> tuple[str, ...]:
        long = [index for index, length in enumerate(lengths) if length > self._room]
        if not long:
            return ()
        info, tokens = self._model.info, lengths[long[0]] + self._frame.tokens
        fact = f"{param}[{long[0]}] has {tokens} tokens{' with the query' * (info.task == 'rerank')}"
        if not truncate:
            message = (
                f"{fact}, but {info.name} reads {info.context_size} at most; shorten it, or allow truncate"
            )
            raise RequestError(message, param, "context_length_exceeded")
        return (
            f"{len(long)} of {len(lengths)} texts were cut to the {info.context_size} tokens "
            f"that {info.name} reads; {fact}",
        )


def _fit_pair(query: Ids, document: Ids, room: int) -> tuple[Ids, Ids]:
    """Cuts the longer one first, as transformers does."""
    shorter = min(len(query), len(document), room // 2)
    kept = shorter if len(query) <= len(document) else min(len(query), room - shorter)
    return query[:kept], document[: room - kept]
