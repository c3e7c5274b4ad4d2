"""The routes of docs/api.md, with the fields of docs/sampling.md."""

import json

import pytest

from tests.released.clients import get, post, stream
from tests.released.release import assert_holds

REPLY = "Good **day** to you."
HELLO = [{"role": "user", "content": "hello"}]
ROUTES = {"/v1/completions": {"prompt": "hello"}, "/v1/chat/completions": {"messages": HELLO}}
USAGE = {"prompt_tokens": 1, "completion_tokens": 5, "total_tokens": 6}
TIMINGS = {
    *("cache_n", "prompt_n", "prompt_ms", "prompt_per_second"),
    *("predicted_n", "predicted_ms", "predicted_per_second"),
}
# Each field, with a value that it takes and one that it refuses. Only a field that is read can refuse.
SAMPLING = {
    "max_tokens": (3, -5),
    "n": (2, 129),
    "truncation_length": (64, "many"),
    "logit_bias": ({"3": 1.5}, {"99999": 1}),
    "custom_token_bans": ("20,21", [99999]),
    "min_tokens": (2, "many"),
    "ban_eos_token": (True, "maybe"),
    "repetition_penalty": (1.1, -1),
    "presence_penalty": (0.5, "high"),
    "frequency_penalty": (0.5, "high"),
    "repetition_penalty_range": (-1, "many"),
    "no_repeat_ngram_size": (3, "many"),
    "dry_multiplier": (0.8, "high"),
    "dry_base": (1.75, "high"),
    "dry_allowed_length": (2, "many"),
    "dry_sequence_breakers": (["\n", ":"], ["x"] * 257),
    "dry_penalty_last_n": (-1, "many"),
    "temperature": (0.7, -1),
    "do_sample": (False, "maybe"),
    "top_k": (-1, "many"),
    "top_p": (0.9, 2),
    "min_p": (0.05, 2),
    "typical_p": (0.9, 2),
    "xtc_probability": (0.5, 2),
    "xtc_threshold": (0.1, "high"),
    "temperature_last": (True, "maybe"),
    "preset": ("Deterministic", ["a list"]),
    "seed": (-1, "random"),
    "stop": (["to"], ["x"] * 257),
    "stop_token_ids": ([3], [99999]),
    "ignore_eos": (True, "maybe"),
    "skip_special_tokens": (False, "maybe"),
}
METRICS = [
    *("prompt_tokens_total", "generated_tokens_total", "prefix_hit_tokens_total"),
    *("time_to_first_token_seconds_bucket", "requests_running", "queue_length", "requests_total"),
    *("kv_pages_used", "kv_pages", "preemptions_total", "worker_crashes_total", "model_loaded"),
]
ANSWER = {
    "type": "object",
    "properties": {"answer": {"enum": ["yes"]}},
    "required": ["answer"],
    "additionalProperties": False,
}


def test_completion(server):
    reply = post(server, "/v1/completions", model="any", prompt="hello", temperature=0, unknown_field=1)
    choice = {"index": 0, "text": f" {REPLY}", "finish_reason": "stop"}
    assert_holds(
        reply, {"object": "text_completion", "model": "scripted", "choices": [choice], "usage": USAGE}
    )
    assert reply.keys() >= {"id", "created"}
    assert reply["timings"].keys() >= TIMINGS
    assert not reply.get("warnings")


def test_chat_completion(server):
    reply = post(server, "/v1/chat/completions", model="any", messages=HELLO, temperature=0)
    choice = {"index": 0, "message": {"role": "assistant", "content": REPLY}, "finish_reason": "stop"}
    assert_holds(
        reply, {"object": "chat.completion", "model": "scripted", "choices": [choice], "usage": USAGE}
    )
    assert reply.keys() >= {"id", "created"}
    assert reply["timings"].keys() >= TIMINGS


def test_completion_stream(server):
    chunks = stream(server, "/v1/completions", prompt="hello", temperature=0)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == f" {REPLY}"
    assert chunks[-1]["choices"][0]["finish_reason"] == "stop"
    assert chunks[-1]["timings"].keys() >= TIMINGS


def test_chat_stream_with_usage(server):
    body = {"messages": HELLO, "temperature": 0, "stream_options": {"include_usage": True}}
    *chunks, last = stream(server, "/v1/chat/completions", **body)
    assert "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks) == REPLY
    assert chunks[0]["choices"][0]["delta"]["role"] == "assistant"
    assert chunks[-1]["choices"][0]["finish_reason"] == "stop"
    assert_holds(last, {"object": "chat.completion.chunk", "choices": [], "usage": USAGE})
    assert last["timings"].keys() >= TIMINGS


def test_completion_stops_at_16_tokens(server):
    reply = post(server, "/v1/completions", prompt="forever")
    assert_holds(reply, {"choices": [{"finish_reason": "length"}], "usage": {"completion_tokens": 16}})


