"""The guard, around the real routes and a stand-in for the page. Nothing here opens a socket."""

import time
from types import SimpleNamespace

import pytest
from fastapi.testclient import TestClient
from starlette.responses import JSONResponse
from starlette.websockets import WebSocketDisconnect

from halfbyte.modules.api import throttle
from halfbyte.modules.api.access import SESSION_SECONDS, Access
from halfbyte.modules.api.guard import IS_ADMIN, OPEN_PATHS, SIGNED_IN, USER, Guard
from halfbyte.modules.api.sign_outs import SignOuts
from halfbyte.modules.engine.process.client import EngineClient
from tests.api.conftest import app_of, bearer

KEYS = {"api_key": "kéy", "admin_key": "boss"}
ACCOUNTS = {"accounts": {"ann": "pass:1", "bo": "pass 2"}}
RELEASED_SESSION = (  # bo's, with no random part
    "757365723a626f.1800001000.d6c1cc78fb016f31992f405d0ac45d2b7aa2203d711c5192f7073b35a64a14ff"
)
OTHER_SITE = "http://other.example"


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    async def page(scope, receive, send):
        await JSONResponse([scope[USER], scope[IS_ADMIN], scope[SIGNED_IN]])(scope, receive, send)

    app = app_of(EngineClient(), tmp_path_factory.mktemp("empty"))
    app.router.default = page
    return app


@pytest.fixture
def browser(app):
    return lambda *shared, **access: TestClient(
        Guard(app, Access(**access), "/", *shared), "http://localhost:7860"
    )


@pytest.mark.parametrize("access", [KEYS, ACCOUNTS])
@pytest.mark.parametrize(
    "given", ["", "Bearer ", "Bearer k", "Bearer bosss", "boss", "Basic Og==", "Basic !"]
)
def test_every_route_but_health_is_closed(app, browser, access, given):
    http = browser(**access)
    routes = [(method, path) for path, methods in app.openapi()["paths"].items() for method in methods]
    others = (
        "/",
        "/config",
        "/docs",
        "/docs/swagger-ui.css",
        "/openapi.json",
        "/health/",
        "/login/../metrics",
    )
    for method, path in [*routes, *(("get", path) for path in others), ("post", "/gradio_api/queue/join")]:
        status = http.request(method, path, headers={"Authorization": given}).status_code
        assert (status == 401) == (path not in OPEN_PATHS), path
    with pytest.raises(WebSocketDisconnect), http.websocket_connect("ws://localhost/api/v1/stream"):
        pass


def test_health_gives_its_reason_only_to_a_key(browser):
    http = browser(**KEYS)
    assert ["--model" in http.get("/health", headers=key).text for key in ({}, bearer("boss"))] == [
        False,
        True,
    ]


@pytest.mark.parametrize(
    ("access", "key", "admin"),
    [
        ({}, "", True),
        ({"api_key": "k"}, "k", True),
        ({"admin_key": "k"}, "x", False),
        (KEYS, "kéy", False),
        (KEYS, "boss", True),
    ],
)
def test_who_is_an_admin(browser, access, key, admin):
    assert browser(**access).get("/", headers={"Authorization": f"Bearer {key}".encode()}).json() == [
        None,
        admin,
        False,
    ]


def test_a_browser_signs_in_with_the_key_then_as_admin_and_then_out(browser):
    http = browser(**KEYS)
    assert "API key" in http.get("/", headers={"Accept": "text/html"}).text
    wrong = http.post("/login", data={"key": "<script>"})
    assert wrong.status_code == 401 and "<script>" not in wrong.text and not http.cookies
    assert http.post("/login", data={"key": "kéy"}).json() == [None, False, True]
    assert "Admin key" in http.get("/login?admin=1").text
    assert http.post("/login?admin=1", data={"key": "kéy"}).status_code == 401
    assert http.post("/login?admin=1", data={"key": "boss"}).json() == [None, True, True]
    assert http.get("/logout", headers={"Sec-Fetch-Site": "cross-site"}).status_code == 200
    assert http.get("/logout").status_code == 401


