"""The model manager, through which the command line, the page and the API all list and load models."""

import asyncio
import contextlib
import dataclasses
import logging
import os
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.choice import WeightChoice
from halfbyte.loaders.sources.early_check import refuse_bad_gguf
from halfbyte.loaders.sources.local.adapters import LocalAdapter, local_adapters
from halfbyte.loaders.sources.local.damage import find_damage
from halfbyte.loaders.sources.local.listing import local_models
from halfbyte.loaders.sources.local.model import LocalModel
from halfbyte.loaders.sources.local.names import named
from halfbyte.loaders.sources.locate import as_listed, find_local
from halfbyte.modules.engine.errors import LoadFailed, RequestError
from halfbyte.modules.engine.process.client import EngineClient
from halfbyte.modules.engine.process.supervisor import Supervisor
from halfbyte.modules.library import remembered_options
from halfbyte.modules.library.errors import NotFound
from halfbyte.modules.model.info import ModelInfo
from halfbyte.modules.model.options import LoadOptions
from halfbyte.modules.serving.catalog import Catalog
from halfbyte.modules.serving.loaded import LoadedModel

logger = logging.getLogger(__name__)

Choices = Mapping[str, Any]  # for one load, by LoadOptions' fields; None leaves one to the model's files
FIXED_BY_GGUF = ("bits", "group_size", "family")  # what a quantized GGUF leaves no choice in
LATEST = ":latest"  # Ollama's clients add it to a name that has no tag
REUSE_FACTOR = 20  # a listing is recent for so many times as long as it took to make


