"""The routes that embed and rerank: OpenAI's embeddings, and the reranking of Cohere, Jina and llama.cpp."""

import base64
import json
import uuid
from collections.abc import Iterable
from typing import Any, Literal

import numpy as np
from fastapi import APIRouter, Response
from numpy.typing import NDArray
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, StrictInt, model_validator
from starlette.requests import HTTPConnection

from halfbyte.modules.api.disconnect import WatchedResponse
from halfbyte.modules.api.errors import Json
from halfbyte.modules.api.fields import warn_ignored
from halfbyte.modules.api.off_loop import ListOf, OffLoopRoute, off_loop
from halfbyte.modules.api.service import Service
from halfbyte.modules.engine.errors import RequestError
from halfbyte.modules.serving.retrieval import Embeddings, EmbedRequest, Ranking, RerankRequest, embed, rerank


class RetrievalBody(BaseModel):
    model_config = ConfigDict(extra="allow")

    model: str | None = Field(None, description="A local model is loaded; other names mean the usual one")
    truncate: bool = Field(True, description="A text that is too long is cut with a warning, or else refused")
    user: str | None = Field(None, description="It has no effect")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {name: value for name, value in fields.items() if value is not None}

    def warnings(self, notes: Iterable[str]) -> Json:
        warnings = [*warn_ignored(list(self.model_extra or ())), *notes]
        return {"warnings": warnings} if warnings else {}


class EmbeddingsBody(RetrievalBody):
    input: str | ListOf[str] | ListOf[StrictInt] | ListOf[ListOf[StrictInt]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, description="Keeps the first so many, before normalizing")
    normalize: bool | None = Field(None, description="To length 1; by default as the model's files say")
    prompt_name: str | None = Field(None, description="One of the model's prompts, such as query")

    def request(self) -> EmbedRequest:
        texts = (
            [self.input]
            if isinstance(self.input, str)
            else [one for one in self.input if isinstance(one, str)]
        )
        if self.input and not texts:
            raise RequestError(
                "input holds token ids, which are usually tiktoken's and would give wrong vectors; "
                "send text. In LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False",
                "input",
            )
        return EmbedRequest(
            texts=texts,
            truncate=self.truncate,
            dimensions=self.dimensions,
            normalize=self.normalize,
            prompt_name=self.prompt_name,
        )

    def reply(self, model: str, result: Embeddings) -> Response:
        """It is written a vector at a time, since `json` holds the GIL until it returns."""
        data = ", ".join(
            json.dumps({"object": "embedding", "index": index, "embedding": self._encoded(vector)})
            for index, vector in enumerate(result.vectors)
        )
        rest = json.dumps({"model": model, "usage": _usage(result), **self.warnings(result.notes)})
        return Response(f'{{"object": "list", "data": [{data}], {rest[1:]}', media_type="application/json")

    def _encoded(self, vector: NDArray[np.float32]) -> str | list[float]:
        if self.encoding_format == "base64":
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return vector.tolist()


class Document(BaseModel):
    text: str


class RerankBody(RetrievalBody):
    query: str
    documents: ListOf[str | Document]
    top_n: int | None = Field(
        None, ge=0, validation_alias=AliasChoices("top_n", "top_k"), description="0 is all"
    )
    return_documents: bool = False
    instruction: str | None = Field(None, description="What relevant means, for Qwen3-Reranker")
    raw_scores: bool = Field(False, description="Gives logits, and not their sigmoid")

    def request(self) -> RerankRequest:
        texts = list(map(self._text, range(len(self.documents))))
        return RerankRequest(
            query=self.query, documents=texts, truncate=self.truncate, instruction=self.instruction
        )

    def reply(self, model: str, ranking: Ranking) -> Response:
        scores = ranking.logits if self.raw_scores else ranking.scores
        results = [
            {"index": index, "relevance_score": float(scores[index])}
            | ({"document": {"text": self._text(index)}} if self.return_documents else {})
            for index in np.argsort(-ranking.logits, kind="stable")[: self.top_n or None].tolist()
        ]
        head = {"id": f"rerank-{uuid.uuid4().hex}", "object": "list", "model": model}
        body = {**head, "results": results, "usage": _usage(ranking), **self.warnings(ranking.notes)}
        return Response(json.dumps(body), media_type="application/json")

    def _text(self, index: int) -> str:
        document = self.documents[index]
        return document if isinstance(document, str) else document.text


def _usage(result: Embeddings | Ranking) -> Json:
    return dict.fromkeys(("prompt_tokens", "total_tokens"), sum(result.tokens))


def retrieval_routes(service: Service) -> APIRouter:
    router = APIRouter(tags=["Retrieval"], route_class=OffLoopRoute)

    @router.post("/v1/embeddings")
    async def embeddings(body: EmbeddingsBody, connection: HTTPConnection) -> Response:
        """A vector for each text."""
        request = await off_loop(connection, body.request)

        async def answer() -> Response:
            async with service.engine_for(connection, body.model, "embed") as (engine, info):
                result = await embed(engine, request)
            return await off_loop(connection, lambda: body.reply(info.name, result), result.vectors.nbytes)

        return WatchedResponse(answer)

    @router.post("/v1/rerank")
    @router.post("/rerank", include_in_schema=False)
    async def reranking(body: RerankBody, connection: HTTPConnection) -> Response:
        """The documents by their relevance to the query, best first."""
        request = await off_loop(connection, body.request)

        async def answer() -> Response:
            async with service.engine_for(connection, body.model, "rerank") as (engine, info):
                ranking = await rerank(engine, request)
            return await off_loop(connection, lambda: body.reply(info.name, ranking))

        return WatchedResponse(answer)

    return router
