"""The routes of llama.cpp's own protocol."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import replace

from fastapi import APIRouter, Response
from pydantic import BaseModel
from starlette.requests import HTTPConnection

from halfbyte.modules.api.disconnect import GenerationResponse
from halfbyte.modules.api.errors import Json, json_response
from halfbyte.modules.api.fields import warn_ignored
from halfbyte.modules.api.guard import IS_ADMIN
from halfbyte.modules.api.json_pieces import Items, pieces_response
from halfbyte.modules.api.llamacpp.bodies import (
    Body,
    CompletionBody,
    DetokenizeBody,
    InfillBody,
    TokenizeBody,
    joined,
    texts_in,
)
from halfbyte.modules.api.llamacpp.replies import Reply, Setup
from halfbyte.modules.api.llamacpp.settings import generation_settings, properties
from halfbyte.modules.api.llamacpp.tokens import encode, pieces_of, text_of, with_piece
from halfbyte.modules.api.off_loop import OffLoopRoute, off_loop
from halfbyte.modules.api.service import Service
from halfbyte.modules.engine.errors import PromptTooLong
from halfbyte.modules.engine.process.client import EngineClient
from halfbyte.modules.engine.request import AnyPrompt, Request, require_token_ids
from halfbyte.modules.model.info import ModelInfo
from halfbyte.modules.serving.naming import model_known
from halfbyte.modules.serving.output import Events


class LlamaCppErrorDetail(BaseModel):
    code: int
    message: str
    type: str


class LlamaCppError(BaseModel):
    error: LlamaCppErrorDetail


ERRORS: dict[int | str, Json] = {status: {"model": LlamaCppError} for status in ("4XX", 503)}
OR_STREAM: dict[int | str, Json] = {200: {"content": {"text/event-stream": {}}}}


def llama_cpp_routes(service: Service) -> APIRouter:
    router = APIRouter(tags=["llama.cpp"], route_class=OffLoopRoute, responses=ERRORS)

    @router.post("/completion", responses=OR_STREAM)
    @router.post("/completions", include_in_schema=False)
    async def completion(body: CompletionBody, connection: HTTPConnection) -> Response:
        """Continues a prompt, or each of several."""
        return answer(body, connection)

    @router.post("/infill", responses=OR_STREAM)
    async def infill(body: InfillBody, connection: HTTPConnection) -> Response:
        """Writes the text between a prefix and a suffix, with a model that has the tokens for that."""
        return answer(body, connection)

    @router.post("/tokenize")
    async def tokenize(body: TokenizeBody, connection: HTTPConnection) -> Response:
        add_bos = bool(body.add_special)
        texts = await off_loop(connection, lambda: texts_in(body.content, add_bos))
        async with any_engine(connection, body.model) as (engine, _):
            encoded = await encode(engine, texts, "content", body.parse_special is not False)
            tokens = await off_loop(connection, lambda: joined(body.content, add_bos, encoded))
            pieces = await pieces_of(engine, tokens) if body.with_pieces else None

        def listed() -> Items:
            items = Items()
            for token in tokens:
                items.extend([token if pieces is None else with_piece(token, pieces[token])])
            return items

        return pieces_response({"tokens": await off_loop(connection, listed)})

    @router.post("/detokenize")
    async def detokenize(body: DetokenizeBody, connection: HTTPConnection) -> Response:
        async with any_engine(connection, body.model) as (engine, info):
            if info.task != "generate":  # WordPiece's spaces are in no token's bytes
                return json_response({"content": await engine.detokenize(body.tokens, skip_special=False)})
            pieces = await pieces_of(engine, body.tokens)
        return json_response({"content": await off_loop(connection, lambda: text_of(body.tokens, pieces))})

    @router.get("/props")
    async def props(connection: HTTPConnection, model: str | None = None) -> Response:
        """A model's context, template and default settings. Asking does not wake the default model."""
        if not model and (info := service.engine.info):
            return json_response(properties(info, is_sleeping=service.engine.state == "idle"))
        async with any_engine(connection, model) as (_, info):
            return json_response(properties(info, is_sleeping=False))

    @asynccontextmanager
    async def any_engine(
        connection: HTTPConnection, name: str | None
    ) -> AsyncIterator[tuple[EngineClient, ModelInfo]]:
        """Embedders have tokens too, by which retrieval programs cut their passages."""
        known = await model_known(service.models, name, stores=bool(connection.scope.get(IS_ADMIN)))
        if not known and service.engine.state == "empty":
            known = next(((each.name, each.task) for each in service.loaded()), None)
        async with service.engine_for(connection, *known or (None, "generate")) as held:
            yield held

    def answer(body: Body, connection: HTTPConnection) -> Response:
        reply = Reply(body)
        return GenerationResponse(events_for(body, connection, reply), reply.respond)

    async def events_for(body: Body, connection: HTTPConnection, reply: Reply) -> Events:
        """The request is made here, so that a stream is kept alive while its model loads."""
        texts = await off_loop(connection, body.texts)
        warnings = warn_ignored(await off_loop(connection, body.ignored))
        async with service.engine_for(connection, body.model) as (engine, info):
            encoded = await encode(engine, texts, "prompt") if texts else {}
            request = await off_loop(connection, lambda: body.request(encoded, service.preset(body.preset)))
            is_wanted = not body.response_fields or "prompt" in body.response_fields
            prompts = [await _spelled(engine, info, request, each) for each in request.prompts if is_wanted]
        context_size = min(info.context_size, request.context_limit or info.context_size)
        reply.setup = Setup(generation_settings(request, info, body.stream), prompts, context_size, warnings)
        async with aclosing(service.generate(connection, request, body.model)) as events:
            async for event in events:
                yield event

    return router


async def _spelled(engine: EngineClient, info: ModelInfo, request: Request, prompt: AnyPrompt) -> str:
    """The prompt as the model reads it, with its special tokens."""
    tokens = (await engine.render(replace(request, prompt=prompt, more_prompts=()))).tokens
    if len(tokens) > info.context_size:
        raise PromptTooLong(len(tokens), info.context_size, "prompt")
    require_token_ids("prompt", tokens, info.vocab_size)
    return text_of(tokens, await pieces_of(engine, tokens))
