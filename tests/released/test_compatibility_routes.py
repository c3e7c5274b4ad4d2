"""The routes and spellings of docs/compatibility.md. Loading and unloading are in test_model_routes.py."""

import json

import httpx
import pytest
from websockets.sync.client import connect

from tests.released.clients import ADMIN, USER, assert_error, event_data, get, post
from tests.released.release import assert_holds
from tests.server_process import PATIENCE_SECONDS

REPLY = " Good **day** to you."
HELLO = [{"role": "user", "content": "hello"}]
# Other spellings of one field, and a value that the field refuses.
SPELLINGS = {
    "max_new_tokens n_predict num_predict max_length": "many",
    "min_length": "many",
    "stopping_strings stop_sequence": ["x"] * 257,
    "rep_pen repeat_penalty rep_pen_range repeat_last_n": "high",
    "presence_pen frequency_pen typical": "high",
    "num_ctx max_context_length": "many",
    "sampler_seed n_probs": "many",
    "grammar_string": "root ::= (",
    "banned_tokens": [99999],
}
WITHOUT_EFFECT = {
    **dict.fromkeys(("tfs", "top_a", "top_n_sigma", "epsilon_cutoff", "eta_cutoff", "smoothing_factor"), 0.5),
    **dict.fromkeys(("adaptive_target", "skew", "rep_pen_slope", "penalty_alpha", "length_penalty"), 0.5),
    **dict.fromkeys(("mirostat_mode", "min_keep", "encoder_repetition_penalty", "guidance_scale"), 2),
    **dict.fromkeys(("num_beams", "max_tokens_second"), 2),
    **dict.fromkeys(("dynamic_temperature", "early_stopping", "auto_max_new_tokens"), True),
    **dict.fromkeys(("negative_prompt", "instruction_template"), "text"),
    "sampler_priority": ["top_p", "top_k", "temperature"],
    "banned_strings": ["text"],
}


def chat_prompt(server, headers=None, messages=HELLO, **fields):
    return post(server, "/v1/internal/chat-prompt", headers, messages=messages, **fields)["prompt"]


def socket_to(port, path):
    return connect(f"ws://127.0.0.1:{port}{path}", additional_headers=USER, proxy=None)


def exchange(socket, **body):
    socket.send(json.dumps(body))
    events = []
    while not events or events[-1]["event"] != "stream_end":
        events.append(json.loads(socket.recv(PATIENCE_SECONDS)))
    return events


def test_model_info_and_list(server):
    expected = {"model_name": "scripted", "lora_names": [], "loader": "halfbyte"}
    assert_holds(get(server, "/v1/internal/model/info"), expected)
    names = server.http.get("/v1/internal/model/list", headers=ADMIN).json()["model_names"]
    assert names == post(server, "/api/v1/model", action="list")["result"] == ["broken", "scripted"]
    assert get(server, "/api/v1/model") == {"result": "scripted"}
    assert post(server, "/api/v1/model", action="info")["result"]["model_name"] == "scripted"


def test_tokens(stored_server):
    text = "Hello, 世界"
    encoded = post(stored_server, "/v1/internal/encode", text=text)
    length = len(encoded["tokens"])
    assert (encoded["tokens"][0], encoded["length"]) == (1, length)  # the BOS counts
    assert post(stored_server, "/v1/internal/token-count", text=text)["length"] == length
    assert post(stored_server, "/api/v1/token-count", prompt=text) == {"results": [{"tokens": length}]}
    assert post(stored_server, "/v1/internal/decode", tokens=encoded["tokens"])["text"] == text


def test_logits(server):
    best = post(server, "/v1/internal/logits", prompt="hello", top_logits=3)
    assert len(best) == 3
    assert list(best.values()) == sorted(best.values(), reverse=True)
    assert next(iter(best.items())) == (" Good", pytest.approx(1, abs=0.01))


@pytest.mark.parametrize("mode", ["instruct", "chat-instruct"])
def test_chat_prompt_by_template(server, mode):
    assert chat_prompt(server, mode=mode) == "hello"


def test_chat_prompt_by_given_template(server):
    assert chat_prompt(server, ADMIN, instruction_template_str="[{{ messages[0].content }}]") == "[hello]"


