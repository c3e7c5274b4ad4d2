"""The API's error responses, in the shape of the protocol that a path belongs to."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.modules.engine.errors import (
    EngineUnavailable,
    LoadFailed,
    Overloaded,
    PromptTooLong,
    RequestError,
)

Json = dict[str, Any]

HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "5"}}
LLAMA_CPP_ROOTS = frozenset({"completion", "completions", "infill", "tokenize", "detokenize", "props"})
ERROR_KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class ErrorDetail(BaseModel):
    message: str
    type: Literal["invalid_request_error", "server_error"]
    param: str | None
    code: str | None


class Error(BaseModel):
    error: ErrorDetail


# For /openapi.json.
ERRORS: dict[int | str, Json] = {
    "4XX": {"model": Error, "description": "The request is refused"},
    503: {"model": Error, "description": "No model can answer"},
}


class HttpError(HalfbyteError):
    """A failure that exists only in HTTP."""

    def __init__(self, status: int, message: str, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


def json_response(body: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """A JSON response in ASCII, so that even a lone surrogate that an error quotes can be sent."""
    return Response(json.dumps(body), status, headers, "application/json")


def describe(error: HalfbyteError) -> tuple[int, Json]:
    """The status and the body."""
    status, param, code = 500, None, None
    match error:
        case RequestError():
            status, param, code = 400, error.param, error.code
        case HttpError():
            status, code = error.status, error.code
        case LoadFailed():
            status, code = 400, "model_load_failed"
        case Overloaded():
            status, code = 429, "queue_full"
        case EngineUnavailable():
            status, code = 503, "model_unavailable"
    kind = "invalid_request_error" if status < 500 else "server_error"
    return status, {"error": {"message": str(error), "type": kind, "param": param, "code": code}}


def anthropic_error(error: HalfbyteError) -> Json:
    status, message = describe(error)[0], str(error)
    if isinstance(error, PromptTooLong):  # agents shorten their history on these very words
        message = f"prompt is too long: {error.prompt_tokens} tokens > {error.context_size - 1} maximum"
    kind = ERROR_KINDS.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def ollama_error(error: HalfbyteError) -> Json:
    return {"error": str(error)}


def llama_cpp_error(error: HalfbyteError) -> Json:
    status, body = describe(error)
    kind = "unavailable_error" if status == 503 else ERROR_KINDS.get(status, body["error"]["type"])
    detail: Json = {"code": status, "message": str(error), "type": kind}
    if isinstance(error, PromptTooLong):
        counts = {"n_prompt_tokens": error.prompt_tokens, "n_ctx": error.context_size}
        detail |= {"type": "exceed_context_size_error", **counts}
    return {"error": detail}


def error_response(error: HalfbyteError, path: str, headers: Mapping[str, str] | None = None) -> Response:
    status, body = describe(error)
    if path.startswith("/v1/internal/"):  # where text-generation-webui's clients look for it
        body["detail"] = str(error)
    elif path.startswith("/v1/messages"):
        body = anthropic_error(error)
    elif path.startswith("/api/") and not path.startswith("/api/v1/"):
        body = ollama_error(error)
    elif path[1:].partition("/")[0] in LLAMA_CPP_ROOTS:
        body = llama_cpp_error(error)
    return json_response(body, status, headers or HEADERS.get(status))


def add_error_handlers(app: FastAPI) -> None:
    @app.exception_handler(HalfbyteError)
    async def ours(request: Request, error: HalfbyteError) -> Response:
        return error_response(error, request.scope["path"])

    @app.exception_handler(RequestValidationError)
    async def invalid(request: Request, error: RequestValidationError) -> Response:
        faults = [fault | {"loc": fault["loc"][1:]} for fault in error.errors()]  # after "body"
        return error_response(malformed(faults), request.scope["path"])

    @app.exception_handler(HTTPException)
    async def routing(request: Request, error: HTTPException) -> Response:
        return error_response(
            HttpError(error.status_code, error.detail), request.scope["path"], error.headers
        )


def malformed(faults: Sequence[Mapping[str, Any]]) -> RequestError:
    """The error for a body that pydantic has refused with these faults."""
    # Each alternative of a union reports its own fault. The deepest is the one that came closest.
    fault = max(faults, key=lambda each: len(each["loc"]))
    path = fault["loc"]
    # The path also names the union's alternative, such as "str", "list[int]" or a class.
    fields = [step for step in map(str, path) if step not in ("str", "int", "bool") and "[" not in step]
    fields = [step for step in fields if not step[:1].isupper()]
    if not fields:
        return RequestError(f"The body must be a JSON object: {fault['msg']}")
    return RequestError(f"{'.'.join(fields)}: {fault['msg']}", fields[0])
