"""Serving under a proxy's path. The proxy may pass the prefix on or strip it, so routes never see it."""

from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

SUBPATH = "halfbyte.subpath"  # in the scope, if there is one


class UnderSubpath:
    """Middleware that takes the prefix off a request's path, and puts it on a redirect's."""

    def __init__(self, app: ASGIApp, subpath: str) -> None:
        self._app = app
        self._subpath = subpath

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_prefix(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._prefix_location(scope, MutableHeaders(scope=message))
            await send(message)

        app, path = self._app, scope["path"]
        if path.startswith(f"{self._subpath}/"):
            path = path.removeprefix(self._subpath)
        elif path == self._subpath and scope["type"] == "http":  # the page's links are relative to the slash
            query = scope["query_string"].decode("latin-1")
            app = RedirectResponse(f"/?{query}" if query else "/", 307)
        await app({**scope, "path": path, SUBPATH: self._subpath}, receive, send_with_prefix)

    def _prefix_location(self, scope: Scope, headers: MutableHeaders) -> None:
        """It loses its host too, which may be the one that the proxy uses and not the browser's."""
        target = urlsplit(headers.get("location", ""))
        if target.path.startswith("/") and target.netloc in ("", Headers(scope=scope).get("host")):
            headers["location"] = self._subpath + target._replace(scheme="", netloc="").geturl()
