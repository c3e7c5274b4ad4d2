"""What a model is for."""

from collections.abc import Mapping
from typing import Literal

Task = Literal["generate", "embed", "rerank"]

KINDS: Mapping[Task, str] = {
    "generate": "a chat model",
    "embed": "an embedding model",
    "rerank": "a reranker",
}
WORK: Mapping[Task, str] = {"generate": "write text", "embed": "make embeddings", "rerank": "rerank"}


def wrong_task(name: str, task: Task, wanted: Task) -> str:
    """The message for a model that is asked for another kind's work."""
    return f"{name} is {KINDS[task]}, and does not {WORK[wanted]}; name {KINDS[wanted]} instead"
