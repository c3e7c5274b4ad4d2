"""Large bodies and replies are handled in pieces, and never in one go on the event loop."""

import asyncio
import json
import threading
from array import array

import pytest
from fastapi.testclient import TestClient
from hypothesis import given, settings
from hypothesis import strategies as st

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.modules.api import json_pieces, limits
from halfbyte.modules.api.fields import GenerationFields
from halfbyte.modules.engine.errors import RequestError
from halfbyte.modules.engine.events import Delta, Finished, ScoredToken, Started, Timings
from halfbyte.modules.engine.process.client import EngineClient
from halfbyte.modules.engine.prompt.prepare import Prompt
from tests.api.conftest import app_of

VALUES = st.recursive(
    st.none() | st.integers() | st.text('a"\\[{é', max_size=6),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text('"]\\', max_size=2), inner, max_size=3)
    ),
)
MESSAGES = [{"role": "user", "content": "Hi"}]


def depth_of(value):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else None
    return 0 if inner is None else 1 + max(map(depth_of, inner), default=0)


class Recording(EngineClient):
    async def generate_many(self, request, stop, model):
        self.request, self.loop_thread = request, threading.current_thread()
        for index in range(request.choices):
            yield index, Started("tiny", 1, 0)
        for index in range(request.choices):
            for offset in range(50):
                yield index, Delta("a", (ScoredToken(1, b"a", -1.0, (), offset),))
            yield index, Finished("stop", Timings(0, 1, 1, 1, 1, 1))

    async def render(self, request):
        self.loop_thread = threading.current_thread()
        return Prompt([1], "a")

    async def tokenize(self, text):
        return array("i", range(len(text)))


@settings(max_examples=60, deadline=None, derandomize=True)
@given(VALUES, st.integers(1, 9))
def test_nesting_is_counted_alike_wherever_the_slices_fall(value, slice_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "SLICE_BYTES", slice_bytes)
        patch.setattr(limits, "MAX_NESTING", depth_of(value))
        asyncio.run(limits.check_structure(json.dumps(value).encode()))
        with pytest.raises(RequestError, match="nests deeper"):
            asyncio.run(limits.check_structure(json.dumps([value]).encode()))


def test_too_many_parts_are_refused():
    asyncio.run(limits.check_structure(json.dumps([[]] * (limits.MAX_CONTAINERS - 1)).encode()))
    with pytest.raises(RequestError, match="over 100000 objects and lists"):
        asyncio.run(limits.check_structure(json.dumps([{}] * limits.MAX_CONTAINERS).encode()))


@pytest.mark.parametrize(
    ("kind", "body", "refusal"),
    [
        ("application/json", b'"%s"' % (b"[1," * 2**20), None),
        ("application/octet-stream", b"1," * 2**23 + b"1", None),
        ("application/json", b'"%s"' % (b"a" * 2**24), "over the limit of 16777216 bytes"),
        ("Application/LD+JSON", b"[%s1]" % (b"1," * 2**18), "over 524288 bytes outside its strings"),
    ],
    ids=["text", "file", "long text", "numbers"],
)
def test_the_page_sends_long_texts_and_files_but_little_other_json(kind, body, refusal):
    scope = {
        "type": "http",
        "headers": [(b"content-type", kind.encode()), (b"content-length", b"%d" % len(body))],
    }

    async def receive():
        return {"type": "http.request", "body": body}

    async def passed_on():
        return (await (await limits.checked_page_body(scope, receive))())["body"]

    if refusal:
        with pytest.raises(HalfbyteError, match=refusal):
            asyncio.run(passed_on())
    else:
        assert asyncio.run(passed_on()) == body


@settings(max_examples=60, deadline=None, derandomize=True)
@given(VALUES)
def test_pieces_join_to_the_same_json(value):
    assert json_pieces.pieces_response(value).body == json.dumps(value).encode()


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/v1/completions", {"prompt": "Hi"}),
        ("/v1/chat/completions", {"messages": MESSAGES}),
        ("/v1/internal/chat-prompt", {"messages": MESSAGES}),
        ("/v1/internal/logits", {"prompt": "Hi"}),
        ("/api/v1/generate", {"prompt": "Hi"}),
        ("/run/textgen", {"data": ['["Hi", {}]']}),
    ],
)
def test_a_body_becomes_a_request_off_the_event_loop(tmp_path, monkeypatch, route, body):
    threads, engine, real = [], Recording(), GenerationFields.to_request

    def to_request(*arguments, **more):
        threads.append(threading.current_thread())
        return real(*arguments, **more)

    monkeypatch.setattr(GenerationFields, "to_request", to_request)
    assert TestClient(app_of(engine, tmp_path)).post(route, json=body).status_code == 200
    assert len(threads) == 1 and threads != [engine.loop_thread]


def test_many_choices_are_one_request_and_their_reply_comes_in_chunks(tmp_path):
    engine = Recording()
    body = {"prompt": ["a", "b"], "n": 64, "logprobs": 0, "seed": 3}
    response = TestClient(app_of(engine, tmp_path)).post("/v1/completions", json=body)
    assert (engine.request.prompts, engine.request.n) == (("a", "b"), 64)
    assert "content-length" not in response.headers
    offsets = [choice["logprobs"]["text_offset"] for choice in response.json()["choices"]]
    assert offsets == [list(range(50))] * 128


def test_many_tokens_come_whole(tmp_path):
    response = TestClient(app_of(Recording(), tmp_path)).post(
        "/v1/internal/encode", json={"text": "a" * 70000}
    )
    assert response.json() == {"length": 70000, "tokens": list(range(70000))}
