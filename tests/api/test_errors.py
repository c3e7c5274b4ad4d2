import contextlib
import json

import openai
import pytest
from fastapi.testclient import TestClient

from halfbyte.modules.api.guard import IS_ADMIN
from halfbyte.modules.api.limits import MAX_BODY_BYTES, MAX_NESTING
from halfbyte.modules.engine.errors import EngineUnavailable
from halfbyte.modules.engine.events import Delta, Finished, Started, Timings
from halfbyte.modules.engine.process.client import EngineClient
from tests.api.conftest import CONTEXT, app_of

pytestmark = pytest.mark.filterwarnings("ignore:deprecated$")  # openai, of client.completions

JSON = {"Content-Type": "application/json"}
ROUTES = {
    "/v1/completions": {"prompt": "Hi", "max_tokens": 1},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1},
}


def post(server, route, fields):
    return server.http.post(route, content=json.dumps(ROUTES[route] | fields), headers=JSON)


def refusal(response):
    assert response.status_code == 400, response.text
    error = response.json()["error"]
    assert error["type"] == "invalid_request_error"
    return error


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("temperature", -1),
        ("temperature", float("nan")),
        ("temperature", float("inf")),
        ("temperature", "hot"),
        ("top_p", 1.5),
        ("top_k", -2),
        ("repetition_penalty", 0),
        ("max_tokens", -1),
        ("seed", 1.5),
        ("stop", [1]),
        ("stop", "\ud800"),
        ("stop", ["a"] * 257),
        ("stop", "a" * 1025),
        ("n", 0),
        ("n", 129),
        ("min_p", "nan"),
        ("tfs", float("nan")),
        ("logit_bias", {"384": 1}),
        ("logit_bias", {"-1": 1}),
        ("logit_bias", {"5": float("nan")}),
        ("stop_token_ids", [2**70]),
        ("custom_token_bans", "1,x"),
        ("dry_sequence_breakers", "[1"),
        ("truncation_length", -5),
        ("preset", "../absent"),
        ("grammar", "root ::= ("),
        ("json_schema", {"type": "nonsense"}),
        ("response_format", {"type": "json_schema"}),
        ("response_format", {"type": "json_schema", "json_schema": {"schema": {"$ref": "#/absent"}}}),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_a_bad_field_is_named(server, route, name, value):
    error = refusal(post(server, route, {name: value}))
    assert error["param"] == name and name in error["message"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "prompt",
    [None, [], [[]], [384], [-1], [1.5], [True], [1, "a"], [[5], [384]], [[5]] * 129, "\udc00"],
    ids=lambda p: ascii(p)[:20],
)
def test_a_bad_prompt_is_refused_before_any_stream_starts(server, prompt, stream):
    assert refusal(post(server, "/v1/completions", {"prompt": prompt, "stream": stream}))["param"] == "prompt"


@pytest.mark.parametrize(
    ("messages", "words"),
    [
        ([], "empty"),
        ("Hi", "list"),
        ([{"role": "robot", "content": "4"}], "messages.0.role"),
        ([{"role": "user"}], "no content"),
        ([{"role": "user", "content": "\ud800"}], "surrogate"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}], "no PNG"),
        ([{"role": "assistant", "content": "", "tool_calls": [{}]}], "tool_calls"),
    ],
)
def test_bad_messages_are_explained(server, messages, words):
    assert words in refusal(post(server, "/v1/chat/completions", {"messages": messages}))["message"]


@pytest.mark.parametrize(
    ("content", "headers", "words"),
    [
        (b"{", JSON, "not valid JSON"),
        (b"[]", JSON, "JSON object"),
        (b"", JSON, "JSON object"),
        (b"\xff\xfe\xfd", JSON, "body"),
        ('{"prompt": "Hi"}'.encode("utf-16"), JSON, "UTF-8"),
        pytest.param(b"[" * 100000, JSON, "nests deeper", id="deep"),
    ],
)
def test_a_malformed_body_is_explained(server, content, headers, words):
    assert words in refusal(server.http.post("/v1/completions", content=content, headers=headers))["message"]


@pytest.mark.parametrize("route", ROUTES)
def test_nulls_neutral_values_and_unknown_fields_pass(server, route):
    fields = {"n": 1, "frequency_penalty": 0.0, "logit_bias": None, "temperature": None, "user": "me"}
    assert post(server, route, fields | {"top_k": -1, "seed": -1, "stop": [""]}).status_code == 200


def test_a_prompt_over_the_context_gives_both_counts(client):
    with pytest.raises(openai.BadRequestError, match=rf"{CONTEXT + 5} tokens.* {CONTEXT}") as error:
        client.completions.create(model="tiny", prompt=[5] * (CONTEXT + 5))
    assert error.value.code == "context_length_exceeded"


