"""Mounts the page on the server. It imports Gradio late, and serves only the routes that the page needs."""

import asyncio
import contextlib
import importlib
import logging
import secrets
import threading
import webbrowser
from collections.abc import AsyncIterator

from fastapi import FastAPI
from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from halfbyte.modules.chat.workspace import Workspace
from halfbyte.modules.serving.models import ModelManager
from halfbyte.modules.ui.options import UiSettings
from halfbyte.modules.ui.visitor import GUEST_COOKIE, Site, guest_id

logger = logging.getLogger(__name__)

# Gradio's routes that read files, take uploads or fetch URLs are not among these.
PATHS = frozenset({"/", "/config", "/favicon.ico", "/manifest.json", "/theme.css", "/gradio_api/info"})
PREFIXES = ("/ui/", "/assets/", "/static/", "/svelte/", "/gradio_api/queue/")

# The browser asks no other host for anything, whatever a message or a later Gradio may hold.
CONTENT_POLICY = "default-src 'self' 'unsafe-inline' 'unsafe-eval' data: blob:; frame-ancestors 'self'"


def mount(
    app: FastAPI, models: ModelManager, settings: UiSettings, url: str
) -> contextlib.AbstractAsyncContextManager[None]:
    """Gives the pages every path that `app` has no route for. Call it, and enter it, on the engine's loop."""
    workspace = Workspace(
        models,
        settings.user_data,
        settings_file=settings.settings_file,
        saves_chats=not settings.multi_user,
    )
    gateway = app.router.default = Gateway(Site(workspace, settings), otherwise=app.router.default)
    return gateway.open(url)


class Gateway:
    """The ASGI app in front of Gradio. That takes seconds to import, and earlier requests wait for it."""

    def __init__(self, site: Site, otherwise: ASGIApp) -> None:
        self._site = site
        self._otherwise = otherwise
        self._apps: tuple[ASGIApp, ASGIApp] | None = None  # Gradio's, and ours under /ui/
        self._settled = asyncio.Event()

    @contextlib.asynccontextmanager
    async def open(self, url: str) -> AsyncIterator[None]:
        try:
            await asyncio.to_thread(importlib.import_module, "halfbyte.modules.ui.page")
            from halfbyte.modules.ui.page import create_page
            from halfbyte.modules.ui.routes.app import create_routes

            page = create_page(self._site)
            async with page.router.lifespan_context(page):
                self._apps = page, create_routes(self._site)
                self._settled.set()
                if self._site.settings.auto_launch:
                    threading.Thread(target=_launch, args=[url], daemon=True).start()
                yield
        finally:
            self._apps = None
            self._settled.set()
            await self._site.workspace.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._add_headers(scope, MutableHeaders(scope=message))
            await send(message)

        if _is_served(scope):
            await self._settled.wait()
            if self._apps is not None:
                gradio, ours = self._apps
                app = ours if scope["path"].startswith("/ui/") else gradio
                return await app(_as_proxied(scope), receive, send_with_headers)
        await self._otherwise(scope, receive, send)

    def _add_headers(self, scope: Scope, headers: MutableHeaders) -> None:
        headers["Content-Security-Policy"] = CONTENT_POLICY
        if scope["path"].startswith("/ui/"):
            headers["X-Content-Type-Options"] = "nosniff"
            # A script is checked at each use, so that an upgrade shows; a chat is never left in a cache.
            headers["Cache-Control"] = "no-cache" if scope["path"].startswith("/ui/static/") else "no-store"
        if self._site.settings.multi_user and scope["path"] == "/" and not guest_id(HTTPConnection(scope)):
            headers.append("Set-Cookie", f"{GUEST_COOKIE}={secrets.token_hex(16)}; HttpOnly; SameSite=Lax")


def _is_served(scope: Scope) -> bool:
    if scope["type"] == "websocket":
        return scope["path"].startswith("/ui/chats/")
    return scope["type"] == "http" and (scope["path"] in PATHS or scope["path"].startswith(PREFIXES))


def _as_proxied(scope: Scope) -> Scope:
    """With --subpath as ASGI's root path, from which Gradio learns where the browser finds it."""
    subpath = scope.get("halfbyte.subpath", "")
    return {**scope, "root_path": subpath, "path": subpath + scope["path"]}


def _launch(url: str) -> None:
    if not webbrowser.open(url):
        logger.warning("--auto-launch found no browser; open %s in one", url)