def test_with_accounts_the_page_knows_its_user_and_no_key_opens_it(browser):
    http = browser(**KEYS, **ACCOUNTS)
    assert http.get("/", headers=bearer("boss")).status_code == 401
    for form in (
        {"key": "boss"},
        {"username": "ann", "password": "pass 2"},
        {"username": "cy", "password": ""},
    ):
        assert http.post("/login?admin=1", data=form).status_code == 401
    assert http.get("/", auth=("ann", "pass:1")).json() == ["ann", False, False]
    assert http.post("/login", data={"username": "bo", "password": "pass 2"}).json() == ["bo", False, True]
    assert http.post("/login?admin=1", data={"key": "boss"}).json() == ["bo", True, True]


def test_a_session_outlives_a_restart_but_not_an_edit_a_new_password_or_its_time(browser, monkeypatch):
    answer = browser(**ACCOUNTS).post("/login", data={"username": "bo", "password": "pass 2"}).history[0]
    cookie = answer.headers["set-cookie"]
    assert "HttpOnly" in cookie and "pass" not in cookie

    def status(cookie, **access):
        return browser(**access).get("/", headers={"Cookie": cookie.partition(";")[0]}).status_code

    assert status(cookie, **ACCOUNTS) == 200
    assert status(cookie.replace(b"bo".hex(), b"ann".hex(), 1), **ACCOUNTS) == 401
    assert status(cookie, accounts={"bo": "new"}) == 401
    later = time.time() + SESSION_SECONDS + 1
    monkeypatch.setattr(time, "time", lambda: later)
    assert status(cookie, **ACCOUNTS) == 401


def test_signing_out_ends_copies_of_the_cookies_for_good_and_no_other_session(browser, tmp_path):
    first, second = (browser(SignOuts(tmp_path), **KEYS, **ACCOUNTS) for _ in range(2))
    for http in (first, second):
        http.post("/login", data={"username": "bo", "password": "pass 2"})
    first.post("/login?admin=1", data={"key": "boss"})
    copies = [f"{name}={token}" for name, token in first.cookies.items()]
    other = "=".join(*second.cookies.items())
    first.get("/logout")
    for http in (first, browser(SignOuts(tmp_path), **KEYS, **ACCOUNTS)):  # the second has restarted
        statuses = [http.get("/metrics", headers={"Cookie": each}).status_code for each in (*copies, other)]
        assert statuses == [401, 401, 200]
    assert not any(copy.partition("=")[2] in (tmp_path / "signed_out.json").read_text() for copy in copies)


def test_a_released_cookie_still_signs_in_and_out(browser, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1_800_000_000)
    http, cookie = browser(**ACCOUNTS), {"Cookie": f"halfbyte_session_7860={RELEASED_SESSION}"}
    assert http.get("/", headers=cookie).json() == ["bo", True, True]
    http.get("/logout", headers=cookie)
    assert http.get("/", headers=cookie).status_code == 401


def test_the_next_account_does_not_inherit_the_admin_key(browser):
    http = browser(**KEYS, **ACCOUNTS)
    http.post("/login", data={"username": "bo", "password": "pass 2"})
    http.post("/login?admin=1", data={"key": "boss"})
    assert http.post("/login", data={"username": "ann", "password": "pass:1"}).json() == ["ann", False, True]


@pytest.mark.parametrize(
    ("access", "right", "attempt"),
    [
        (
            ACCOUNTS,
            "pass 2",
            lambda http, word: http.post("/login", data={"username": "bo", "password": word}),
        ),
        (ACCOUNTS, "pass 2", lambda http, word: http.get("/metrics", auth=("bo", word))),
        (KEYS, "boss", lambda http, word: http.post("/login", data={"key": word})),
        (KEYS, "boss", lambda http, word: http.get("/metrics", headers=bearer(word))),
        (KEYS, "boss", lambda http, word: http.get("/metrics", headers={"x-api-key": word})),
        (KEYS, "boss", lambda http, word: http.get("/metrics", headers=bearer(word) | {"x-api-key": word})),
    ],
    ids=["password form", "basic", "key form", "bearer", "x-api-key", "both headers"],
)
def test_guessing_is_throttled_for_a_minute_at_that_address(app, monkeypatch, access, right, attempt):
    now = [0]
    monkeypatch.setattr(throttle, "time", SimpleNamespace(monotonic=lambda: now[0]))
    guard = Guard(app, Access(**access))

    def status(word, address="2001:db8::1"):
        return attempt(TestClient(guard, "http://localhost:7860", client=(address, 1)), word).status_code

    assert {status("one old key") for _ in range(12)} == {401}
    assert [status(f"guess {number}") for number in range(11)] == [401] * 9 + [429] * 2
    assert [status(right), status(right, "2001:db8::2"), status(right, "192.0.2.1")] == [429, 429, 200]
    now[0] += 61
    assert status(right) == 200


