"""The routes of OpenAI's protocol."""

import dataclasses
import time

from fastapi import APIRouter, Response
from starlette.requests import HTTPConnection

from halfbyte.modules.api.disconnect import GenerationResponse
from halfbyte.modules.api.errors import HttpError
from halfbyte.modules.api.fields import warn_ignored
from halfbyte.modules.api.openai.bodies import ChatBody, CompletionBody
from halfbyte.modules.api.openai.replies import ChatReply, CompletionReply
from halfbyte.modules.api.openai.schemas import ChatCompletion, Completion, Model, Models, or_stream
from halfbyte.modules.api.service import Service
from halfbyte.modules.engine.request import Request


def openai_routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1", tags=["OpenAI"])
    created = int(time.time())

    @router.get("/models")
    async def models() -> Models:
        """The loaded model, and then the other local ones."""
        info = service.engine.info
        names = dict.fromkeys([*([info.name] if info else []), *await service.models.local_names()])
        return Models(data=[Model(id=name, created=created) for name in names])

    @router.get("/models/{name:path}")
    async def model(name: str) -> Model:
        for each in (await models()).data:
            if each.id == name:
                return each
        raise HttpError(404, f"There is no local model {name!r}; /v1/models lists them", "model_not_found")

    @router.post("/completions", responses=or_stream(Completion))
    async def completions(body: CompletionBody, connection: HTTPConnection) -> Response:
        """Continues texts or lists of token ids."""
        preset = service.preset(body.preset)
        requests = [body.to_request(prompt, preset, **body.options()) for prompt in body.prompts()]
        choices = [choice for request in requests for choice in _variants(request, body.n)]
        events = service.generate(connection, choices, await service.model_named(connection, body.model))
        return GenerationResponse(
            events, CompletionReply(body, choices, warn_ignored(body.ignored())).respond
        )

    @router.post("/chat/completions", responses=or_stream(ChatCompletion))
    async def chat_completions(body: ChatBody, connection: HTTPConnection) -> Response:
        """Writes the assistant's next turn."""
        named = await service.model_named(connection, body.model)
        chat = body.chat(service.character(body.character))
        request = body.to_request(chat, service.preset(body.preset), **body.options())
        choices = _variants(request, body.n)
        events = service.generate(connection, choices, named)
        return GenerationResponse(events, ChatReply(body, choices, warn_ignored(body.ignored())).respond)

    return router


def _variants(request: Request, count: int) -> list[Request]:
    """Choice i has seed + i, so the first is what n = 1 gives."""
    seed = request.sampling.seed
    if seed is None:
        return [request] * count
    samplings = (dataclasses.replace(request.sampling, seed=seed + index) for index in range(count))
    return [dataclasses.replace(request, sampling=sampling) for sampling in samplings]
