"""The app under /ui/ that the pages' own scripts talk to. Its routes are private, and may change."""

import asyncio
import contextlib
import dataclasses
import json
import sqlite3
from collections.abc import AsyncGenerator
from importlib import resources
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Body, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.responses import JSONResponse, Response
from starlette.staticfiles import StaticFiles

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.modules.library.errors import NotFound
from halfbyte.modules.serving.model_jobs import RECOMMENDED
from halfbyte.modules.serving.page_advice import for_page
from halfbyte.modules.ui.routes.chat import chat_routes
from halfbyte.modules.ui.routes.chat_view import Json
from halfbyte.modules.ui.routes.files import file_routes
from halfbyte.modules.ui.routes.http_types import Count, CurrentVisitor, JsonLines, Text
from halfbyte.modules.ui.visitor import Forbidden, Site

STATIC = Path(__file__).parents[1] / "static"


def create_routes(site: Site) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.state.site = site
    for routes in (chat_routes, file_routes, _status_routes, _draft_routes, _notebook_routes):
        app.include_router(routes(site), prefix="/ui")
    app.mount("/ui/static", StaticFiles(directory=STATIC))
    for kind in (HalfbyteError, OSError, sqlite3.Error, RequestValidationError):
        app.add_exception_handler(kind, _refusal)
    return app


async def _refusal(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, RequestValidationError):
        fault = error.errors()[0]
        return JSONResponse({"error": f"{fault['loc'][-1]}: {fault['msg']}"}, 400)
    if not isinstance(error, HalfbyteError):
        return JSONResponse({"error": f"The user-data folder cannot be used: {error}"}, 507)
    status = 404 if isinstance(error, NotFound) else 403 if isinstance(error, Forbidden) else 400
    return JSONResponse({"error": str(error)}, status)


def _status_routes(site: Site) -> APIRouter:
    router, engine, models = APIRouter(), site.workspace.engine, site.workspace.models
    model_jobs = site.workspace.model_jobs

    @router.get("/status")
    async def status(visitor: CurrentVisitor) -> Json:
        preferences = await asyncio.to_thread(lambda: visitor.account.preferences)
        info = engine.info
        limit = info and min(info.context_size, preferences.truncation_length or info.context_size)
        return {
            "state": engine.state,
            "status": engine.status,
            "model": info
            and {"name": info.name, "precision": info.precision, "summary": info.summary, "context": limit},
            "adapters": list(await asyncio.to_thread(models.adapters, recent=True)) if info else [],
            "adapter": engine.options.lora.name if engine.options and engine.options.lora else "",
            "contextNote": for_page(f"{info.context_note}.") if info and info.context_note else "",
            "pooled": [f"{model.name} {model.state}" for model in models.pooled()],
            "local": None if info else await asyncio.to_thread(models.names, recent=True),
            "recommended": RECOMMENDED,
            "jobs": [dataclasses.asdict(job) for job in model_jobs.jobs.listing() if visitor.admin],
            "jobsEnded": model_jobs.jobs.ended,
            "theme": preferences.theme,
            "user": visitor.user,
            "admin": visitor.admin,
            "signedIn": visitor.signed_in,
        }

    @router.post("/first-model")
    async def first_model(
        visitor: CurrentVisitor, name: Annotated[Text | None, Body(embed=True)] = None
    ) -> None:
        visitor.require_admin()
        if name is None:
            model_jobs.get_recommended()
        else:
            model_jobs.load(name)

    @router.post("/adapter")
    async def choose_adapter(visitor: CurrentVisitor, name: Annotated[Text, Body(embed=True)]) -> None:
        """An empty name is none."""
        visitor.require_admin()
        adapter = (await asyncio.to_thread(models.adapters)).get(name)
        if name and not adapter:
            raise NotFound(f"There is no adapter {name!r}")
        await engine.choose_adapter(adapter)

    @router.post("/jobs/{job}/cancel")
    async def cancel(visitor: CurrentVisitor, job: int) -> None:
        visitor.require_admin()
        model_jobs.jobs.cancel(job)

    @router.get("/katex")
    async def katex() -> dict[str, str]:
        """Gradio ships KaTeX, under names that change with its version."""
        assets = Path(str(resources.files("gradio"))) / "templates/frontend/assets"
        return {path.suffix[1:]: f"assets/{path.name}" for path in assets.glob("katex-*")}

    return router


def _draft_routes(site: Site) -> APIRouter:
    router = APIRouter(prefix="/drafts")

    @router.get("")
    def read(visitor: CurrentVisitor) -> Response:
        return Response(json.dumps(visitor.account.history.drafts()), media_type="application/json")

    @router.post("")
    def save(
        visitor: CurrentVisitor, name: Annotated[Text, Body()], value: Annotated[Any, Body()] = None
    ) -> None:
        visitor.account.history.set_draft(name, value)

    return router


def _notebook_routes(site: Site) -> APIRouter:
    router, notebooks = APIRouter(prefix="/notebook"), site.workspace.notebooks

    @router.get("")
    def read(visitor: CurrentVisitor) -> str:
        return visitor.account.history.get_value("notebook", "")

    @router.post("")
    def save(visitor: CurrentVisitor, text: Annotated[Text, Body(embed=True)]) -> None:
        visitor.account.history.set_value("notebook", text)

    @router.post("/count")
    async def count(text: Annotated[Text, Body(embed=True)]) -> int | None:
        return await notebooks.count(text)

    @router.post("/complete")
    async def complete(
        visitor: CurrentVisitor, text: Annotated[Text, Body()], tokens: Annotated[Count, Body()]
    ) -> JsonLines:
        async def lines() -> AsyncGenerator[Json, None]:
            batches = notebooks.complete(visitor.account, text, tokens, stream=site.settings.stream)
            async with contextlib.aclosing(batches):
                async for choices, generation, progress in batches:
                    yield {
                        "tokens": [choice.as_json() for choice in choices],
                        "details": generation.details(),
                        "progress": progress and dataclasses.asdict(progress),
                    }

        return JsonLines(lines())

    @router.post("/stop")
    async def stop(visitor: CurrentVisitor) -> None:
        notebooks.stop(visitor.account)

    return router