def test_several_prompts_of_token_ids(server):
    reply = post(server, "/v1/completions", prompt=[[0], [0, 0]], n=2, stop="to", add_bos_token=False)
    assert [choice["text"] for choice in reply["choices"]] == [" Good **day** "] * 4
    assert reply["usage"]["prompt_tokens"] == 3


def test_chat_roles_parts_and_log_probabilities(server):
    messages = [
        {"role": role, "content": "to"} for role in ("system", "developer", "user", "assistant", "tool")
    ]
    messages.append({"role": "user", "content": [{"type": "text", "text": "hello"}]})
    fields = {"logprobs": True, "top_logprobs": 2, "max_completion_tokens": 3, "enable_thinking": False}
    tokens = post(server, "/v1/chat/completions", messages=messages, **fields)["choices"][0]["logprobs"]
    assert [token["token"].strip() for token in tokens["content"]] == REPLY.split()[:3]
    assert all(token["logprob"] <= 0 and len(token["top_logprobs"]) == 2 for token in tokens["content"])


@pytest.mark.parametrize("field", SAMPLING)
def test_sampling_field(server, field):
    good, bad = SAMPLING[field]
    for path, body in ROUTES.items():
        assert not post(server, path, **{**body, "max_tokens": 3, field: good}).get("warnings")
        assert server.http.post(path, json={**body, "max_tokens": 3, field: bad}).status_code == 400


@pytest.mark.parametrize(
    ("path", "field", "value"),
    [
        ("/v1/completions", "best_of", 2),
        ("/v1/completions", "suffix", "end"),
        ("/v1/chat/completions", "functions", [{"name": "answer"}]),
        ("/v1/chat/completions", "modalities", ["audio"]),
        ("/v1/chat/completions", "reasoning_effort", "high"),
    ],
)
def test_field_without_effect_is_named(server, path, field, value):
    assert field in " ".join(post(server, path, **ROUTES[path], **{field: value})["warnings"])


def test_truncation_is_named(server):
    reply = post(server, "/v1/completions", prompt="to " * 100 + "hello", truncation_length=32)
    assert reply["usage"]["total_tokens"] <= 32
    assert reply["warnings"]


@pytest.mark.parametrize(
    "constraint",
    [
        {"json_schema": ANSWER},
        {"response_format": {"type": "json_schema", "json_schema": {"schema": ANSWER}}},
        {"grammar": r'root ::= "{\"answer\": \"yes\"}"'},
    ],
)
def test_constrained_reply(stored_server, constraint):
    reply = post(
        stored_server, "/v1/completions", prompt="Hello", max_tokens=100, temperature=0, **constraint
    )
    assert json.loads(reply["choices"][0]["text"]) == {"answer": "yes"}


def test_json_object(stored_server):
    body = {"prompt": "Hello", "max_tokens": 4, "temperature": 0, "response_format": {"type": "json_object"}}
    assert post(stored_server, "/v1/completions", **body)["choices"][0]["text"].lstrip().startswith("{")


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "answer"}}])
def test_forced_tool_call(stored_server, choice):
    tools = [{"type": "function", "function": {"name": "answer", "parameters": ANSWER}}]
    body = {"messages": HELLO, "tools": tools, "tool_choice": choice, "temperature": 0}
    (reply,) = post(stored_server, "/v1/chat/completions", **body)["choices"]
    (call,) = reply["message"]["tool_calls"]
    assert reply["finish_reason"] == "tool_calls"
    assert call["id"]
    assert_holds(call, {"type": "function", "function": {"name": "answer"}})
    assert json.loads(call["function"]["arguments"]) == {"answer": "yes"}


@pytest.mark.parametrize("choice", ["auto", "none"])
def test_tools_that_are_not_called(server, choice):
    tools = [{"type": "function", "function": {"name": "answer", "parameters": ANSWER}}]
    body = {"messages": HELLO, "tools": tools, "tool_choice": choice, "parallel_tool_calls": False}
    assert post(server, "/v1/chat/completions", **body)["choices"][0]["message"]["content"] == REPLY


def test_models(server):
    models = [{"id": name, "object": "model"} for name in ("scripted", "broken")]
    assert_holds(get(server, "/v1/models"), {"object": "list", "data": models})
    assert_holds(get(server, "/v1/models/broken"), models[1])


def test_metrics(server):
    post(server, "/v1/completions", prompt="hello")
    lines = server.http.get("/metrics").text.splitlines()
    names = {line.split()[0].partition("{")[0] for line in lines}
    assert names >= {f"halfbyte_{name}" for name in METRICS}
    assert server.metric('requests_total{reason="stop"}') >= 1
    assert server.metric("model_loaded") == 1


def test_schema(server):
    assert "/openapi.json" in server.http.get("/docs").text
    assert get(server, "/openapi.json")["paths"].keys() >= ROUTES.keys()
