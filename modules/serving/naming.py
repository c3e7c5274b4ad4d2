"""Which model a request's `model` means, given what the request is for."""

import asyncio
from collections.abc import Sequence

from halfbyte.loaders.sources.local.model import LocalModel
from halfbyte.loaders.sources.local.names import MOST_NAMED
from halfbyte.loaders.task import Task
from halfbyte.modules.engine.errors import RequestError
from halfbyte.modules.library.errors import NotFound
from halfbyte.modules.serving.adapters import adapter_named, base_of
from halfbyte.modules.serving.models import LATEST, ModelManager

NOUNS: dict[Task, str] = {"generate": "chat model", "embed": "embedder", "rerank": "reranker"}
EXAMPLES: dict[Task, str] = {
    "embed": "sentence-transformers/all-MiniLM-L6-v2",
    "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
}


async def model_meant(models: ModelManager, name: str | None, task: Task, stores: bool) -> str | None:
    """A loaded or local model's name, or None for the default chat model.

    Clients send any name, such as "gpt-4o". For embedding and reranking, one that is not known means the
    model that was loaded on purpose, or else the only local one. It never means one that another request
    happened to load, since an index cannot mix two models' vectors.

    Without `stores`, the names of other programs' models are not known.
    """
    if found := await model_known(models, name, stores):
        known, its_task = found
        if its_task != task:
            others = _choices(task, [model.name for model in await _local(models, task)])
            article = "an" if its_task == "embed" else "a"
            raise RequestError(
                f"{known} is {article} {NOUNS[its_task]}, and no {NOUNS[task]}; {others}", "model"
            )
        return known
    if task == "generate":
        return None
    names = [model.name for model in models.pooled() if model.needs.task == task and model.is_chosen]
    if not names:
        local = await _local(models, task)
        names = [model.name for model in [*filter(models.is_in_folders, local)] or local]
    if len(names) == 1:
        return names[0]
    which = f"There is no {NOUNS[task]} {name[:200]!r}" if name else f"The request names no {NOUNS[task]}"
    raise NotFound(f"{which}; {_choices(task, names)}")


async def model_known(models: ModelManager, name: str | None, stores: bool) -> tuple[str, Task] | None:
    """The name and the task of the loaded or local model that has this name, if any has.

    An adapter's name gives its base.
    """
    if not name:
        return None
    if adapter := await adapter_named(models, name):
        base = await base_of(models, adapter, may_load=stores)
        return (base, "generate") if base else None
    residency = models.engine.pool.residency
    pooled = residency.named(name)
    local = None if pooled else await models.local_model(name, recent=True, stores=stores)
    if local and not (pooled := residency.named(local.name)):
        return local.name, local.task
    pooled = pooled or residency.named(name.removesuffix(LATEST))  # --model may have named it by a path
    return (pooled.name, pooled.needs.task) if pooled else None


async def _local(models: ModelManager, task: Task) -> list[LocalModel]:
    listing = await asyncio.to_thread(models.listing, recent=True)
    return [model for model in listing.values() if model.task == task and not model.problem]


def _choices(task: Task, names: Sequence[str]) -> str:
    if names:
        return f"set model to one of {', '.join(names[:MOST_NAMED])}"
    return f"add one, as with `halfbyte download {EXAMPLES[task]}`" if task in EXAMPLES else "add one"
