"""The guard's refusals in each protocol, its limits on real clients' bodies, and --subpath."""

import gzip
import json

import pytest
from fastapi.testclient import TestClient
from starlette.requests import Request
from starlette.responses import JSONResponse

from halfbyte.modules.api.access import Access
from halfbyte.modules.api.guard import API_ROOTS, Guard
from halfbyte.modules.api.limits import (
    MAX_BODY_BYTES,
    MAX_LARGE_BODY_BYTES,
    MAX_NESTING,
    MAX_PROMPT_CHARACTERS,
)
from halfbyte.modules.api.throttle import MOST_GUESSES
from halfbyte.modules.engine.embedding.request import MAX_CHARACTERS, EmbedRequest, RerankRequest
from halfbyte.modules.engine.errors import RequestError
from halfbyte.modules.engine.process.client import EngineClient
from tests.api.conftest import app_of, bearer
from tests.api.test_large_bodies import MESSAGES, Recording

HTML = {"Accept": "text/html"}
# Where each protocol's clients look for the message, and what else they need beside it.
SHAPES = {
    "/v1/responses": lambda body, status: body["error"].keys() == {"message", "type", "param", "code"},
    "/v1/messages": lambda body, status: (
        body["type"] == "error" and body["error"].keys() == {"type", "message"}
    ),
    "/api/chat": lambda body, status: isinstance(body["error"], str),
    "/infill": lambda body, status: body["error"]["code"] == status and body["error"]["message"],
}


async def echo(scope, receive, send):
    body = await Request(scope, receive).body()
    await JSONResponse([scope["path"], len(body)])(scope, receive, send)


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    app = app_of(EngineClient(), tmp_path_factory.mktemp("empty"))
    app.router.default = echo
    return app


def client(app, **access):
    return TestClient(Guard(app, Access(**access)), "http://localhost:7860")


def test_every_route_counts_as_the_api(app):
    assert {path.split("/")[1] for path in app.openapi()["paths"]} <= API_ROOTS


@pytest.mark.parametrize("subpath", ["", "/llm"])
@pytest.mark.parametrize("path", SHAPES)
def test_each_refusal_has_the_protocols_shape(path, subpath):
    http, key = client(echo, api_key="k", subpath=subpath), bearer("k")
    attempts = [
        (400, key | {"Host": "other.example"}, ""),
        (403, key | {"Origin": "http://other.example"}, ""),
        (413, key | {"Content-Length": str(MAX_LARGE_BODY_BYTES + 1)}, ""),
        (415, key | {"Content-Encoding": "gzip"}, gzip.compress(b"{}")),
        (400, key, "[" * (MAX_NESTING + 1)),
        *((401, bearer(f"guess {number}"), "") for number in range(MOST_GUESSES)),
        (429, key, ""),
    ]
    for status, headers, body in attempts:
        response = http.post(subpath + path, headers=headers, content=body)
        assert response.status_code == status and SHAPES[path](response.json(), status)


def test_a_long_agent_session_and_a_large_index_get_through():
    schema = {"type": "string"}
    for _ in range(12):
        schema = {"type": "object", "properties": {"a": {"anyOf": [schema, {"type": "null"}]}}}
    call = {"role": "assistant", "content": [{"type": "tool_use", "input": {"path": "a"}}]}
    result = {"role": "user", "content": [{"type": "tool_result", "content": [{"text": 'x = "{"\n' * 100}]}]}
    picture = {"role": "user", "content": [{"type": "image", "source": {"data": "A" * 2**20}}]}
    session = {"tools": [{"input_schema": schema}] * 500, "messages": [call, result] * 3000 + [picture] * 5}
    index = {"input": ["\u6f6e" * 1000] * 1000}
    for body, paths in (
        (session, ("/v1/messages", "/v1/messages/count_tokens", "/v1/responses", "/v1/chat/completions")),
        (index, ("/v1/embeddings", "/api/embed", "/v1/rerank", "/api/chat")),
    ):
        assert len(text := json.dumps(body)) > MAX_BODY_BYTES
        for path in paths:
            assert client(echo).post(path, content=text).json() == [path, len(text)]


def test_a_large_body_may_be_large_only_in_its_strings():
    response = client(echo).post("/v1/embeddings", content="[" + "7," * (MAX_BODY_BYTES // 2) + "7]")
    assert response.status_code == 400 and "outside its strings" in response.text


@pytest.mark.parametrize(
    "path",
    ["/v1/chat/completions", "/v1/messages", "/v1/messages/count_tokens", "/v1/responses", "/api/chat"],
)
def test_a_prompt_too_long_to_tokenize_never_reaches_the_engine(path, tmp_path):
    messages = [{"role": "user", "content": "a" * (MAX_PROMPT_CHARACTERS // 2)}] * 2
    body = {"model": "m", "max_tokens": 1, "input" if "responses" in path else "messages": messages}
    response = TestClient(app_of(EngineClient(), tmp_path)).post(path, json=body)
    assert response.status_code == 413 and "5000000 characters" in response.text


def test_a_passage_too_long_to_tokenize_is_refused():
    long = "a" * (MAX_CHARACTERS + 1)
    assert EmbedRequest(texts=[long[1:]] * 2).size > 2 * MAX_CHARACTERS
    with pytest.raises(RequestError, match="input has a text of over 5,000,000"):
        EmbedRequest(texts=["a", long])
    with pytest.raises(RequestError, match="query has a text of over"):
        RerankRequest(query=long, documents=["a"])


def test_an_agent_may_bring_the_tools_of_many_servers(tmp_path):
    tools = [{"type": "function", "function": {"name": f"mcp__tool_{number}"}} for number in range(1024)]
    http = TestClient(app_of(engine := Recording(), tmp_path))
    assert http.post("/v1/chat/completions", json={"messages": MESSAGES, "tools": tools}).status_code == 200
    assert len(engine.request.prompt.tools) == 1024


@pytest.mark.parametrize("prefix", ["/a/llm", ""], ids=["passed on", "stripped"])
def test_under_a_subpath_routes_answer_and_redirects_stay_under_it(app, prefix):
    http = client(app, subpath="/a/llm", api_key="k")
    http.follow_redirects = False
    assert http.get(f"{prefix}/health").status_code == 503
    assert http.get(f"{prefix}/metrics").status_code == 401
    assert http.get(f"{prefix}/", headers=HTML).headers["Location"] == "/a/llm/login"
    signed_in = http.post(f"{prefix}/login", data={"key": "k"})
    assert signed_in.headers["Location"] == "/a/llm/" and "Path=/a/llm;" in signed_in.headers["Set-Cookie"]
    assert http.get("/a/llm/ui/status").json() == ["/ui/status", 0]
    assert http.get("/a/llm/logout").headers["Location"] == "/a/llm/" and not http.cookies

    http.headers.update(bearer("k"))
    assert http.get(f"{prefix}/metrics/?a=1").headers["Location"] == "/a/llm/metrics?a=1"
    assert http.get(f"{prefix}/openapi.json").json()["servers"] == [{"url": "/a/llm"}]
    assert http.get("/a/llm?__theme=dark").headers["Location"] == "/a/llm/?__theme=dark"
    assert http.get("/a/llm2/metrics").json() == ["/a/llm2/metrics", 0]