@pytest.mark.parametrize(("user", "assistant"), [("name1", "name2"), ("user_name", "bot_name")])
def test_chat_prompt_by_speakers(server, user, assistant):
    texts = {"context": "A context.", "greeting": "A greeting.", "user_bio": "A life."}
    prompt = chat_prompt(server, mode="chat", **{user: "Ann", assistant: "Bob"}, **texts)
    assert all(text in prompt for text in texts.values())
    assert prompt.endswith("Ann: hello\nBob:")


@pytest.mark.parametrize("field", ["continue_", "continue_final_message"])
def test_continuing_a_reply(server, field):
    messages = [*HELLO, {"role": "assistant", "content": "Good"}]
    assert chat_prompt(server, messages=messages, mode="chat", **{field: True}).endswith(": Good")


@pytest.mark.parametrize("fields", SPELLINGS)
def test_other_spellings_are_read(server, fields):
    for field in fields.split():
        body = {"prompt": "hello", field: SPELLINGS[fields]}
        assert server.http.post("/v1/completions", json=body).status_code == 400, field


def test_fields_without_effect_are_named(server):
    samplers = {"temperature": 0.5, "top_k": 5, "top_p": 0.9}  # so that their order would matter
    reply = post(server, "/v1/completions", prompt="hello", **samplers, **WITHOUT_EFFECT)
    warnings = " ".join(reply["warnings"])
    assert [field for field in WITHOUT_EFFECT if field not in warnings] == []


def test_generate(server):
    assert post(server, "/api/v1/generate", prompt="hello") == {"results": [{"text": REPLY}]}
    assert post(server, "/api/v1/generate", prompt="forever") == {"results": [{"text": " forever" * 200}]}


def test_api_has_a_port_of_its_own(server):
    url = f"http://127.0.0.1:{server.api_port}/api/v1/model"
    assert httpx.get(url, headers=USER, trust_env=False).json() == {"result": "scripted"}


@pytest.mark.parametrize("port", ["port", "streaming_port"])
def test_websocket(server, port):
    with socket_to(getattr(server, port), "/api/v1/stream") as socket:
        assert exchange(socket, prompt="hello", temperature=-1)[-1]["error"]["message"]
        *pieces, end = exchange(socket, prompt="hello")
    assert [(each["event"], each["message_num"]) for each in pieces] == [
        ("text_stream", number) for number in range(len(pieces))
    ]
    assert "".join(each["text"] for each in pieces) == REPLY
    assert "error" not in end


@pytest.mark.parametrize(
    "data",
    [
        ["hello", 2, False, 1, 1, 1, 1, 0, 0, 0, 1, 0, 1, False],
        ["hello", 2, False, 1, 1, 1, 1, 1, 0, 0, 0, 1, 0, 1, False],
        ["hello", 2, False, 1, 1, 1, 1, 1, 0, 0, 0, 1, 0, 1, False, -1],
        [json.dumps(["hello", {"max_new_tokens": 2}])],
    ],
    ids=len,
)
def test_run_textgen(server, data):
    text, markdown, html = post(server, "/run/textgen", data=data)["data"]
    assert text == markdown == "hello Good **day**"
    assert text in html


def test_old_chat_routes_point_to_chat_completions(server):
    response = server.http.post("/api/v1/chat", json={})
    assert_error(response, 410)
    assert "/v1/chat/completions" in response.text
    with socket_to(server.port, "/api/v1/chat-stream") as socket:
        assert "/v1/chat/completions" in exchange(socket, user_input="hello")[-1]["error"]["message"]


@pytest.mark.parametrize(
    ("path", "answer"),
    [("/v1/internal/stop-generation", "OK"), ("/api/v1/stop-stream", {"results": "success"})],
)
def test_stop_route_ends_a_generation(server, path, answer):
    body = {"prompt": "forever", "max_tokens": 30000, "stream": True}
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        events = event_data(response.iter_lines())
        next(events)
        assert post(server, path) == answer
        *_, last, done = events
    assert done == "[DONE]"
    assert json.loads(last)["choices"][0]["finish_reason"] == "stop"