class ModelManager:
    """The engine, the local models, and the rule that gives each load its options.

    Each option comes from the first of these that sets it: the load's own choices, the start-up flags,
    what is remembered for the model. Use it from the engine's event loop.
    """

    def __init__(self, engine: EngineClient, flags: LoadOptions, user_data: Path) -> None:
        self.engine = engine
        self.catalog = Catalog()
        self.folder = flags.model_dir.absolute()  # the only one that is written to
        self.folders = [folder.absolute() for folder in flags.model_dirs]
        self._roots = {Path(os.path.abspath(folder)) for folder in self.folders}
        self._flags = flags
        self.user_data = user_data
        self._startup: LocalModel | None = None  # the model that --model names, once it has loaded
        self._recent: tuple[float, list[LocalModel]] = 0.0, []  # a listing, and until when it may be reused
        self._recent_adapters: tuple[float, list[LocalAdapter]] = 0.0, []

    def listing(self, *, recent: bool = False) -> dict[str, LocalModel]:
        """The local models by name, and then the one that --model names if it lies elsewhere."""
        models = {model.name: model for model in self._local(recent)}
        if self._startup and not self._startup.root:
            models.setdefault(self._startup.name, self._startup)
        return models

    def names(self, *, recent: bool = False) -> list[str]:
        """The chat models of `listing` that are not known to be unloadable."""
        models = self.listing(recent=recent).values()
        return [model.name for model in models if model.task == "generate" and not model.problem]

    def adapters(self, *, recent: bool = False) -> dict[str, LocalAdapter]:
        """The adapter of --lora and those of the model folders, by names that no model has."""
        expiry, adapters = self._recent_adapters
        if not recent or time.monotonic() >= expiry:
            started = time.thread_time()
            taken = [
                name for model in self.listing(recent=True).values() for name in (model.name, model.group)
            ]
            adapters = local_adapters(self._flags.model_dirs, taken, self._flags.lora)
            self._recent_adapters = time.monotonic() + REUSE_FACTOR * (time.thread_time() - started), adapters
        return {adapter.name: adapter for adapter in adapters}

    def given_base(self, adapter: LocalAdapter) -> str | None:
        """The model that --lora gave this adapter to, if it did."""
        if not (given := self._flags.lora) or given.path != adapter.path:
            return None
        return self._startup.name if self._startup else self._flags.model

    async def local_names(self) -> list[str]:
        """The loadable models of the model folders and the stores, whatever their task."""
        models = await asyncio.to_thread(self._local, False)
        return [model.name for model in models if not model.problem]

    async def offered_names(self) -> list[str]:
        """Those, the loaded ones and the adapters. Clients take the first, so the default one leads."""
        local = [model for model in await asyncio.to_thread(self._local, False) if not model.problem]
        tasks = {info.name: info.task for info in self.served()} | {model.name: model.task for model in local}
        tasks |= dict.fromkeys(await asyncio.to_thread(self.adapters), "generate")
        names = sorted(tasks, key=lambda name: tasks[name] != "generate")
        default = self.engine.options and self.engine.options.lora
        return sorted(names, key=lambda name: not default or name != default.name)

    async def local_name(self, name: str, *, recent: bool = False, stores: bool = True) -> str | None:
        model = await self.local_model(name, recent=recent, stores=stores)
        return model.name if model else None

    async def local_model(self, name: str, *, recent: bool = False, stores: bool = True) -> LocalModel | None:
        """The local model that a client means. The name is never taken for a path.

        One that leaves the quantization open means a loaded one, if there is any. Without `stores`, only the
        model folders and the loaded models count.
        """
        models = await asyncio.to_thread(self._local, recent)
        if not stores:
            models = [
                model for model in models if self.is_in_folders(model) or self.engine.serves(model.name)
            ]
        try:
            found = named(models, name, self._flags.bits)
            if not found and name.endswith(LATEST):
                name = name.removesuffix(LATEST)
                found = named(models, name, self._flags.bits)
        except LoadError as error:
            raise RequestError(str(error), "model") from error
        if found and found.gguf and found.name != name and not found.problem:
            for loaded in (each for each in models if each.group == found.group):
                with contextlib.suppress(LoadError):
                    if self.engine.serves(loaded.name) and named([loaded], name):
                        return loaded
        return found

    def is_in_folders(self, model: LocalModel) -> bool:
        return model.root in self._roots

    def pooled(self) -> list[Supervisor]:
        """The models that have been loaded and not unloaded, in any state, the default one first."""
        residency = self.engine.pool.residency
        return sorted(residency.models, key=lambda model: model is not residency.default)

    def served(self) -> list[ModelInfo]:
        """The models that can answer, in memory or idle, the default one first."""
        return [model.info for model in self.pooled() if model.info and model.state in ("ready", "idle")]

    def can_answer(self) -> bool:
        """Whether the default chat model can, or on a server with none, any other."""
        return bool(self.engine.info or (self.engine.state == "empty" and self.served()))

    def loaded(self) -> list[LoadedModel]:
        """The models in memory, the default one first."""
        loaded = []
        for model in self.pooled():
            if (worker := model.worker) and worker.info:
                usage = {"memory_bytes": worker.memory_bytes(), "gpu_bytes": worker.gpu_bytes}
                loaded.append(LoadedModel.of(worker.info, **usage, expires_in=model.expires_in))
        return loaded

    def get(self, name: str) -> LocalModel:
        models = self.listing()
        if name not in models:
            raise NotFound(f"There is no model {name!r} in {self.folder}" if name else "Choose a model first")
        if problem := models[name].problem:
            raise LoadFailed(problem)  # before the loaded model has to make way
        return models[name]

    def startup_options(self, model: str) -> LoadOptions:
        """The options of the model that the server starts with, which is named as --model takes it."""
        listed = None
        with contextlib.suppress(LoadError):  # the load will report it
            listed = find_local(model, self._flags.model_dirs, WeightChoice(self._flags.bits))
        name = listed.name if listed and listed.root else model
        flags = self._flags.for_model(model)
        if listed and listed.task != "generate" and model != self._flags.model:
            flags = _beside_chat(flags)
        options, notes = _merge(name, flags, self._remembered(name, {}, listed), {})
        _log(notes)
        return options

    async def options(self, name: str, choices: Choices | None = None, *, log: bool = True) -> LoadOptions:
        """The options for a later load of one of `listing`."""
        model, choices = await asyncio.to_thread(self.get, name), choices or {}
        is_startup = self._is_startup_model(model)
        flags = self._flags if is_startup else self._flags.for_model(name)
        if model.root:  # --model may have named one of the folder's several copies
            flags = dataclasses.replace(flags, model=name)
        elif model.gguf:
            flags = dataclasses.replace(flags, model=str(model.path))
        if model.gguf and not is_startup:  # it always says what it is
            flags = dataclasses.replace(flags, family=None)
        if model.task != "generate" and not is_startup:
            flags = _beside_chat(flags)
        remembered = self._remembered(name, choices, model)
        options, notes = _merge(name, flags, remembered, choices)
        # --gptq-bits and --groupsize were not typed for this model, so they must not keep it from loading.
        without = _merge(name, dataclasses.replace(flags, bits=None, group_size=None), remembered, choices)
        if not is_startup and options != without[0] and await self._lacks_weights(model, options):
            options, notes = without
            notes.append(f"{name} has no weights that suit --gptq-bits and --groupsize, so they are left out")
        _log(notes if log else [])
        return options

    async def check(self, options: LoadOptions) -> None:
        """Refuses a damaged model before the loaded one has to make way for it."""
        if self._has_models():
            await asyncio.to_thread(refuse_bad_ggufs, options)
            await asyncio.to_thread(_refuse_damaged_folder, options)

    async def check_thoroughly(self, name: str, options: LoadOptions) -> None:
        """Also checks its tensors and the options against them. That takes seconds for an unread model."""
        if self._has_models():
            await self.check(options)
            model = await asyncio.to_thread(self.get, name)
            if reason := await self.catalog.refusal(model.path, options):
                raise LoadFailed(reason)

    async def paths_in_use(self) -> list[Path]:
        """The real paths that the loaded models would be read from again, after idling or a crash."""
        paths = []
        for options in [model.options for model in self.pooled()]:
            for name in filter(None, (options.model, options.draft_model, options.tokenizer)):
                choice = WeightChoice(options.bits if name == options.model else None)
                with contextlib.suppress(LoadError):
                    if found := await asyncio.to_thread(find_local, name, options.model_dirs, choice):
                        paths.append(found.path.resolve())
        return paths

    async def load(self, options: LoadOptions) -> ModelInfo:
        await self.check(options)
        info = await self.engine.load(options)
        if options.model == self._flags.model:
            self._startup = loaded = _as_loaded(options, info)
            if loaded.gguf:  # a name without a tag may come to mean another quantization
                self.engine.pool.residency.rename(options, loaded.name if loaded.root else str(loaded.path))
        return info

    def remember(self, name: str, choices: Choices) -> None:
        remembered_options.remember(name, choices, self.user_data)

    def _has_models(self) -> bool:
        return bool(self.engine.info or self.served())

    def _local(self, recent: bool) -> list[LocalModel]:
        """Callers that come with every request take a `recent` listing, so that many models slow none."""
        expiry, models = self._recent
        if not recent or time.monotonic() >= expiry:
            started = time.thread_time()
            models = local_models(self._flags.model_dirs)
            self._recent = time.monotonic() + REUSE_FACTOR * (time.thread_time() - started), models
        return models

    async def _lacks_weights(self, model: LocalModel, options: LoadOptions) -> bool:
        """A quantized GGUF has one set of weights, which its name has chosen already."""
        return model.is_quantized_gguf or await self.catalog.lacks_weights(model.path, options)

    def _is_startup_model(self, model: LocalModel) -> bool:
        """--model may have named it by a path or a Hub id."""
        if self._startup and model.name == self._startup.name:
            with contextlib.suppress(OSError):
                return model.path.samefile(self._startup.path)
        return model.name == self._flags.model

    def _remembered(self, name: str, choices: Choices, model: LocalModel | None) -> Choices:
        """What is remembered for the model, of the options that its files and the choices leave open."""
        fixed = FIXED_BY_GGUF if model and model.is_quantized_gguf else ()
        unset = [key for key in remembered_options.FIELDS if key not in (*choices, *fixed)]
        # text-generation-webui's file in a model folder has patterns, which were written for chat models.
        folders = self.folders if model is None or model.task == "generate" else []
        remembered = remembered_options.remembered(name, folders, self.user_data) if unset else {}
        return {key: value for key, value in remembered.items() if key in unset}


