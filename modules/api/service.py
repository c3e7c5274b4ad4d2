"""What every protocol's routes call: serving and the library, with the API's own checks of the caller."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping
from dataclasses import replace
from pathlib import Path

from starlette.requests import HTTPConnection

from halfbyte.loaders.task import Task
from halfbyte.modules.api.errors import HttpError
from halfbyte.modules.api.guard import IS_ADMIN, require_admin
from halfbyte.modules.api.limits import check_prompt_size
from halfbyte.modules.engine.errors import EngineUnavailable, RequestError
from halfbyte.modules.engine.process.client import EngineClient
from halfbyte.modules.engine.process.pool import Wanted
from halfbyte.modules.engine.process.supervisor import Supervisor
from halfbyte.modules.engine.prompt.prepare import Prompt
from halfbyte.modules.engine.request import Chat, Request
from halfbyte.modules.library.cards import Character
from halfbyte.modules.library.characters import Characters
from halfbyte.modules.library.errors import NotFound
from halfbyte.modules.library.presets import Presets
from halfbyte.modules.model.info import ModelInfo
from halfbyte.modules.serving.adapters import adapter_named
from halfbyte.modules.serving.loaded import LoadedModel
from halfbyte.modules.serving.models import Choices, ModelManager
from halfbyte.modules.serving.naming import model_known, model_meant
from halfbyte.modules.serving.output import Events

UNSET = ("", "None")  # text-generation-webui's clients send either


class Service:
    """The models, presets and characters as a caller may use them, and the API's open generations."""

    def __init__(self, models: ModelManager, user_data: Path) -> None:
        self.models = models
        self.engine = models.engine
        self._presets = Presets(user_data)
        self._characters = Characters(user_data)
        self._stops: dict[asyncio.Event, str | None] = {}  # each open generation's, with its client's address

    async def load(
        self, connection: HTTPConnection, name: str, choices: Choices, template: str | None = None
    ) -> None:
        require_admin(connection, "Loading a model")
        local = await self.models.local_name(name)
        if local is None and await adapter_named(self.models, name):
            raise RequestError(f"{name} is an adapter; load its base, and send this name as model", "model")
        if local is None:
            names = ", ".join(await self.models.local_names()) or "none yet"
            raise HttpError(404, f"There is no local model {name!r}; there are: {names}", "model_not_found")
        await self.models.load(
            replace(await self.models.options(local, choices), chat_template=template or None)
        )

    async def unload(self, connection: HTTPConnection, model: str | None = None) -> None:
        """Unloads what `model` means, or else every model, and fails their open requests.

        To let those finish, and any client load it again, `keep` it for 0 seconds.
        """
        require_admin(connection, "Unloading a model")
        if not model:
            await self.engine.unload()
        elif pooled := await self._pooled(model):
            await self.engine.unload(pooled.name)

    async def keep(self, connection: HTTPConnection, model: str | None, seconds: float | None) -> bool:
        """Sets how long a model stays in memory once it is idle, for this load; None is for ever.

        Call it after the model has loaded. Clients send this unasked, so one without the admin key is not
        refused, but changes nothing and gets False.
        """
        if not connection.scope.get(IS_ADMIN):
            return False
        with contextlib.suppress(HttpError):  # a model from elsewhere may have been unloaded meanwhile
            if pooled := await self._pooled(model):
                pooled.keep(seconds)
        return True

    async def model_named(
        self, connection: HTTPConnection, name: str | None, task: Task = "generate"
    ) -> Wanted:
        """What a request's `model` asks the pool for. A name such as "gpt-4o" gives None, the default."""
        is_admin, residency = bool(connection.scope.get(IS_ADMIN)), self.engine.pool.residency
        try:
            # Chat clients send any name, so one that Ollama happens to hold must not get them refused.
            meant = await model_meant(self.models, name, task, stores=is_admin or task != "generate")
        except NotFound as error:
            raise HttpError(404, str(error), "model_not_found") from error
        if meant is None:
            return None
        if pooled := residency.named(meant):
            if is_admin:  # should it leave before this request's turn, only an admin may bring it back
                return pooled.options
            return None if task == "generate" and residency.has_one_place(task, pooled.options) else meant
        require_admin(connection, f"Loading {meant}")
        options = await self.models.options(meant)
        await self.models.check(options)
        return options

    def preset(self, name: str | None) -> Mapping[str, float] | None:
        try:
            return None if name is None or name in UNSET else self._presets.get(name)
        except NotFound as error:
            raise RequestError(str(error), "preset") from error

    def character(self, name: str) -> Character | None:
        try:
            return None if name in UNSET else self._characters.get(name)
        except NotFound as error:
            raise RequestError(str(error), "character") from error

    @contextlib.asynccontextmanager
    async def engine_for(
        self, connection: HTTPConnection, model: str | None, task: Task = "generate"
    ) -> AsyncIterator[tuple[EngineClient, ModelInfo]]:
        """The engine of the model that a request's `model` means, which stays loaded for the block.

        Inside it, use that engine alone: `generate` could queue behind a load that waits for the block.
        """
        async with self.engine.hold(await self.model_named(connection, model, task)) as engine:
            if engine.info is None:
                raise EngineUnavailable("The model has just been unloaded; try again")
            yield engine, engine.info

    async def generate(
        self, connection: HTTPConnection, request: Request, model: str | None = None
    ) -> Events:
        """The events of a request, from the model that its `model` means."""
        _check(connection, request)
        wanted, stop = await self.model_named(connection, model), asyncio.Event()
        if adapter := await adapter_named(self.models, model):
            request = replace(request, adapter=adapter)
        elif await model_known(self.models, model, stores=False):
            request = replace(request, adapter="base")
        self._stops[stop] = _address(connection)
        try:
            async with contextlib.aclosing(self.engine.generate_many(request, stop, wanted)) as events:
                async for event in events:
                    yield event
        finally:
            del self._stops[stop]

    async def render(self, connection: HTTPConnection, request: Request, model: str | None = None) -> Prompt:
        _check(connection, request)
        if not model:
            return await self.engine.render(request)
        async with self.engine_for(connection, model) as (engine, _):
            return await engine.render(request)

    def loaded(self) -> list[LoadedModel]:
        """The models in memory, the default one first."""
        return self.models.loaded()

    def lora_names(self) -> list[str]:
        """The default model's default adapter, if it has one."""
        options = self.engine.options
        return [options.lora.name] if options and options.lora else []

    def stop(self, connection: HTTPConnection) -> None:
        """Ends what the API is generating for the same address, and leaves other machines' work alone."""
        for stop, address in self._stops.items():
            if address == _address(connection):
                stop.set()

    async def _pooled(self, name: str | None) -> Supervisor | None:
        """The pool's model of this name, or with no name the default one. A mistyped name is refused."""
        residency = self.engine.pool.residency
        if not name:
            return residency.default
        if not (known := await model_known(self.models, name, stores=True)):
            names = ", ".join(model.name for model in residency.models) or "none"
            raise HttpError(404, f"There is no model {name[:200]!r}; loaded are: {names}", "model_not_found")
        return residency.named(known[0])


def _check(connection: HTTPConnection, request: Request) -> None:
    """Bounds the memory that a prompt takes, which the sandbox does not do for a template."""
    check_prompt_size(
        request.size - (request.prompt.picture_bytes if isinstance(request.prompt, Chat) else 0)
    )
    if isinstance(request.prompt, Chat) and request.prompt.template:
        require_admin(connection, "instruction_template_str")


def _address(connection: HTTPConnection) -> str | None:
    return connection.client.host if connection.client else None
