"""The model manager, through which the command line, the page and the API all list and load models."""

import asyncio
import contextlib
import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from halfbyte.loaders.sources.hub_id import HubModel
from halfbyte.loaders.sources.locate import list_models
from halfbyte.modules.engine.process.client import EngineClient
from halfbyte.modules.library import remembered_options
from halfbyte.modules.library.errors import NotFound
from halfbyte.modules.model.info import ModelInfo
from halfbyte.modules.model.options import LoadOptions
from halfbyte.modules.serving.catalog import Catalog

logger = logging.getLogger(__name__)

Choices = Mapping[str, Any]  # for one load, by LoadOptions' fields; None leaves one to the model's files


class ModelManager:
    """The engine, the local models, and the rule that gives each load its options.

    Each option comes from the first of these that sets it: the load's own choices, the start-up flags,
    what is remembered for the model. Use it from the engine's event loop.
    """

    def __init__(self, engine: EngineClient, flags: LoadOptions, user_data: Path) -> None:
        self.engine = engine
        self.catalog = Catalog()
        self.folder = flags.model_dir.absolute()
        self._flags = flags
        self._user_data = user_data
        self._startup_info: ModelInfo | None = None  # of the model that --model names, once it has loaded

    async def local_names(self) -> list[str]:
        return await asyncio.to_thread(list_models, self.folder)

    async def local_name(self, name: str) -> str | None:
        """The local model with this name or Hub id. It is compared with a listing, so it cannot be a path."""
        names, hub = await self.local_names(), HubModel.parse(name) if len(name) < 256 else None
        return next((each for each in (name, hub.folder_name if hub else name) if each in names), None)

    def folders(self) -> dict[str, Path]:
        """The local models by name, and then the one that --model names if it lies elsewhere."""
        folders = {name: self.folder / name for name in list_models(self.folder)}
        if info := self._startup_info:
            folders.setdefault(info.name, info.folder)
        return folders

    def folder_of(self, name: str) -> Path:
        folders = self.folders()
        if name not in folders:
            raise NotFound(f"There is no model {name!r} in {self.folder}" if name else "Choose a model first")
        return folders[name]

    def startup_options(self, model: str) -> LoadOptions:
        """The options of the model that the server starts with, which is named as --model takes it."""
        options, notes = self._merge(model, self._flags.for_model(model), {})
        _log(notes)
        return options

    async def options(self, name: str, choices: Choices | None = None, *, log: bool = True) -> LoadOptions:
        """The options for a later load of one of `folders`."""
        folder, choices = await asyncio.to_thread(self.folder_of, name), choices or {}
        is_startup = self._is_startup_model(name, folder)
        flags = self._flags if is_startup else self._flags.for_model(name)
        if name in await self.local_names():  # --model may have named one of the folder's several copies
            flags = dataclasses.replace(flags, model=name)
        options, notes = self._merge(name, flags, choices)
        # --gptq-bits and --groupsize were not typed for this model, so they must not keep it from loading.
        without = self._merge(name, dataclasses.replace(flags, bits=None, group_size=None), choices)
        if not is_startup and options != without[0] and await self.catalog.lacks_weights(folder, options):
            options, notes = without
            notes.append(f"{name} has no weights that suit --gptq-bits and --groupsize, so they are left out")
        _log(notes if log else [])
        return options

    async def load(self, options: LoadOptions) -> ModelInfo:
        info = await self.engine.load(options)
        if options.model == self._flags.model:
            self._startup_info = info
        return info

    def remember(self, name: str, choices: Choices) -> None:
        remembered_options.remember(name, choices, self._user_data)

    def _is_startup_model(self, name: str, folder: Path) -> bool:
        """--model may have named it by a path or a Hub id."""
        if (info := self._startup_info) and name == info.name:
            with contextlib.suppress(OSError):
                return folder.samefile(info.folder)
        return name == self._flags.model

    def _merge(self, name: str, flags: LoadOptions, choices: Choices) -> tuple[LoadOptions, list[str]]:
        """The options, and what the log should say about them."""
        unset = [key for key in remembered_options.FIELDS if key not in choices]
        remembered = remembered_options.remembered(name, self.folder, self._user_data) if unset else {}
        used = {
            key: value for key, value in remembered.items() if key in unset and getattr(flags, key) is None
        }
        listing = ", ".join(f"{key.replace('_', ' ')} {value}" for key, value in used.items())
        notes = [f"Using the options remembered for {name}: {listing}"] if used else []
        return dataclasses.replace(flags, **used, **choices), notes


def _log(notes: Sequence[str]) -> None:
    for note in notes:
        logger.info("%s", note)
