"""Loading and unloading, and what the other routes answer meanwhile. Each test leaves the model loaded."""

import json

import pytest

from tests.released.clients import ADMIN, assert_error, event_data, get, post
from tests.released.release import assert_holds

pytestmark = pytest.mark.slow

LOAD = "/v1/internal/model/load"


def test_unknown_model_is_not_loaded(server):
    assert_error(server.http.post(LOAD, json={"model_name": "absent"}, headers=ADMIN), 404, "model_not_found")
    assert post(server, "/api/v1/model", ADMIN, action="load", model_name="absent")["error"]["message"]


def test_routes_of_2023_unload_and_load(server):
    assert post(server, "/api/v1/model", ADMIN, action="unload")["result"]["model_name"] is None
    assert get(server, "/api/v1/model") == {"result": "None"}

    args = {"wbits": 8, "groupsize": 32, "model_type": "llama", "ctx_size": 32000, "threads": 1, "cpu": True}
    loaded = post(server, "/api/v1/model", ADMIN, action="load", model_name="scripted", args=args)["result"]
    expected = {
        "model_name": "scripted",
        "shared.settings": {"truncation_length": 32000},
        "shared.args": {"wbits": 8, "groupsize": 32, "model_type": "llama"},
    }
    assert_holds(loaded, expected)


def test_current_routes_unload_and_load(server):
    body = {"prompt": "forever", "max_tokens": 30000, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        events = event_data(response.iter_lines())
        next(events)
        assert post(server, "/v1/internal/model/unload", ADMIN) == "OK"
        *_, last = (event for event in events if event != "[DONE]")
    assert json.loads(last)["error"].keys() >= {"message", "type", "param", "code"}

    assert_error(server.http.get("/health"), 503, "model_unavailable")
    assert_error(server.http.post("/v1/completions", json={"prompt": "hello"}), 503, "model_unavailable")
    assert get(server, "/v1/internal/health") == {"status": "ok"}
    assert get(server, "/v1/internal/model/info")["model_name"] == "None"
    assert_error(
        server.http.post(LOAD, json={"model_name": "broken"}, headers=ADMIN), 400, "model_load_failed"
    )

    assert post(server, LOAD, ADMIN, model_name="scripted") == "OK"
    assert server.http.get("/health").status_code == 200
