"""The routes of OpenAI's Responses."""

from fastapi import APIRouter, Response
from starlette.requests import HTTPConnection

from halfbyte.modules.api.disconnect import GenerationResponse
from halfbyte.modules.api.errors import Json
from halfbyte.modules.api.fields import warn_ignored
from halfbyte.modules.api.off_loop import OffLoopRoute, off_loop
from halfbyte.modules.api.openai.responses.bodies import ResponseBody
from halfbyte.modules.api.openai.responses.conversation import Conversation
from halfbyte.modules.api.openai.responses.replies import ResponseReply
from halfbyte.modules.api.openai.responses.schemas import DeletedResponse, InputTokens, ModelResponse
from halfbyte.modules.api.openai.responses.store import ResponseStore, decode
from halfbyte.modules.api.openai.schemas import or_stream
from halfbyte.modules.api.service import Service
from halfbyte.modules.engine.errors import RequestError
from halfbyte.modules.engine.request import Request


def responses_routes(service: Service) -> APIRouter:
    router = APIRouter(prefix="/v1/responses", tags=["OpenAI"], route_class=OffLoopRoute)
    store = ResponseStore()

    async def history_of(body: ResponseBody, connection: HTTPConnection) -> tuple[list[str], int]:
        """With the size of the work on it, which may be far more than the body's."""
        history = await off_loop(connection, lambda: store.history(body))
        return history, max(sum(map(len, history)), int(connection.headers.get("content-length", 0)))

    @router.post("", responses=or_stream(ModelResponse))
    async def create_response(body: ResponseBody, connection: HTTPConnection) -> Response:
        """Writes the assistant's next turn."""
        history, size = await history_of(body, connection)

        async def keep(response: Json) -> None:
            if body.store:
                await off_loop(connection, lambda: store.add(response, history), size)

        def read() -> ResponseReply:
            conversation = Conversation(body, list(map(decode, history)))
            conversation.history.refuse_new_attachment()
            request = conversation.request(service.preset(body.preset))
            return ResponseReply(
                body, request, conversation.toolbox, warn_ignored(conversation.ignored()), keep
            )

        reply = await off_loop(connection, read, size)
        return GenerationResponse(service.generate(connection, reply.request, body.model), reply.respond)

    @router.post("/input_tokens")
    async def input_tokens(body: ResponseBody, connection: HTTPConnection) -> InputTokens:
        """The tokens of the prompt that this body would make, even if the context cannot hold them."""
        history, size = await history_of(body, connection)

        def read() -> Request:
            return Conversation(body, list(map(decode, history))).request(None)

        prompt = await service.render(connection, await off_loop(connection, read, size), body.model)
        return InputTokens(input_tokens=len(prompt.tokens))

    @router.get("/{response_id}", responses={200: {"model": ModelResponse}})
    def get_response(response_id: str, stream: bool = False) -> Response:
        """A stored response."""
        if stream:
            raise RequestError("A stored response cannot be streamed again; ask for it whole", "stream")
        return Response(store.get(response_id), media_type="application/json")

    @router.delete("/{response_id}")
    def delete_response(response_id: str) -> DeletedResponse:
        store.delete(response_id)
        return DeletedResponse(id=response_id)

    return router
