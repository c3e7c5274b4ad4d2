"""The ASGI middleware that every request on a port passes, the page's included.

It adds to the scope of what it lets through: USER (an account's name, or None), IS_ADMIN and SIGNED_IN.
"""

from starlette.datastructures import MutableHeaders
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, HTTPConnection, Request
from starlette.responses import PlainTextResponse, RedirectResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.modules.api.access import ACCOUNT, ADMIN, Access
from halfbyte.modules.api.errors import LLAMA_CPP_ROOTS, HttpError, error_response
from halfbyte.modules.api.limits import checked_json, checked_page_body
from halfbyte.modules.api.login import Login
from halfbyte.modules.api.sign_outs import SignOuts
from halfbyte.modules.api.subpath import UnderSubpath
from halfbyte.modules.api.throttle import Throttle, Throttled

USER, IS_ADMIN, SIGNED_IN = "halfbyte.user", "halfbyte.admin", "halfbyte.signed_in"
ADMITTED = "halfbyte.admitted"  # false only on the paths that need no key

API_ROOTS = (
    frozenset({"v1", "api", "run", "docs", "openapi.json", "metrics", "health", "rerank"}) | LLAMA_CPP_ROOTS
)
OPEN_PATHS = frozenset({"/health", "/v1/internal/health"})
METHODS = ("GET", "HEAD", "POST", "DELETE")
RUNNING = "halfbyte is running\n"


class Guard:
    """Middleware that checks a request's host, origin, credentials and size."""

    def __init__(
        self,
        app: ASGIApp,
        access: Access,
        home: str = "/",
        sign_outs: SignOuts | None = None,
        throttle: Throttle | None = None,
    ) -> None:
        """`home` is where a browser goes once it has signed in. A server's ports share the last two."""
        self._app = app
        self._access = access
        self._has_page = home == "/"
        self._login = Login(access, home, sign_outs or SignOuts(), throttle or Throttle())
        self._after_site_check: ASGIApp = self._admit
        if access.origins:  # without credentials: another site's page needs a key of its own
            origins = sorted(access.origins)
            self._after_site_check = CORSMiddleware(self._admit, origins, METHODS, ("*",))
        self._entry: ASGIApp = UnderSubpath(self._check, access.subpath) if access.subpath else self._check

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        await self._entry(scope, receive, send)

    async def _check(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_unframed(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).setdefault("X-Frame-Options", "SAMEORIGIN")
            await send(message)

        if refusal := self._check_host_and_origin(HTTPConnection(scope)):
            return await _refuse(refusal, scope, receive, send)
        await self._after_site_check(scope, receive, send_unframed)

    def _check_host_and_origin(self, connection: HTTPConnection) -> HttpError | None:
        host, origin = connection.headers.get("host", "localhost"), connection.headers.get("origin")
        if not self._access.allows_host(host):
            return HttpError(
                400, f"This server is not {host}; to make that its name, add --allow-host", "host"
            )
        if origin is None or self._access.is_own_origin(origin, host):
            return None
        if self._access.shares_with(origin) and _is_api(connection.scope):
            return None
        return HttpError(
            403, f"Pages from {origin} may not call this; --allow-origin opens the API", "origin"
        )

    async def _admit(self, scope: Scope, receive: Receive, send: Send) -> None:
        connection, access = HTTPConnection(scope), self._access
        origin = connection.headers.get("origin")
        is_own = origin is None or access.is_own_origin(origin, connection.headers.get("host", ""))
        sessions = self._login.sessions(connection) if is_own else set()
        try:
            subjects, throttled = sessions | self._login.authorization(connection), None
        except Throttled as error:  # what needs no key still gets in
            subjects, throttled = sessions, error
        user = min((each[len(ACCOUNT) :] for each in subjects if each.startswith(ACCOUNT)), default=None)
        # Chats belong to accounts, so where there are accounts a key does not open the page.
        admitted = access.is_open or bool(user if access.accounts and not _is_api(scope) else subjects)
        is_admin = admitted and (access.admin_key is None or ADMIN in subjects)
        scope = {**scope, USER: user, IS_ADMIN: is_admin, SIGNED_IN: bool(sessions), ADMITTED: admitted}

        app: ASGIApp = self._app
        try:
            if scope["type"] == "http" and scope["path"] in Login.PATHS:
                app = await self._login.respond(Request(scope, receive), admitted)
            elif not admitted and scope["path"] not in OPEN_PATHS:
                if not _is_page_load(connection):
                    raise throttled or HttpError(401, self._unauthorized_message(), "invalid_api_key")
                app = RedirectResponse("/login", 303)
            elif scope["path"] == "/" and not self._has_page and scope.get("method") in ("GET", "HEAD"):
                app = PlainTextResponse(RUNNING)  # Ollama's clients ask here whether the server is up
            elif scope["type"] == "http" and _is_api(scope):
                scope, receive = await checked_json(scope, receive)
            elif scope["type"] == "http":
                receive = await checked_page_body(scope, receive)
        except HalfbyteError as error:
            return await _refuse(error, scope, receive, send)
        except ClientDisconnect:
            return
        await app(scope, receive, send)

    def _unauthorized_message(self) -> str:
        if self._access.api_key is None:
            return "Unauthorized; sign in at /login, or send an account by HTTP Basic authentication"
        return "Unauthorized; send the server's key as 'Authorization: Bearer KEY', or sign in at /login"


def require_admin(connection: HTTPConnection, action: str) -> None:
    if not connection.scope.get(IS_ADMIN):
        raise HttpError(403, f"{action} takes the admin key; send it in place of the API key", "admin_key")


def _is_api(scope: Scope) -> bool:
    return scope["path"][1:].partition("/")[0] in API_ROOTS


def _is_page_load(connection: HTTPConnection) -> bool:
    scope = connection.scope
    is_page = not _is_api(scope) or scope["path"] == "/docs"
    return is_page and scope.get("method") == "GET" and "text/html" in connection.headers.get("accept", "")


async def _refuse(error: HalfbyteError, scope: Scope, receive: Receive, send: Send) -> None:
    answer = error_response(error, scope["path"]) if scope["type"] == "http" else WebSocketClose(1008)
    await answer(scope, receive, send)
