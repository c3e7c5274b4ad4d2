"""The routes of OpenAI's protocol."""

import asyncio
import time
from typing import Any

from fastapi import APIRouter, Response
from starlette.requests import HTTPConnection

from halfbyte.modules.api.disconnect import GenerationResponse
from halfbyte.modules.api.errors import HttpError
from halfbyte.modules.api.fields import warn_ignored
from halfbyte.modules.api.off_loop import OffLoopRoute, off_loop
from halfbyte.modules.api.openai.bodies import ChatBody, CompletionBody
from halfbyte.modules.api.openai.replies import ChatReply, CompletionReply, Reply
from halfbyte.modules.api.openai.schemas import ChatCompletion, Completion, Model, Models, or_stream
from halfbyte.modules.api.service import Service
from halfbyte.modules.serving.adapters import base_of


def openai_routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["OpenAI"], route_class=OffLoopRoute)
    created = int(time.time())

    @router.get("/models")
    async def models() -> Models:
        """The chat models and then the rest, each with the loaded ones first."""
        served: dict[str, dict[str, Any]] = {
            info.name: {"max_model_len": info.context_size, "context_note": info.context_note}
            for info in service.models.served()
        }
        names = await service.models.offered_names()
        for name, adapter in (await asyncio.to_thread(service.models.adapters, recent=True)).items():
            served.setdefault(
                name, served.get(await base_of(service.models, adapter, may_load=True) or "", {})
            )
        return Models(data=[Model(id=name, created=created, **served.get(name, {})) for name in names])

    @router.get("/models/{name:path}")
    async def model(name: str) -> Model:
        for each in (await models()).data:
            if each.id == name:
                return each
        raise HttpError(404, f"There is no local model {name!r}; /v1/models lists them", "model_not_found")

    @router.post("/completions", responses=or_stream(Completion))
    async def completions(body: CompletionBody, connection: HTTPConnection) -> Response:
        """Continues texts or lists of token ids."""

        def read() -> CompletionReply:
            first, *more = body.prompts()
            request = body.to_request(
                first, service.preset(body.preset), more_prompts=tuple(more), **body.options()
            )
            return CompletionReply(body, request, warn_ignored(body.ignored()))

        return await answer(connection, await off_loop(connection, read), body.model)

    @router.post("/chat/completions", responses=or_stream(ChatCompletion))
    async def chat_completions(body: ChatBody, connection: HTTPConnection) -> Response:
        """Writes the assistant's next turn."""

        def read() -> ChatReply:
            chat = body.chat(service.character(body.character))
            request = body.to_request(chat, service.preset(body.preset), **body.options())
            return ChatReply(body, request, warn_ignored(body.ignored()))

        return await answer(connection, await off_loop(connection, read), body.model)

    async def answer(connection: HTTPConnection, reply: Reply, model: str | None) -> Response:
        events = service.generate(connection, reply.request, model)
        return GenerationResponse(events, reply.respond)

    return router