def _merge(
    name: str, flags: LoadOptions, remembered: Choices, choices: Choices
) -> tuple[LoadOptions, list[str]]:
    """The options, and what the log should say about them."""
    used = {key: value for key, value in remembered.items() if getattr(flags, key) is None}
    listing = ", ".join(f"{key.replace('_', ' ')} {value}" for key, value in used.items())
    notes = [f"Using the options remembered for {name}: {listing}"] if used else []
    return dataclasses.replace(flags, **used, **choices), notes


def _beside_chat(flags: LoadOptions) -> LoadOptions:
    """An embedder's or a reranker's share of the flags: those about the machine, and none about a model."""
    return LoadOptions(
        model=flags.model,
        model_dir=flags.model_dir,
        more_model_dirs=flags.more_model_dirs,
        kernels=flags.kernels,
        cpu_only=flags.cpu_only or (bool(flags.gpu_layers) and not any(flags.gpu_layers)),
        threads=flags.threads,
    )


def refuse_bad_ggufs(options: LoadOptions) -> None:
    """Checks the model and its draft without a worker."""
    try:
        refuse_bad_gguf(options.model, options.model_dirs, options.bits)
        refuse_bad_gguf(options.draft_model, options.model_dirs)
    except LoadError as error:
        raise LoadFailed(str(error)) from error


def _refuse_damaged_folder(options: LoadOptions) -> None:
    found = find_local(options.model, options.model_dirs, WeightChoice(options.bits))
    if found and not found.gguf and (damage := find_damage(found.path, tokenizer=not options.tokenizer)):
        raise LoadFailed(damage)


def _as_loaded(options: LoadOptions, info: ModelInfo) -> LocalModel:
    """The model that has just loaded, as the page lists it if no model folder or store has it."""
    with contextlib.suppress(LoadError):
        found = find_local(options.model, options.model_dirs, WeightChoice(options.bits))
        if found and found.gguf:
            return dataclasses.replace(as_listed(found, options.model_dirs), name=info.name)
    return LocalModel(name=info.name, path=info.folder, task=info.task)


def _log(notes: Sequence[str]) -> None:
    for note in notes:
        logger.info("%s", note)