def test_a_prompt_is_cut_only_on_request_and_the_client_is_told(server):
    body = {"prompt": list(range(5, 105)), "max_tokens": 10, "temperature": 0, "ignore_eos": True}
    cut = post(server, "/v1/completions", body | {"truncation_length": 50}).json()
    newest = post(server, "/v1/completions", body | {"prompt": body["prompt"][-40:]}).json()
    assert cut["choices"] == newest["choices"] and "first 60 tokens" in cut["warnings"][0]

    turns = [{"role": role, "content": "Hello " * 9} for role in ["user", "assistant"] * 9 + ["user"]]
    reply = post(server, "/v1/chat/completions", {"messages": turns, "truncation_length": 100}).json()
    assert reply["usage"]["prompt_tokens"] < 100 and "old messages" in reply["warnings"][0]


def test_banning_every_token_is_the_callers_mistake(server):
    response = post(server, "/v1/completions", {"custom_token_bans": list(range(384))})
    assert "no token" in refusal(response)["message"]


@pytest.mark.parametrize("depth", [MAX_NESTING, MAX_NESTING + 1])
def test_nesting_is_counted_outside_strings_alone(server, depth):
    extra = json.loads("[" * (depth - 1) + "]" * (depth - 1))
    response = post(server, "/v1/completions", {"prompt": '\\"' + "[" * 99 + "\\", "extra": extra})
    assert response.status_code == (200 if depth == MAX_NESTING else 400)


@pytest.mark.parametrize("stated", [False, True])
def test_a_large_body_is_a_413(server, stated):
    body = b" " * (MAX_BODY_BYTES + 1)
    assert server.http.post("/v1/completions", content=body if stated else iter([body])).status_code == 413


@pytest.mark.slow
def test_a_full_queue_is_a_429_until_it_empties(server):
    body = {"prompt": "Hi", "n": 128, "max_tokens": 1000, "ignore_eos": True, "stream": True}
    with contextlib.ExitStack() as streams:
        for _ in range(4):
            assert streams.enter_context(server.http.stream("POST", "/v1/completions", json=body)).is_success
        response = post(server, "/v1/completions", {})
        assert (response.status_code, response.headers["Retry-After"]) == (429, "1")
        assert server.metric("queue_length") >= 448
    server.wait_until(lambda: server.metric("queue_length") == server.metric("kv_pages_used") == 0)
    assert post(server, "/v1/completions", {}).status_code == 200


def test_with_no_model_every_route_says_so(tmp_path):
    http = TestClient(app_of(EngineClient(), tmp_path))
    for response in (http.get("/health"), *(http.post(route, json=body) for route, body in ROUTES.items())):
        assert response.status_code == 503 and "No model" in response.json()["error"]["message"]
    assert http.get("/v1/models").json()["data"] == []


@pytest.mark.parametrize("stream", [False, True])
def test_a_failure_in_mid_reply_reaches_the_client(tmp_path, stream):
    class Dying(EngineClient):
        async def generate_many(self, requests, stop, model):
            yield 0, Started("tiny", 1, 0)
            yield 0, Delta("Hel")
            raise EngineUnavailable("The worker has gone")

    http = TestClient(app_of(Dying(), tmp_path))
    response = http.post("/v1/completions", json={"prompt": "Hi", "stream": stream})
    body = response.text.split("data: ")[-2] if stream else response.text
    assert response.status_code == (200 if stream else 503)
    assert json.loads(body)["error"]["message"] == "The worker has gone"


class Brief(EngineClient):
    """Answers "Hi", and keeps the options of a load."""

    async def load(self, options):
        self.loaded = options

    async def generate_many(self, requests, stop, model):
        yield 0, Started("tiny", 1, 0)
        yield 0, Delta("Hi")
        yield 0, Finished("stop", Timings(0, 1, 1, 1, 1, 1))


@pytest.mark.parametrize("route", ROUTES)
def test_with_include_usage_every_chunk_has_the_field(tmp_path, route):
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    text = TestClient(app_of(Brief(), tmp_path)).post(route, json=ROUTES[route] | streaming).text
    *others, last = (json.loads(chunk)["usage"] for chunk in text.split("data: ")[1:-1])
    assert set(others) == {None} and last["total_tokens"] == 2


def test_a_bad_max_completion_tokens_is_named(tmp_path):
    route = "/v1/chat/completions"
    response = TestClient(app_of(Brief(), tmp_path)).post(
        route, json=ROUTES[route] | {"max_completion_tokens": -1}
    )
    assert refusal(response)["param"] == "max_completion_tokens"


def test_a_loading_argument_that_is_called_ignored_has_no_effect(scripted_model, caplog):
    engine = Brief()
    app = app_of(engine, scripted_model.parent)

    async def as_admin(scope, receive, send):
        await app({**scope, IS_ADMIN: True}, receive, send)

    arguments = {"wbits": 4, "bits": "many", "group_size": [1], "context_size": -1}
    body = {"model_name": scripted_model.name, "args": arguments}
    assert TestClient(as_admin).post("/v1/internal/model/load", json=body).json() == "OK"
    assert "'bits' is not supported" in caplog.text
    assert (engine.loaded.bits, engine.loaded.group_size, engine.loaded.context_size) == (4, None, None)
