"""Loading through the API, on a real server with both keys."""

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.api.conftest import API_KEY, bearer

pytestmark = pytest.mark.slow

LOAD = "/v1/internal/model/load"


def answerer(server, name=None, **options):
    response = server.http.post(
        "/v1/completions", json={"prompt": "Hi", "max_tokens": 1, "model": name}, **options
    )
    return response.json().get("model", response.status_code)


def test_loading_takes_the_admin_key_on_every_route(keyed_server):
    http, key = keyed_server.http, {"headers": bearer(API_KEY)}
    template = {"messages": [{"role": "user", "content": ""}], "instruction_template_str": "a"}
    for route, body in [
        (LOAD, {"model_name": "second"}),
        ("/v1/internal/model/unload", {}),
        ("/api/v1/model", {"action": "load", "model_name": "second"}),
        ("/api/v1/model", {"action": "unload"}),
        ("/v1/chat/completions", template),
    ]:
        assert http.post(route, json=body, **key).status_code == 403
    assert [answerer(keyed_server, name, **key) for name in ("second", "first", None)] == [
        403,
        "first",
        "first",
    ]


def test_the_websocket_takes_the_key(keyed_server):
    url = f"ws://127.0.0.1:{keyed_server.port}/api/v1/stream"
    with pytest.raises(InvalidStatus, match="403"):
        connect(url, proxy=None)
    with connect(url, proxy=None, additional_headers=bearer(API_KEY)) as socket:
        socket.send('{"prompt": "Hi", "max_new_tokens": 0}')
        assert socket.recv() == '{"event": "stream_end", "message_num": 0}'


def test_a_request_can_name_only_models_under_the_model_folder(keyed_server, tmp_path_factory):
    outside = next(tmp_path_factory.getbasetemp().glob("keyed*/outside"))
    for name in (str(outside), "../outside", "second/../../outside", ".", "a\0b", "second/"):
        assert answerer(keyed_server, name) == "first"
        response = keyed_server.http.post(LOAD, json={"model_name": name})
        assert response.status_code == 404 and "broken, first, second" in response.json()["detail"]


def test_naming_failing_unloading_and_loading(keyed_server):
    server, http = keyed_server, keyed_server.http

    def legacy(**body):
        return http.post("/api/v1/model", json=body).json()

    (first,) = server.children()
    assert answerer(server, "second") == "second" and not first.is_running()
    assert [model["id"] for model in http.get("/v1/models").json()["data"]] == ["second", "broken", "first"]
    assert legacy(action="list")["result"] == http.get("/v1/internal/model/list").json()["model_names"]

    assert "model.safetensors" in legacy(action="load", model_name="broken")["error"]["message"]
    assert answerer(server) == "second" and legacy() == http.get("/api/v1/model").json() == {
        "result": "second"
    }

    assert legacy(action="unload")["result"]["model_name"] is None and not server.children()
    assert (answerer(server), http.get("/v1/internal/model/info").json()["model_name"]) == (503, "None")

    arguments = {"wbits": 4, "groupsize": "None", "model_dir": "..", "load_in_8bit": False}
    body = {"model_name": "first", "args": arguments, "instruction_template_str": "{{ messages | length }}"}
    assert http.post(LOAD, json=body).json() == "OK" and "'model_dir' is not supported" in server.log
    result = legacy(action="info")["result"]
    assert (result["shared.args"]["wbits"], result["shared.settings"]) == (4, {"truncation_length": 128})
    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    assert http.post("/v1/internal/chat-prompt", json=chat).json() == {"prompt": "1"}


def test_a_worker_killed_in_mid_stream_is_an_error_event_and_service_returns(keyed_server):
    (worker,) = keyed_server.children()
    body = {"prompt": "Hi", "n": 128, "max_tokens": None, "ignore_eos": True, "stream": True}
    with keyed_server.http.stream("POST", "/v1/completions", json=body) as stream:
        worker.kill()
        assert "was killed" in stream.read().decode().split("data: ")[-2]
    assert answerer(keyed_server) == "first" and keyed_server.metric("worker_crashes_total") == 1
