"""What the routes share: the engine, the local models, the user's files and the open generations."""

import asyncio
import contextlib
import dataclasses
import logging
from collections.abc import AsyncGenerator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, model_validator
from starlette.requests import HTTPConnection

from halfbyte.loaders.sources.hub_id import HubModel
from halfbyte.loaders.sources.locate import list_models
from halfbyte.modules.api.errors import HttpError
from halfbyte.modules.api.fields import GenerationFields
from halfbyte.modules.api.guard import IS_ADMIN, require_admin
from halfbyte.modules.api.openai.bodies import ChatBody
from halfbyte.modules.engine.errors import RequestError
from halfbyte.modules.engine.events import Event
from halfbyte.modules.engine.process.client import EngineClient
from halfbyte.modules.engine.request import Chat, Request
from halfbyte.modules.library.characters import Characters
from halfbyte.modules.library.errors import NotFound
from halfbyte.modules.library.presets import Presets
from halfbyte.modules.library.remembered_options import with_remembered
from halfbyte.modules.model.options import LoadOptions

logger = logging.getLogger(__name__)

Events = AsyncGenerator[tuple[int, Event], None]


class LoadArguments(BaseModel):
    """Flags by name. They cannot name a path. As in text-generation-webui, 0 and "None" leave one unset."""

    model_config = ConfigDict(extra="allow")

    bits: int | None = Field(None, validation_alias=AliasChoices("wbits", "gptq_bits"), ge=0, le=8)
    group_size: int | None = Field(None, validation_alias="groupsize", ge=-1, le=2**20)
    family: str | None = Field(None, validation_alias=AliasChoices("model_type", "gptq_model_type"))
    context_size: int | None = Field(None, validation_alias=AliasChoices("ctx_size", "n_ctx", "max_seq_len"))
    threads: int | None = Field(None, ge=0, le=1024)
    cpu_only: bool | None = Field(None, validation_alias="cpu")

    @model_validator(mode="before")
    @classmethod
    def _without_unset(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {name.replace("-", "_"): value for name, value in given.items() if value and value != "None"}


class Service:
    def __init__(self, engine: EngineClient, loading: LoadOptions, user_data: Path) -> None:
        """`loading` holds the start-up flags, from which every load starts."""
        self.engine = engine
        self._loading = loading
        self._user_data = user_data
        self._presets = Presets(user_data)
        self._characters = Characters(user_data)
        self._template: tuple[LoadOptions, str] | None = None  # given with a load, and lasts as long
        self._stops: dict[asyncio.Event, str | None] = {}  # each open generation's, with its client's address

    async def local_models(self) -> list[str]:
        return await asyncio.to_thread(list_models, self._loading.model_dir)

    async def load(
        self,
        connection: HTTPConnection,
        name: str,
        arguments: LoadArguments | None,
        template: str | None = None,
    ) -> None:
        require_admin(connection, "Loading a model")
        local = await self._local_name(name)
        if local is None:
            choices = ", ".join(await self.local_models()) or "none yet"
            raise HttpError(404, f"There is no local model {name!r}; there are: {choices}", "model_not_found")
        arguments = arguments or LoadArguments.model_validate({})
        warn_ignored(list(arguments.model_extra or ()))
        # Not by model_dump, where an unknown argument such as "bits" would stand in for the field.
        values = {field: getattr(arguments, field) for field in LoadArguments.model_fields}
        options = self._options(local, {field: value for field, value in values.items() if value is not None})
        await self.engine.load(options)
        self._template = (options, template) if template else None

    async def unload(self, connection: HTTPConnection) -> None:
        require_admin(connection, "Unloading a model")
        await self.engine.unload()

    async def model_named(self, connection: HTTPConnection, name: str | None) -> LoadOptions | None:
        """Clients send names such as "gpt-4o", which mean whichever model is loaded. That is None."""
        local = await self._local_name(name) if name else None
        if local is None:
            return None
        if self.engine.serves(local):
            # Should another be loaded before this request's turn, only an admin may bring this one back.
            return self.engine.options if connection.scope.get(IS_ADMIN) else None
        require_admin(connection, f"Loading {local}")
        return self._options(local, {})

    def preset(self, body: GenerationFields) -> Mapping[str, float] | None:
        try:
            return None if body.preset_name is None else self._presets.get(body.preset_name)
        except NotFound as error:
            raise RequestError(str(error), "preset") from error

    def chat(self, connection: HTTPConnection, body: ChatBody, model: LoadOptions | None = None) -> Chat:
        if body.instruction_template_str:  # the sandbox does not bound the memory that a template takes
            require_admin(connection, "instruction_template_str")
        try:
            card = self._characters.get(body.character) if body.character not in ("", "None") else None
        except NotFound as error:
            raise RequestError(str(error), "character") from error
        given = self._template
        return body.chat(card, given[1] if given and given[0] is (model or self.engine.options) else None)

    async def generate(
        self, connection: HTTPConnection, requests: Sequence[Request], model: LoadOptions | None = None
    ) -> Events:
        stop = asyncio.Event()
        self._stops[stop] = _address(connection)
        try:
            async with contextlib.aclosing(self.engine.generate_many(requests, stop, model)) as events:
                async for event in events:
                    yield event
        finally:
            del self._stops[stop]

    def stop(self, connection: HTTPConnection) -> None:
        """Ends what the API is generating for the same address, and leaves other machines' work alone."""
        for stop, address in self._stops.items():
            if address == _address(connection):
                stop.set()

    async def _local_name(self, name: str) -> str | None:
        """It is only ever compared with a listing, and so cannot be a path."""
        names, hub = await self.local_models(), HubModel.parse(name) if len(name) < 256 else None
        return next((each for each in (name, hub.folder_name if hub else name) if each in names), None)

    def _options(self, name: str, changes: Mapping[str, Any]) -> LoadOptions:
        options = dataclasses.replace(self._loading.for_model(name), **changes)
        return with_remembered(options, self._user_data)


def warn_ignored(ignored: Sequence[str]) -> list[str]:
    """Logs the names of fields that have no effect, and gives the warnings for the reply."""
    warnings = [f"{name!a:.80} is not supported and was ignored" for name in ignored[:50]]
    if warnings:
        logger.warning("In a request, %s", "; ".join(warnings))
    return warnings


def _address(connection: HTTPConnection) -> str | None:
    return connection.client.host if connection.client else None
