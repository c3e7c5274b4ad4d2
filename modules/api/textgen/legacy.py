"""text-generation-webui's routes of 2023: /api/v1, its WebSocket, and Gradio's /run/textgen."""

import asyncio
import contextlib
import html
import json
from typing import Any, Literal

from fastapi import APIRouter, Response, WebSocket, WebSocketDisconnect
from pydantic import BaseModel
from starlette.requests import HTTPConnection

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.modules.api.disconnect import GenerationResponse, race
from halfbyte.modules.api.errors import HttpError, Json, describe, json_response
from halfbyte.modules.api.fields import GenerationFields, warn_ignored
from halfbyte.modules.api.guard import require_admin
from halfbyte.modules.api.json_pieces import pieces_response
from halfbyte.modules.api.limits import check_structure
from halfbyte.modules.api.off_loop import OffLoopRoute, off_loop, parse_json, validate
from halfbyte.modules.api.service import Service
from halfbyte.modules.api.textgen.load_arguments import LoadArguments, to_choices
from halfbyte.modules.engine.errors import RequestError
from halfbyte.modules.engine.events import Delta
from halfbyte.modules.serving.output import Events

CHAT_POINTER = "This route is gone; use /v1/chat/completions, which takes character, mode and continue_"
# The values of /run/textgen's list. The oldest form has 14, without the eighth and the last.
POSITIONS = (
    "prompt",
    "max_new_tokens",
    "do_sample",
    "temperature",
    "top_p",
    "typical_p",
    "repetition_penalty",
    "encoder_repetition_penalty",
    "top_k",
    "min_length",
    "no_repeat_ngram_size",
    "num_beams",
    "penalty_alpha",
    "length_penalty",
    "early_stopping",
    "seed",
)


class GenerateBody(GenerationFields):
    prompt: str
    max_tokens: int | None = 200
    temperature: float = 0.5
    repetition_penalty: float = 1.1


class PromptBody(BaseModel):
    prompt: str


class ModelBody(BaseModel):
    action: Literal["list", "info", "load", "unload", ""] | None = None
    model_name: str = ""
    args: LoadArguments | None = None


class Data(BaseModel):
    data: list[Any]


class Texts(BaseModel):
    results: list[dict[Literal["text"], str]]
    warnings: list[str] = []


class Counts(BaseModel):
    results: list[dict[Literal["tokens"], int]]


