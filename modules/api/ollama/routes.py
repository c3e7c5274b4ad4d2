"""The routes of Ollama's protocol."""

import time
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from typing import NoReturn

from fastapi import APIRouter, Response
from pydantic import BaseModel
from starlette.requests import HTTPConnection

from halfbyte.modules.api.disconnect import GenerationResponse, WatchedResponse
from halfbyte.modules.api.errors import HttpError, Json, json_response
from halfbyte.modules.api.fields import warn_ignored
from halfbyte.modules.api.guard import IS_ADMIN, require_admin
from halfbyte.modules.api.json_pieces import pieces_response
from halfbyte.modules.api.off_loop import OffLoopRoute, off_loop
from halfbyte.modules.api.ollama.bodies import (
    ChatBody,
    EmbedBody,
    EmbeddingBody,
    GenerateBody,
    ModelBody,
    ReplyBody,
    ShowBody,
)
from halfbyte.modules.api.ollama.models import Models
from halfbyte.modules.api.ollama.options import keep_alive_seconds
from halfbyte.modules.api.ollama.replies import NDJSON, ChatReply, GenerateReply, Reply
from halfbyte.modules.api.service import Service
from halfbyte.modules.engine.events import Started
from halfbyte.modules.engine.request import Request
from halfbyte.modules.serving import retrieval
from halfbyte.modules.serving.naming import model_known
from halfbyte.modules.serving.output import Events

VERSION = "0.13.4"  # Ollama's. Clients compare it as integers, and Codex takes none older
REFUSED = {
    "POST /pull": "`halfbyte download` fetches a model, and those that Ollama holds are served as they are",
    "POST /push": "upload the model's files with the Hub's own tools",
    "POST /create": "put the model's files in the model folder",
    "POST /copy": "copy or link the model's files in the model folder",
    "DELETE /delete": "`halfbyte remove` deletes a model",
    "POST /blobs/{digest}": "put the model's files in the model folder",
}


class OllamaError(BaseModel):
    error: str


ERRORS: dict[int | str, Json] = {status: {"model": OllamaError} for status in ("4XX", 503)}
OR_LINES: dict[int | str, Json] = {200: {"content": {NDJSON: {}}}}


def ollama_routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/api", tags=["Ollama"], route_class=OffLoopRoute, responses=ERRORS)
    models = Models(service)

    @router.get("/version")
    @router.head("/version", include_in_schema=False)
    async def version() -> dict[str, str]:
        """The version of Ollama's protocol, and not of this server."""
        return {"version": VERSION}

    @router.get("/tags")
    @router.head("/tags", include_in_schema=False)
    async def tags() -> Response:
        """The local models."""
        return json_response({"models": await models.tags()})

    @router.get("/ps")
    async def ps() -> Response:
        """The models in memory."""
        return json_response({"models": await models.running()})

    @router.post("/show")
    async def show(body: ShowBody) -> Response:
        """A model's context, template and capabilities."""
        return json_response(await models.show(body.model or body.name))

    @router.post("/chat", responses=OR_LINES)
    async def chat(body: ChatBody, connection: HTTPConnection) -> Response:
        """Writes the assistant's next turn. With no messages, it loads or unloads the model."""
        return await _Call(service, models, connection, body).reply(body, ChatReply)

    @router.post("/generate", responses=OR_LINES)
    async def generate(body: GenerateBody, connection: HTTPConnection) -> Response:
        """Answers a prompt, continues it, or fills in before a suffix. With none, it loads or unloads."""
        return await _Call(service, models, connection, body).reply(body, GenerateReply)

    @router.post("/embed")
    async def embed(body: EmbedBody, connection: HTTPConnection) -> Response:
        """A vector of length 1 for each text."""
        request = await off_loop(
            connection,
            lambda: retrieval.EmbedRequest(
                texts=body.texts, truncate=body.truncate, dimensions=body.dimensions or None, normalize=True
            ),
        )
        call = _Call(service, models, connection, body)
        return WatchedResponse(lambda: call.embed(request, pieces_response))

    @router.post("/embeddings")
    async def embeddings(body: EmbeddingBody, connection: HTTPConnection) -> Response:
        """The older route, for one text."""

        def first(reply: Json) -> Response:
            notes = {"warnings": reply["warnings"]} if "warnings" in reply else {}
            return pieces_response({"embedding": next(iter(reply["embeddings"]), []), **notes})

        request = retrieval.EmbedRequest(texts=[body.prompt] * bool(body.prompt), truncate=True)
        return WatchedResponse(lambda: _Call(service, models, connection, body).embed(request, first))

    for route, advice in REFUSED.items():
        method, path = route.split()
        router.add_api_route(
            path, _refusal(path, advice), methods=[method], response_model=None, include_in_schema=False
        )
    return router


