"""Reads and checks request bodies in threads, so that a large one holds up no other client."""

import json
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, TypeVar

from fastapi.routing import APIRoute
from pydantic import AfterValidator, BaseModel, Field, ValidationError
from starlette.requests import HTTPConnection, Request
from starlette.responses import Response

from halfbyte.modules.api.errors import malformed
from halfbyte.modules.engine.errors import RequestError
from halfbyte.modules.library.pauses import PAUSES, let_others_run

T = TypeVar("T")
Body = TypeVar("Body", bound=BaseModel)

# With `fail_fast`, a million bad items make one error.
ListOf = Annotated[list[Annotated[T, AfterValidator(let_others_run)]], Field(fail_fast=True)]


async def off_loop(connection: HTTPConnection, work: Callable[[], T], size: int | None = None) -> T:
    """Does work that grows with `size`, which by default is the request's own."""
    size = int(connection.headers.get("content-length", 0)) if size is None else size
    return await connection.app.state.lanes.run(size, work)


def parse_json(text: bytes, what: str = "body") -> Any:
    try:
        return json.loads(text, **PAUSES)
    except json.JSONDecodeError as error:
        raise RequestError(f"The {what} is not valid JSON: {error.msg} at character {error.pos}") from None
    except ValueError as error:
        raise RequestError(f"The {what} is not valid JSON: {error}") from None


def validate(model: type[Body], fields: Any) -> Body:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise malformed(error.errors(include_url=False, include_input=False)) from None


class OffLoopRoute(APIRoute):
    """A route whose body reaches FastAPI as a finished model, which it passes on as it is."""

    def get_route_handler(self) -> Callable[[Request], Any]:
        handle: Callable[[Request], Awaitable[Response]] = super().get_route_handler()
        if self.body_field is None:
            return handle
        model: Any = self.body_field.field_info.annotation

        async def parse_and_handle(request: Request) -> Response:
            text = await request.body()
            body = await off_loop(request, lambda: validate(model, parse_json(text or b"null")), len(text))
            return await handle(_ParsedRequest(request, text, body))

        return parse_and_handle


class _ParsedRequest(Request):
    def __init__(self, request: Request, text: bytes, parsed: BaseModel) -> None:
        super().__init__(request.scope, request.receive)
        self._text, self._parsed = text, parsed

    async def body(self) -> bytes:
        return self._text

    async def json(self) -> BaseModel:
        return self._parsed
