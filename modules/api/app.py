"""The FastAPI application. It trusts the Guard around it to have checked the caller."""

from importlib import resources
from typing import Literal

from fastapi import FastAPI, Response
from fastapi.openapi.docs import get_swagger_ui_html
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import HTTPConnection
from starlette.responses import FileResponse, PlainTextResponse

from halfbyte.modules.api.anthropic.routes import anthropic_routes
from halfbyte.modules.api.errors import ERRORS, Json, add_error_handlers
from halfbyte.modules.api.guard import ADMITTED
from halfbyte.modules.api.llamacpp.routes import llama_cpp_routes
from halfbyte.modules.api.metrics import Metrics
from halfbyte.modules.api.ollama.routes import ollama_routes
from halfbyte.modules.api.openai.responses.routes import responses_routes
from halfbyte.modules.api.openai.retrieval import retrieval_routes
from halfbyte.modules.api.openai.routes import openai_routes
from halfbyte.modules.api.service import Service
from halfbyte.modules.api.subpath import SUBPATH
from halfbyte.modules.api.textgen.internal import internal_routes
from halfbyte.modules.api.textgen.legacy import legacy_routes
from halfbyte.modules.engine.errors import EngineUnavailable
from halfbyte.modules.engine.process.lanes import Lanes

PROTOCOLS = (
    openai_routes,
    responses_routes,
    retrieval_routes,
    anthropic_routes,
    ollama_routes,
    llama_cpp_routes,
    internal_routes,
    legacy_routes,
)
KEY = {"securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}}
DOCS_POLICY = "default-src 'self' 'unsafe-inline' data:"  # the browser asks no other host for anything


def create_app(service: Service, metrics: Metrics) -> FastAPI:
    """The caller loads and closes the engine, on the event loop that serves the app, and may mount a UI."""
    # FastAPI's own documentation pages load their scripts from another host.
    app = FastAPI(title="halfbyte", version="1", openapi_url=None, responses=ERRORS)
    app.state.lanes = Lanes()
    add_error_handlers(app)
    for routes in PROTOCOLS:
        app.include_router(routes(service))
    engine = service.engine

    @app.get("/health", tags=["Operations"])
    async def health(connection: HTTPConnection) -> dict[str, str]:
        """200 while a model can answer, and otherwise 503. It takes no key, but then gives no reason."""
        if engine.closing:
            raise EngineUnavailable("The server is shutting down")
        if not service.models.can_answer():
            raise EngineUnavailable(engine.status if connection.scope.get(ADMITTED) else "No model is ready")
        return {"status": "ok"}

    @app.get("/metrics", tags=["Operations"], response_class=PlainTextResponse)
    async def prometheus() -> Response:
        return Response(metrics.text(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/docs", include_in_schema=False)
    async def docs() -> Response:
        page = get_swagger_ui_html(
            openapi_url="./openapi.json",
            title="halfbyte API",
            swagger_js_url="docs/swagger-ui-bundle.js",
            swagger_css_url="docs/swagger-ui.css",
            swagger_favicon_url="docs/favicon-32x32.png",
            swagger_ui_parameters={"validatorUrl": None},
        )
        page.headers["Content-Security-Policy"] = DOCS_POLICY
        return page

    @app.get("/docs/{name}", include_in_schema=False)
    async def docs_file(
        name: Literal["swagger-ui-bundle.js", "swagger-ui.css", "favicon-32x32.png"],
    ) -> Response:
        return FileResponse(str(resources.files("fastapi_swagger.resources") / name))

    @app.get("/openapi.json", include_in_schema=False)
    async def schema(connection: HTTPConnection) -> Json:
        return app.openapi() | {
            "servers": [{"url": connection.scope.get(SUBPATH, "/")}],
            "security": [{"key": []}, {}],
            "components": app.openapi()["components"] | KEY,
        }

    return app
