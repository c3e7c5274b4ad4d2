"""The error statuses and codes of docs/api.md, and the keys and logins of docs/security.md."""

from contextlib import ExitStack

import httpx
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.released.clients import (
    ACCOUNT,
    ADMIN_KEY,
    ALLOWED_HOST,
    ALLOWED_ORIGIN,
    API_KEY,
    assert_error,
)

KEYED = [
    *("GET /", "GET /docs", "GET /metrics", "GET /v1/models", "GET /v1/models/scripted"),
    *("POST /v1/completions", "POST /v1/chat/completions"),
    *("GET /v1/internal/model/info", "GET /v1/internal/model/list"),
    *("POST /v1/internal/model/load", "POST /v1/internal/model/unload", "POST /v1/internal/stop-generation"),
    *("POST /v1/internal/encode", "POST /v1/internal/decode", "POST /v1/internal/token-count"),
    *("POST /v1/internal/logits", "POST /v1/internal/chat-prompt"),
    *("POST /api/v1/generate", "POST /api/v1/token-count", "POST /api/v1/stop-stream"),
    *("GET /api/v1/model", "POST /api/v1/model", "POST /run/textgen"),
]
TEMPLATED = {"messages": [{"role": "user", "content": "hello"}], "instruction_template_str": "hello"}


def stranger_to(server):
    return httpx.Client(base_url=server.url, trust_env=False)


@pytest.mark.parametrize(
    ("body", "status", "code"),
    [
        ("{", 400, None),
        ("{}", 400, None),
        ('{"prompt": "hello", "logprobs": 21}', 400, None),
        ('{"prompt": [99999]}', 400, None),
        ('{"prompt": "%s"}' % ("to " * 33000), 400, "context_length_exceeded"),
        (" " * (4 * 2**20 + 1), 413, "body_too_large"),
    ],
    ids=["malformed", "no prompt", "out of range", "no such token", "over the context", "over 4 MiB"],
)
def test_bad_body(server, body, status, code):
    response = server.http.post("/v1/completions", content=body, headers={"Content-Type": "application/json"})
    assert_error(response, status, code)


def test_unknown_model(server):
    assert_error(server.http.get("/v1/models/absent"), 404, "model_not_found")


def test_full_queue(server):
    body = {"prompt": "forever", "n": 128, "max_tokens": 30000, "stream": True}
    with ExitStack() as streams:
        for _ in range(4):
            opened = streams.enter_context(server.http.stream("POST", "/v1/completions", json=body))
            assert opened.status_code == 200
        response = server.http.post("/v1/completions", json={"prompt": "hello"})
    server.wait_until(lambda: server.metric("requests_running") + server.metric("queue_length") == 0)
    assert_error(response, 429, "queue_full")
    assert int(response.headers["Retry-After"]) > 0


@pytest.mark.parametrize("route", KEYED)
def test_route_needs_the_key(server, route):
    response = server.http.request(*route.split(), headers={"Authorization": "Bearer wrong"})
    assert_error(response, 401, "invalid_api_key")


def test_websocket_needs_the_key(server):
    with pytest.raises(InvalidStatus):
        connect(f"ws://127.0.0.1:{server.port}/api/v1/stream", proxy=None)


def test_health_needs_no_key(server):
    with stranger_to(server) as client:
        assert client.get("/health").status_code == 200
        assert client.get("/v1/internal/health").json() == {"status": "ok"}


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("GET /v1/internal/model/list", None),
        ("POST /v1/internal/model/load", {"model_name": "scripted"}),
        ("POST /v1/internal/model/unload", None),
        ("POST /api/v1/model", {"action": "load", "model_name": "scripted"}),
        ("POST /api/v1/model", {"action": "unload"}),
        ("POST /v1/chat/completions", TEMPLATED),
    ],
)
def test_action_needs_the_admin_key(server, route, body):
    assert_error(server.http.request(*route.split(), json=body), 403, "admin_key")


def test_other_sites(server):
    assert_error(server.http.get("/v1/models", headers={"Host": "other.example"}), 400, "host")
    assert_error(server.http.get("/v1/models", headers={"Origin": "https://other.example"}), 403, "origin")
    assert server.http.get("/v1/models", headers={"Host": ALLOWED_HOST}).status_code == 200
    allowed = server.http.get("/v1/models", headers={"Origin": ALLOWED_ORIGIN})
    assert (allowed.status_code, allowed.headers["Access-Control-Allow-Origin"]) == (200, ALLOWED_ORIGIN)


def test_browser_signs_in_with_the_key_and_out(stored_server):
    with stranger_to(stored_server) as browser:
        assert browser.get("/", headers={"Accept": "text/html"}).headers["Location"] == "/login"
        assert browser.get("/login").status_code == 200
        browser.post("/login", data={"key": API_KEY})
        assert browser.get("/").status_code == 200
        browser.get("/logout")
        assert browser.get("/").status_code == 401


def test_browser_signs_in_with_an_account_and_then_the_admin_key(server):
    assert server.http.get("/").status_code == 401  # a key does not open the page
    with stranger_to(server) as browser:
        assert browser.get("/v1/models", auth=ACCOUNT).status_code == 200
        browser.post("/login", data={"username": ACCOUNT[0], "password": ACCOUNT[1]})
        assert browser.get("/").status_code == 200
        assert browser.get("/v1/internal/model/list").status_code == 403
        browser.post("/login?admin=1", data={"key": ADMIN_KEY})
        assert browser.get("/v1/internal/model/list").status_code == 200
