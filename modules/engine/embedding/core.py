"""The engine of an embedder or a reranker: synchronous, and stepped by the same loop as the other engine.

engine.admit(engine.embed(0, EmbedRequest(texts=["a", "b"])))
while engine.busy:
    for request_id, answer in engine.step(): ...
"""

from array import array
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from halfbyte.modules.engine.embedding.request import Embeddings, EmbedRequest, Ranking, RerankRequest
from halfbyte.modules.engine.embedding.steps import Job, Piece, Planner
from halfbyte.modules.engine.embedding.texts import Text, TextReader
from halfbyte.modules.engine.errors import GenerationError, RequestError
from halfbyte.modules.engine.events import Activity
from halfbyte.modules.engine.prompt.dialect import literal_of
from halfbyte.modules.engine.request import require_token_ids
from halfbyte.modules.model.embedding.readout import Floats

if TYPE_CHECKING:
    from halfbyte.modules.model.embedding.retriever import Retriever

Outcome = tuple[int, Embeddings | Ranking | GenerationError]  # a request's id, and its only event


class EmbeddingEngine:
    """`embed`, `rerank` and the methods on tokens change nothing, and may run in other threads."""

    def __init__(self, model: "Retriever") -> None:
        self.name, self.task = model.info.name, model.info.task
        self._model, self._reader = model, TextReader(model)
        self._planner = Planner(model.runner.limits, model.runner.profile.max_rows)
        self._activity = Activity()

    @property
    def busy(self) -> bool:
        return bool(self._planner.jobs)

    def embed(self, request_id: int, request: EmbedRequest) -> Job:
        """Tokenizes a request for `admit`, or raises RequestError."""
        recipe, width = self._model.recipe, self._model.readout.width
        if (request.dimensions or 0) > width:
            message = f"dimensions is {request.dimensions}, but the vectors of {self.name} have {width}"
            raise RequestError(message, "dimensions")
        texts, notes = self._reader.texts(request)

        def answer(vectors: Floats) -> Embeddings:
            vectors = vectors[:, : request.dimensions or recipe.dimensions]
            if recipe.normalize if request.normalize is None else request.normalize:
                vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
            return Embeddings(vectors, [text.tokens for text in texts], notes)

        return self._job(request_id, texts, answer)

    def rerank(self, request_id: int, request: RerankRequest) -> Job:
        pairs, notes = self._reader.pairs(request)
        tokens = [pair.tokens for pair in pairs]
        return self._job(request_id, pairs, lambda logits: Ranking(logits[:, 0], tokens, notes))

    def admit(self, job: Job) -> None:
        self._planner.jobs.append(job)

    def tokenize(self, text: str, add_bos: bool, parse_special: bool = True) -> "array[int]":
        """With `add_bos`, the tokens at both ends of a text are included."""
        literal, frame = literal_of(self._model.tokenizer), self._model.frame
        ids = literal.encode(text if parse_special else literal.hide(text), add_bos=False)
        return array("i", [*frame.before, *ids, *frame.after] if add_bos else ids)

    def tokenize_many(self, texts: list[tuple[str, bool]], parse_special: bool) -> "list[array[int]]":
        return [self.tokenize(text, add_bos, parse_special) for text, add_bos in texts]

    def pieces(self, tokens: list[int]) -> dict[int, bytes]:
        require_token_ids("tokens", tokens, self._model.info.vocab_size)
        return {token: self._model.tokenizer.token_bytes(token) for token in set(tokens)}

    def detokenize(self, tokens: list[int], skip_special: bool) -> str:
        require_token_ids("tokens", tokens, self._model.info.vocab_size)
        return str(self._model.tokenizer.backend.decode(list(tokens), skip_special_tokens=skip_special))

    def cancel(self, request_id: int) -> list[RequestError]:
        """Frees a request, and gives its last event. There is none if it has ended."""
        jobs = [job for job in self._planner.jobs if job.id == request_id]
        for job in jobs:
            self._end(job, "cancelled")
        return [RequestError("The request was cancelled") for _ in jobs]

    def take_activity(self) -> Activity:
        activity, self._activity = self._activity, Activity()
        activity.running = len(self._planner.jobs)
        return activity

    def step(self) -> list[Outcome]:
        if pieces := self._planner.plan():
            batch = self._planner.batch(pieces)
            states = self._model.runner.forward(batch).cpu().numpy()
            self._activity.prompt_tokens += len(batch.tokens)
            first = 0
            for piece in pieces:
                self._take(piece, states[first : first + len(piece.outputs)])
                first += len(piece.outputs)
        return [self._finish(job) for job in list(self._planner.jobs) if job.next_text == len(job.texts)]

    def _job(
        self, request_id: int, texts: list[Text], answer: Callable[[Floats], Embeddings | Ranking]
    ) -> Job:
        wanted = [self._model.readout.positions(text.tokens, text.skipped) for text in texts]
        return Job(request_id, texts, wanted, answer)

    def _take(self, piece: Piece, states: Floats) -> None:
        job = piece.job
        if piece.positions.stop < piece.text.tokens:
            job.states.append(states.copy())  # the next step overwrites them
            return
        if job.states:
            states, job.states = np.concatenate([*job.states, states]), []
        job.results.append(self._model.readout(states, job.wanted[piece.index].start))

    def _finish(self, job: Job) -> Outcome:
        results = np.array(job.results, np.float32).reshape(-1, self._model.readout.width)
        if not np.isfinite(results).all():
            self._end(job, "error")
            return job.id, GenerationError(f"{self.name} gave numbers that are not finite; download it again")
        self._end(job, "stop")
        return job.id, job.answer(results)

    def _end(self, job: Job, reason: str) -> None:
        self._planner.remove(job)
        self._activity.endings.append(reason)
