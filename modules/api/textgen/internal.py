"""text-generation-webui's /v1/internal routes."""

import math
from typing import Literal

from fastapi import APIRouter, Response
from pydantic import BaseModel, Field
from starlette.requests import HTTPConnection

from halfbyte.modules.api.disconnect import GenerationResponse
from halfbyte.modules.api.errors import json_response
from halfbyte.modules.api.fields import GenerationFields, warn_ignored
from halfbyte.modules.api.guard import require_admin
from halfbyte.modules.api.json_pieces import pieces_response
from halfbyte.modules.api.logprobs import logprobs_by_token
from halfbyte.modules.api.off_loop import ListOf, OffLoopRoute, off_loop
from halfbyte.modules.api.openai.bodies import ChatBody
from halfbyte.modules.api.service import Service
from halfbyte.modules.api.textgen.load_arguments import LoadArguments, to_choices
from halfbyte.modules.engine.events import Delta
from halfbyte.modules.engine.request import MAX_ALTERNATIVES
from halfbyte.modules.serving.output import Events


class Text(BaseModel):
    text: str


class Tokens(BaseModel):
    tokens: ListOf[int]


class Length(BaseModel):
    length: int


class Encoded(Tokens, Length):
    pass


class Rendered(BaseModel):
    prompt: str


class ModelDescription(BaseModel):
    model_name: str
    lora_names: list[str] = []
    loader: str | None
    summary: str | None  # such as "llama, GGUF Q4_K_M"
    context_size: int | None = None
    max_context_size: int | None = Field(default=None, description="The model's own")
    context_note: str = Field(default="", description="Why the default context is shorter than that")


class ModelNames(BaseModel):
    model_names: list[str]


class LoadBody(BaseModel):
    model_name: str
    args: LoadArguments | None = None
    instruction_template: str | None = Field(None, description="Not supported; send the template's text")
    instruction_template_str: str | None = None


class LogitsBody(GenerationFields):
    prompt: str
    top_logits: int = Field(50, ge=1, le=MAX_ALTERNATIVES)
    use_samplers: bool = False


def internal_routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1/internal", tags=["text-generation-webui"], route_class=OffLoopRoute)
    engine = service.engine

    @router.get("/health")
    async def health() -> dict[str, str]:
        """200 while the server is up, with or without a model."""
        return {"status": "ok"}

    @router.get("/model/info")
    async def model_info() -> ModelDescription:
        info = engine.info
        if info:
            return ModelDescription(
                model_name=info.name,
                lora_names=service.lora_names(),
                loader="halfbyte",
                summary=info.summary,
                context_size=info.context_size,
                max_context_size=info.max_context_size,
                context_note=info.context_note,
            )
        return ModelDescription(model_name="None", loader=None, summary=None)

    @router.get("/model/list")
    async def model_list(connection: HTTPConnection) -> ModelNames:
        require_admin(connection, "This route")
        return ModelNames(model_names=await service.models.local_names())

    @router.post("/model/load")
    async def model_load(body: LoadBody, connection: HTTPConnection) -> Literal["OK"]:
        """Answers once the model is ready. If it fails, the previous one comes back."""
        warn_ignored(["instruction_template"] if body.instruction_template else [])
        await service.load(connection, body.model_name, to_choices(body.args), body.instruction_template_str)
        return "OK"

    @router.post("/model/unload")
    async def model_unload(connection: HTTPConnection, model_name: str | None = None) -> Literal["OK"]:
        """Unloads every model, or the one that is named."""
        await service.unload(connection, model_name)
        return "OK"

    @router.post("/stop-generation")
    async def stop_generation(connection: HTTPConnection) -> Literal["OK"]:
        """Ends the API's generations for the caller's address."""
        service.stop(connection)
        return "OK"

    @router.post("/encode", response_model=Encoded)
    async def encode(body: Text) -> Response:
        tokens = await engine.tokenize(body.text)
        return pieces_response({"length": len(tokens), "tokens": tokens})

    @router.post("/decode")
    async def decode(body: Tokens) -> Text:
        return Text(text=await engine.detokenize(body.tokens, skip_special=True))

    @router.post("/token-count")
    async def token_count(body: Text) -> Length:
        return Length(length=len(await engine.tokenize(body.text)))

    @router.post("/chat-prompt")
    async def chat_prompt(body: ChatBody, connection: HTTPConnection) -> Rendered:
        """The text that a chat completion would give the loaded model."""
        request = await off_loop(
            connection,
            lambda: body.to_request(body.chat(service.character(body.character)), None, **body.options()),
        )
        return Rendered(prompt=(await service.render(connection, request)).text or "")

    @router.post("/logits", response_model=dict[str, float])
    async def logits(body: LogitsBody, connection: HTTPConnection) -> Response:
        """The likeliest next tokens and their probabilities, best first."""
        warn_ignored(await off_loop(connection, body.ignored))
        scoring = {"max_tokens": 1, "logprobs": body.top_logits, "score_after_sampling": body.use_samplers}
        request = await off_loop(
            connection, lambda: body.to_request(body.prompt, service.preset(body.preset), **scoring)
        )
        return GenerationResponse(service.generate(connection, request), _probabilities)

    return router


async def _probabilities(events: Events) -> Response:
    tokens = [token async for _, event in events if isinstance(event, Delta) for token in event.tokens]
    best = logprobs_by_token([alternative for token in tokens for alternative in token.alternatives])
    return json_response({spelling: math.exp(logprob) for spelling, logprob in best.items()})
