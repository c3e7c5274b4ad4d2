"""The sign-in and sign-out pages, where a browser trades a key or a password for a cookie."""

import asyncio
from functools import partial
from urllib.parse import parse_qsl

from starlette.requests import HTTPConnection, Request
from starlette.responses import HTMLResponse, RedirectResponse, Response

from halfbyte.modules.api.access import ADMIN, SESSION_SECONDS, Access, Credentials
from halfbyte.modules.api.limits import read_body
from halfbyte.modules.api.sign_outs import SignOuts
from halfbyte.modules.api.throttle import Throttle, Throttled

MAX_FORM_BYTES = 8192
HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:",
    "Cache-Control": "no-store",
}
# Nothing from a request goes into the page.
PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>Sign in to halfbyte</title><link rel="icon" href="data:,">
<style>
:root {{ color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif }}
body {{ display: grid; place-items: center; min-height: 90vh; margin: 0 }}
form, label {{ display: grid; gap: 1rem; width: min(20rem, 85vw) }}
label {{ gap: .25rem }}
h1, p {{ margin: 0 }}
p {{ color: light-dark(#b91c1c, #fca5a5) }}
input, button {{ font: inherit; padding: .5rem .75rem; border: 1px solid #8888; border-radius: .5rem }}
button {{ background: #0f766e; border: 0; color: white; cursor: pointer }}
</style>
<form method="post"><h1>halfbyte</h1>{fields}{complaint}<button>Sign in</button></form>
</html>
"""
KEY_FIELD = '<label>{}<input name="key" type="password" required autofocus></label>'
ACCOUNT_FIELDS = (
    '<label>User name<input name="username" autocomplete="username" required autofocus></label>'
    '<label>Password<input name="password" type="password" autocomplete="current-password" required></label>'
)


class Login:
    """Finds what a request's cookies and headers prove, and serves the two pages."""

    PATHS = ("/login", "/logout")

    def __init__(self, access: Access, home: str, sign_outs: SignOuts, throttle: Throttle) -> None:
        self._access = access
        self._credentials = Credentials(access)
        self._home = home
        self._cookie_path = access.subpath or "/"  # so that a proxy's other sites never get them
        self._sign_outs = sign_outs
        self._throttle = throttle

    def sessions(self, connection: HTTPConnection) -> set[str]:
        tokens = (connection.cookies.get(_cookie(connection, admin), "") for admin in (False, True))
        return {subject for token in tokens for subject in self._session(token)}

    def authorization(self, connection: HTTPConnection) -> set[str]:
        """What the Authorization and x-api-key headers prove. Raises Throttled.

        Each is a guess of its own, or the API key in one would let the admin key be guessed in the other.
        """
        header = connection.headers.get("authorization", "")
        scheme, _, value = header.partition(" ")
        key_check = self._credentials.of_key_header
        guesses = [
            ("key", value.strip(), key_check)
            if scheme.lower() == "bearer"
            else ("password", header, self._credentials.of_basic),
            ("key", connection.headers.get("x-api-key", "").strip(), key_check),
        ]
        subjects: set[str] = set()
        throttled = None
        for kind, guess, verify in dict.fromkeys(guesses):
            try:
                if guess:
                    subjects |= self._throttle.check(connection, kind, guess, partial(verify, guess))
            except Throttled as error:
                throttled = error
        if throttled and not subjects:
            raise throttled
        return subjects

    async def respond(self, request: Request, admitted: bool) -> Response:
        response: Response = RedirectResponse(self._home, 303)
        if request.scope["path"] == "/logout":
            if request.headers.get("sec-fetch-site", "none") in ("none", "same-origin"):
                await self._sign_out(request, response)
            return response

        for_admin = admitted and "admin" in request.query_params and self._access.admin_key is not None
        for_account = bool(self._access.accounts) and not for_admin
        fields = ACCOUNT_FIELDS if for_account else KEY_FIELD.format("Admin key" if for_admin else "API key")
        if request.method != "POST":
            return response if admitted and not for_admin else _page(fields)

        body = await read_body(request.scope, request.receive, MAX_FORM_BYTES)
        form = dict(parse_qsl(body.decode(errors="replace")))
        try:
            subjects = self._of_form(request, form, for_account)
        except Throttled as error:
            return _page(fields, f"{error}.", error.status)
        if not subjects or (for_admin and ADMIN not in subjects):
            return _page(fields, "Wrong user name or password." if for_account else "Wrong key.", 401)
        if for_account:  # the last person's admin key is not this one's
            await self._sign_out(request, response)
        for subject in subjects:
            name, token = _cookie(request, subject == ADMIN), self._credentials.session(subject)
            path, secure = self._cookie_path, request.url.is_secure
            response.set_cookie(name, token, SESSION_SECONDS, path=path, secure=secure, httponly=True)
        return response

    def _session(self, token: str) -> set[str]:
        return set() if token in self._sign_outs else self._credentials.of_session(token)

    def _of_form(self, request: Request, form: dict[str, str], for_account: bool) -> set[str]:
        if for_account:
            pair = form.get("username", ""), form.get("password", "")
            return self._throttle.check(
                request, "password", pair, lambda: self._credentials.of_password(*pair)
            )
        key = form.get("key", "").strip()
        return self._throttle.check(request, "key", key, lambda: self._credentials.of_key(key))

    async def _sign_out(self, request: Request, response: Response) -> None:
        for name in (_cookie(request, admin) for admin in (False, True)):
            if token := request.cookies.get(name):
                response.delete_cookie(name, self._cookie_path)
                if self._session(token):
                    await asyncio.to_thread(self._sign_outs.add, token)


def _cookie(connection: HTTPConnection, admin: bool) -> str:
    """A browser shares a host's cookies between its ports, so the name keeps two servers' apart."""
    return f"halfbyte_{'admin' if admin else 'session'}_{connection.scope['server'][1]}"


def _page(fields: str, complaint: str = "", status: int = 200) -> Response:
    html = PAGE.format(fields=fields, complaint=complaint and f'<p role="alert">{complaint}</p>')
    return HTMLResponse(html, status, HEADERS)
