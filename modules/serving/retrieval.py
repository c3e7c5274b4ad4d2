"""Embeds and reranks through the engine of a loaded model. Cancelling either stops the work within a step."""

import logging
from collections.abc import Iterable

from halfbyte.modules.engine.embedding.request import Embeddings, EmbedRequest, Ranking, RerankRequest
from halfbyte.modules.engine.process.client import EngineClient

__all__ = ["EmbedRequest", "Embeddings", "Ranking", "RerankRequest", "embed", "rerank"]

logger = logging.getLogger(__name__)


async def embed(engine: EngineClient, request: EmbedRequest) -> Embeddings:
    """A vector for each text. A model that is no embedder gives a RequestError."""
    result: Embeddings = await engine.call("embed", request.size, request)
    _log(result.notes)
    return result


async def rerank(engine: EngineClient, request: RerankRequest) -> Ranking:
    """How relevant each document is to the query. A model that is no reranker gives a RequestError."""
    result: Ranking = await engine.call("rerank", request.size, request)
    _log(result.notes)
    return result


def _log(notes: Iterable[str]) -> None:
    """Few clients show a reply's warnings."""
    for note in notes:
        logger.warning("%s", note)
