"""The routes of Anthropic's Messages."""

from fastapi import APIRouter, Response
from starlette.requests import HTTPConnection

from halfbyte.modules.api.anthropic.bodies import MessagesBody
from halfbyte.modules.api.anthropic.conversation import Conversation
from halfbyte.modules.api.anthropic.replies import MessageReply
from halfbyte.modules.api.anthropic.schemas import AnthropicError, AnthropicMessage, MessageTokens
from halfbyte.modules.api.disconnect import GenerationResponse
from halfbyte.modules.api.errors import ERRORS
from halfbyte.modules.api.fields import warn_ignored
from halfbyte.modules.api.off_loop import OffLoopRoute, off_loop
from halfbyte.modules.api.openai.schemas import or_stream
from halfbyte.modules.api.service import Service


def anthropic_routes(service: Service) -> APIRouter:
    errors = {status: each | {"model": AnthropicError} for status, each in ERRORS.items()}
    router = APIRouter(prefix="/v1/messages", tags=["Anthropic"], route_class=OffLoopRoute, responses=errors)

    @router.post("", responses=or_stream(AnthropicMessage))
    async def messages(body: MessagesBody, connection: HTTPConnection) -> Response:
        """Writes the assistant's next turn, or the rest of a last one."""

        def read() -> MessageReply:
            conversation = Conversation(body)
            conversation.refuse_new_attachment()
            request = conversation.request(service.preset(body.preset))
            return MessageReply(body, request, warn_ignored(conversation.ignored()))

        reply = await off_loop(connection, read)
        return GenerationResponse(service.generate(connection, reply.request, body.model), reply.respond)

    @router.post("/count_tokens")
    async def count_tokens(body: MessagesBody, connection: HTTPConnection) -> MessageTokens:
        """The tokens of the prompt that this body would make, even if the context cannot hold them."""
        request = await off_loop(connection, lambda: Conversation(body).request(None))
        return MessageTokens(input_tokens=len((await service.render(connection, request, body.model)).tokens))

    return router