@pytest.mark.parametrize(
    "headers",
    [
        {"x-api-key": "boss"},
        {"x-api-key": "boss", "Authorization": "Bearer dummy"},
        {"x-api-key": "dummy", "Authorization": "Bearer boss"},
        {"x-api-key": "", "Authorization": "Bearer boss"},
    ],
)
def test_either_header_carries_the_key_and_a_dummy_in_the_other_locks_nobody_out(browser, headers):
    http = browser(**KEYS)
    assert [http.get("/", headers=headers).json() for _ in range(12)] == [[None, True, False]] * 12


@pytest.mark.parametrize("in_bearer", [True, False])
def test_a_right_key_in_one_header_buys_no_guesses_in_the_other(browser, in_bearer):
    http = browser(api_key="k", admin_key="boss")

    def attempt(guess):
        first, second = (guess, "k") if in_bearer else ("k", guess)
        return http.get("/", headers=bearer(first) | {"x-api-key": second})

    for number in range(throttle.MOST_GUESSES):
        attempt(f"guess {number}")
    assert attempt("boss").status_code == 429


def test_without_the_page_the_root_says_that_the_server_is_up(app):
    http = TestClient(Guard(app, Access(api_key="k"), "/docs"), "http://localhost:5000")
    assert [http.request(method, "/", headers=bearer("k")).status_code for method in ("GET", "HEAD")] == [
        200
    ] * 2
    assert "running" in http.get("/", headers=bearer("k")).text
    assert http.head("/").status_code == 401


def test_an_open_server_refuses_nobody_for_the_keys_that_they_send(browser):
    http = browser(admin_key="boss")
    assert {http.get("/", headers=bearer(f"any {number}")).status_code for number in range(12)} == {200}


@pytest.mark.parametrize(
    ("host", "access", "status"),
    [
        *((host, {}, 200) for host in ("localhost", "LOCALHOST:1", "127.0.0.1:7860", "[::1]:7860")),
        *((host, {}, 400) for host in ("other.example", "localhost.other.example", "192.0.2.1", "[", "")),
        ("192.0.2.1:7860", {"any_address": True}, 200),
        ("other.example", {"any_address": True}, 400),
        ("other.example:443", {"hosts": {"other.example"}}, 200),
        ("other.example", {"hosts": {"*"}}, 200),
        ("Desk.local:7860", {"machine_names": {"desk.local"}}, 200),
    ],
)
def test_a_foreign_host_is_refused(browser, host, access, status):
    http = browser(**access)
    assert [http.get(path, headers={"Host": host}).status_code for path in ("/", "/v1/models")] == [
        status
    ] * 2


@pytest.mark.parametrize("origin", [OTHER_SITE, "null", "http://localhost:8000", "http://localhost", ""])
def test_a_foreign_origin_is_refused(browser, origin):
    http, headers = browser(hosts={"*"}, machine_names={"localhost"}), {"Origin": origin}
    for path in ("/", "/login", "/api/v1/stop-stream"):
        assert http.post(path, headers=headers).status_code == 403
    assert http.post("/", headers={"Origin": "http://localhost:7860"}).status_code == 200
    with (
        pytest.raises(WebSocketDisconnect),
        http.websocket_connect("ws://localhost:7860/api/v1/stream", headers=headers),
    ):
        pass


def test_an_allowed_origin_reaches_the_api_alone_and_not_by_cookie(browser):
    http, origin = browser(**KEYS, origins={OTHER_SITE}), {"Origin": OTHER_SITE}
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    assert http.options("/v1/completions", headers=origin | asking).status_code == 200
    deleting = {"Access-Control-Request-Method": "DELETE", "Access-Control-Request-Headers": "x-api-key"}
    assert http.options("/v1/responses/some", headers=origin | deleting).status_code == 200
    assert (
        http.get("/v1/models", headers=origin | bearer("boss")).headers["access-control-allow-origin"]
        == OTHER_SITE
    )
    http.post("/login", data={"key": "boss"})
    assert [http.get(path, headers=origin).status_code for path in ("/v1/models", "/")] == [401, 403]