def _refusal(path: str, advice: str) -> Callable[[], Awaitable[None]]:
    async def refuse() -> NoReturn:
        raise HttpError(400, f"This server is halfbyte, which has no /api/{path.split('/')[1]}; {advice}")

    return refuse


class _Call:
    """One request's use of the model that it names, with what Ollama's `keep_alive` asks for."""

    def __init__(self, service: Service, models: Models, connection: HTTPConnection, body: ModelBody) -> None:
        self._service, self._models, self._connection, self._body = service, models, connection, body
        self._warnings: list[str] = []

    async def reply(self, body: ReplyBody, kind: type[Reply]) -> Response:
        if body.is_empty:
            return await self._load_or_unload(kind)
        request = await off_loop(self._connection, body.to_request)
        self._warnings += warn_ignored(await off_loop(self._connection, body.ignored))
        reply = kind(await self._check(), self._warnings)
        if body.render_only:
            prompt = await self._service.render(self._connection, request, body.model)
            return reply.without_text(_debug_info={"rendered_template": prompt.text})
        return GenerationResponse(self._events(request), reply.stream if body.stream else reply.whole)

    async def embed(self, request: retrieval.EmbedRequest, respond: Callable[[Json], Response]) -> Response:
        began_ns, name = time.perf_counter_ns(), await self._check()
        async with self._service.engine_for(self._connection, self._body.model, "embed") as (engine, info):
            load_ns = time.perf_counter_ns() - began_ns
            result = await retrieval.embed(engine, request) if request.texts else None
            await self._keep(info.name)
        warnings = [*self._warnings, *(result.notes if result else ())]
        return respond(
            {
                "model": name or info.name,
                "embeddings": [memoryview(row) for row in result.vectors] if result else [],
                "total_duration": time.perf_counter_ns() - began_ns,
                "load_duration": load_ns,
                "prompt_eval_count": sum(result.tokens) if result else 0,
                **({"warnings": warnings} if warnings else {}),
            }
        )

    async def _check(self) -> str:
        """Notes what is not honoured, and gives the name to answer under: the client's, if a model has it."""
        name, is_admin = self._body.model, bool(self._connection.scope.get(IS_ADMIN))
        is_known = await model_known(self._service.models, name, stores=is_admin) is not None
        if name and not is_known:
            self._warnings.append(f"There is no model {name!a:.80} to load, so the default one answers")
        if self._body.keep_alive is not None and not is_admin:
            self._warnings.append("keep_alive takes the admin key, and was ignored")
        return name if is_known else ""

    async def _events(self, request: Request) -> Events:
        async with aclosing(self._service.generate(self._connection, request, self._body.model)) as events:
            async for index, event in events:
                if isinstance(event, Started):
                    await self._keep(event.model)
                yield index, event

    async def _load_or_unload(self, kind: type[Reply]) -> Response:
        """Here an unknown name is a 404, lest it unload another model."""
        (name, task), given = await self._models.require(self._body.model), self._body.keep_alive
        if given is not None and keep_alive_seconds(given) == 0:
            require_admin(self._connection, "Unloading a model")
            await self._keep(name)
            return kind(self._body.model or name).without_text(done_reason="unload")
        if not await self._check() and self._body.model:  # it is another program's
            require_admin(self._connection, f"Loading {name}")
        async with self._service.engine_for(self._connection, name, task):
            await self._keep(name)
        return kind(self._body.model or name, self._warnings).without_text(done_reason="load")

    async def _keep(self, model: str) -> None:
        if self._body.keep_alive is not None:
            await self._service.keep(self._connection, model, keep_alive_seconds(self._body.keep_alive))
