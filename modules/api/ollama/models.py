"""The local models under Ollama's names, as its tags, ps and show describe them."""

import asyncio
import hashlib
import json
import re
import time
from collections.abc import Mapping
from dataclasses import replace

from halfbyte.loaders.sources.local.model import LocalModel
from halfbyte.loaders.task import Task
from halfbyte.modules.api.errors import HttpError, Json
from halfbyte.modules.api.llamacpp.samplers import NAMES
from halfbyte.modules.api.ollama.model_files import (
    Prompting,
    Summary,
    read_prompting,
    read_summary,
    seems_to_see,
)
from halfbyte.modules.api.ollama.options import CENTURY_SECONDS
from halfbyte.modules.api.ollama.replies import timestamp
from halfbyte.modules.api.service import Service
from halfbyte.modules.model.info import ModelInfo
from halfbyte.modules.serving.loaded import LoadedModel
from halfbyte.modules.serving.models import LATEST
from halfbyte.modules.serving.naming import model_known

CAPABILITIES = {"generate": ("completion", "tools"), "embed": ("embedding",), "rerank": ("reranking",)}
THINKS = re.compile(r"think|reasoning", re.IGNORECASE)  # in a template
SUFFIX_HINT = "{# .Suffix #}"  # Continue fills in the middle only if a template has this word


class Models:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def require(self, name: str) -> tuple[str, Task]:
        """Our name for the model that a client means, and its task. No name is the default model."""
        if found := await model_known(self._service.models, name, stores=True):
            return found
        if not name and (default := self._service.engine.info):
            return default.name, default.task
        raise HttpError(404, f"model {name!a:.200} not found; /api/tags lists the local ones")

    async def tags(self) -> list[Json]:
        """The loaded ones come first, since clients offer the first."""
        loaded = self._loaded()

        def read() -> list[Json]:
            models = self._listing(loaded)
            entries = [_entry(models[name], loaded.get(name)) for name in dict.fromkeys([*loaded, *models])]
            adapters = self._service.models.adapters().values()
            return entries + [_entry(LocalModel(name=one.name, path=one.path), None) for one in adapters]

        return await asyncio.to_thread(read)

    async def running(self) -> list[Json]:
        loaded = self._loaded()
        models = await asyncio.to_thread(self._listing, loaded)
        return await asyncio.to_thread(
            lambda: [_entry(models[name], info) | _usage(info) for name, info in loaded.items()]
        )

    async def show(self, name: str) -> Json:
        """It loads nothing."""
        loaded = self._loaded()
        listing = await asyncio.to_thread(self._listing, loaded)
        if not (model := listing.get(name) or listing.get(name.removesuffix(LATEST))):
            name, _ = await self.require(name)
            # `get` says what is wrong with a model that is not listed.
            model = listing.get(name) or await asyncio.to_thread(self._service.models.get, name)
        info = loaded.get(model.name)
        summary = await asyncio.to_thread(_summary, model, info)
        if info:
            prompting = Prompting(info.chat_template or "", info.can_infill)
        else:
            prompting = await asyncio.to_thread(read_prompting, model)
            if limit := (await self._service.models.options(model.name, log=False)).context_size:
                summary = replace(summary, context_length=limit)
        sees = info.sees if info else await asyncio.to_thread(seems_to_see, model)
        return _description(model, info, summary, prompting, sees)

    def _loaded(self) -> dict[str, LoadedModel]:
        return {info.name: info for info in self._service.loaded()}

    def _listing(self, loaded: Mapping[str, ModelInfo]) -> dict[str, LocalModel]:
        """With the loaded models whose files have gone."""
        listed = {name: model for name, model in self._service.models.listing().items() if not model.problem}
        return {name: LocalModel(name=name, path=info.folder) for name, info in loaded.items()} | listed


def _summary(model: LocalModel, info: ModelInfo | None) -> Summary:
    summary = read_summary(model)
    if info is None:
        return summary
    return replace(
        summary,
        family=summary.family or info.family,
        precision=summary.precision if info.format == "float" else info.precision,
        context_length=info.context_size,
    )


def _entry(model: LocalModel, info: ModelInfo | None) -> Json:
    summary = _summary(model, info)
    name = model.name if ":" in model.name else model.name + LATEST
    identity = json.dumps([model.name, summary.size_bytes, summary.modified])
    return {
        "name": name,
        "model": name,
        "modified_at": timestamp(summary.modified),
        "size": summary.size_bytes,
        "digest": hashlib.sha256(identity.encode()).hexdigest(),
        "details": _details(summary),
    }


def _usage(info: LoadedModel) -> Json:
    seconds = CENTURY_SECONDS if info.expires_in is None else info.expires_in
    return {
        "expires_at": timestamp(time.time() + seconds),
        "size": info.memory_bytes,
        "size_vram": info.gpu_bytes,
        "context_length": info.context_size,
    }


def _details(summary: Summary) -> Json:
    return {
        "parent_model": "",
        "format": summary.format,
        "family": summary.family,
        "families": [summary.family],
        "parameter_size": summary.parameter_size,
        "quantization_level": summary.precision,
    }


def _description(
    model: LocalModel, info: ModelInfo | None, summary: Summary, prompting: Prompting, sees: bool
) -> Json:
    task = info.task if info else model.task
    capabilities = list(CAPABILITIES[task])
    if task == "generate":
        capabilities += ["thinking"] * bool(THINKS.search(prompting.chat_template))
        capabilities += ["vision"] * sees
        capabilities += ["insert"] * prompting.can_infill
    lengths = {"context_length": summary.context_length, "embedding_length": summary.embedding_length}
    parameters: list[tuple[str, object]] = []
    if summary.context_length:
        parameters.append(("num_ctx", summary.context_length))
    if info:
        parameters += [(NAMES.get(key, key), value) for key, value in info.sampling_defaults.items()]
        parameters += [("stop", stop) for stop in info.chat_defaults.stop]
    return {
        "parameters": "\n".join(f"{key:<30} {json.dumps(value)}" for key, value in parameters),
        "template": prompting.chat_template + SUFFIX_HINT * ("insert" in capabilities),
        **({"system": info.chat_defaults.system} if info and info.chat_defaults.system else {}),
        "details": _details(summary),
        "model_info": {
            "general.architecture": summary.family,
            "general.basename": model.name,
            **{f"{summary.family}.{key}": value for key, value in lengths.items() if value},
        },
        "capabilities": capabilities,
        "modified_at": timestamp(summary.modified),
    }