def legacy_routes(service: Service) -> APIRouter:
    router = APIRouter(tags=["text-generation-webui, 2023"], route_class=OffLoopRoute)
    engine = service.engine

    def start(connection: HTTPConnection, body: GenerateBody) -> tuple[Events, Json]:
        """The events, and what the reply gains if there are warnings."""
        request = body.to_request(body.prompt, service.preset(body.preset))
        warnings = warn_ignored(body.ignored())
        return service.generate(connection, request), {"warnings": warnings} if warnings else {}

    @router.post("/api/v1/generate", response_model=Texts)
    async def generate(body: GenerateBody, connection: HTTPConnection) -> Response:
        """The new text alone."""
        events, warnings = await off_loop(connection, lambda: start(connection, body))

        async def respond(events: Events) -> Response:
            return json_response({"results": [{"text": await _text(events)}], **warnings})

        return GenerationResponse(events, respond)

    @router.post("/run/textgen", response_model=Data)
    async def textgen(given: Data, connection: HTTPConnection) -> Response:
        """The prompt and its continuation: as text, as Markdown and as HTML."""
        fields = await _named(connection, given.data)
        body = await off_loop(connection, lambda: validate(GenerateBody, fields))
        events, warnings = await off_loop(connection, lambda: start(connection, body))

        async def respond(events: Events) -> Response:
            text = body.prompt + await _text(events)
            return pieces_response({"data": [text, text, f"<pre>{html.escape(text)}</pre>"], **warnings})

        return GenerationResponse(events, respond)

    @router.post("/api/v1/token-count")
    async def token_count(body: PromptBody) -> Counts:
        return Counts(results=[{"tokens": len(await engine.tokenize(body.prompt))}])

    @router.post("/api/v1/stop-stream")
    async def stop_stream(connection: HTTPConnection) -> dict[str, str]:
        """Ends the API's generations for the caller's address."""
        service.stop(connection)
        return {"results": "success"}

    @router.get("/api/v1/model")
    async def model_name() -> dict[str, str]:
        return {"result": engine.info.name if engine.info else "None"}

    @router.post("/api/v1/model", response_model=Json)
    async def model(body: ModelBody, connection: HTTPConnection) -> Response:
        """A load that fails is a 200 with `error`."""
        if not body.action:
            return json_response(await model_name())
        if body.action == "list":
            return json_response({"result": await service.models.local_names()})
        if body.action == "unload":
            await service.unload(connection)
        elif body.action == "load":
            require_admin(connection, "Loading a model")
            try:
                await service.load(connection, body.model_name, to_choices(body.args))
            except HalfbyteError as error:
                return json_response(describe(error)[1])
        info = engine.info
        flags = info and {"wbits": info.bits % 16, "groupsize": info.group_size, "model_type": info.family}
        result: Json = {
            "model_name": info and info.name,
            "lora_names": service.lora_names(),
            "shared.settings": {"truncation_length": info.context_size} if info else {},
            "shared.args": flags or {},
        }
        return json_response({"result": result})

    @router.post("/api/v1/chat", include_in_schema=False)
    async def chat() -> None:
        raise HttpError(410, CHAT_POINTER)

    @router.websocket("/api/v1/chat-stream")
    @router.websocket("/api/v1/stream")
    async def stream(socket: WebSocket) -> None:
        messages: asyncio.Queue[bytes] = asyncio.Queue(8)

        async def listen() -> None:
            while (message := await socket.receive())["type"] == "websocket.receive":
                await messages.put(message.get("bytes") or (message.get("text") or "").encode())

        async def answer(message: bytes) -> None:
            count = 0
            try:
                if socket.scope["path"].endswith("chat-stream"):
                    raise HttpError(410, CHAT_POINTER)
                fields = await _parsed(socket, message)
                events, ending = await off_loop(
                    socket, lambda: start(socket, validate(GenerateBody, fields)), len(message)
                )
                async with contextlib.aclosing(events):
                    async for _, event in events:
                        if isinstance(event, Delta):
                            await socket.send_json(
                                {"event": "text_stream", "message_num": count, "text": event.text}
                            )
                            count += 1
            except HalfbyteError as error:  # old clients wait for stream_end, whatever happens
                ending = describe(error)[1]
            await socket.send_text(json.dumps({"event": "stream_end", "message_num": count, **ending}))

        async def answer_all() -> None:
            with contextlib.suppress(WebSocketDisconnect):
                while True:
                    await answer(await messages.get())

        await socket.accept()
        await race(listen(), answer_all())

    return router


async def _text(events: Events) -> str:
    return "".join([event.text async for _, event in events if isinstance(event, Delta)])


async def _named(connection: HTTPConnection, data: list[Any]) -> Json:
    if len(data) in (14, 15, 16):
        names = POSITIONS if len(data) > 14 else (*POSITIONS[:7], *POSITIONS[8:])
        return dict(zip(names, data, strict=False))
    if len(data) == 1 and isinstance(data[0], str):
        match await _parsed(connection, data[0].encode(errors="surrogatepass")):
            case [prompt, dict(parameters)]:
                return {**parameters, "prompt": prompt}
    raise RequestError("data must hold 14 to 16 values, or the JSON of [prompt, parameters]", "data")


async def _parsed(connection: HTTPConnection, text: bytes) -> Any:
    await check_structure(text)
    return await off_loop(connection, lambda: parse_json(text, "message"), len(text))
