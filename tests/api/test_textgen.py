"""What text-generation-webui's clients send, held to /v1/completions and to transformers."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from websockets.sync.client import connect

from halfbyte.modules.api.fields import ALIASES
from halfbyte.modules.api.openai.bodies import ChatBody, CompletionBody
from halfbyte.modules.api.textgen.legacy import GenerateBody
from halfbyte.modules.engine.errors import RequestError

ENDLESS = {"prompt": "Hi", "max_new_tokens": 8000, "ban_eos_token": True}
USER = [{"role": "user", "content": "Hello"}]


def spelled(value, names):
    return dict.fromkeys(names.split(), value)


SILLY_TAVERN = {
    "prompt": "Hello",
    **spelled(12, "max_tokens max_new_tokens n_predict num_predict"),
    **spelled([f"\nName {index}:" for index in range(9)], "stop stopping_strings"),
    **spelled(1.2, "repetition_penalty rep_pen repeat_penalty"),
    **spelled(2048, "truncation_length num_ctx"),
    **spelled(5, "seed sampler_seed"),
    **spelled(0, "repetition_penalty_range rep_pen_range repeat_last_n mirostat_mode mirostat min_length"),
    **spelled(0, "min_tokens top_k top_a epsilon_cutoff eta_cutoff frequency_penalty presence_penalty skew"),
    **spelled(0, "no_repeat_ngram_size smoothing_factor xtc_probability dry_penalty_last_n penalty_alpha"),
    **spelled(0, "max_tokens_second top_n_sigma nsigma min_keep"),
    **spelled(1, "typical_p typical tfs tfs_z encoder_repetition_penalty smoothing_curve guidance_scale"),
    **spelled(1, "num_beams length_penalty rep_pen_slope"),
    **spelled(True, "temperature_last do_sample add_bos_token skip_special_tokens include_reasoning stream"),
    **spelled(False, "ban_eos_token ignore_eos early_stopping legacy_api"),
    **spelled("", "custom_token_bans grammar_string negative_prompt"),
    **{"temperature": 0.7, "top_p": 0.9, "min_p": 0.05, "mirostat_tau": 5, "mirostat_eta": 0.1},
    **{"xtc_threshold": 0.1, "dry_multiplier": 0.8, "dry_base": 1.75, "dry_allowed_length": 2},
    **{"adaptive_target": -0.01, "adaptive_decay": 0.9, "logprobs": 10, "n_probs": 10, "banned_strings": []},
    "dry_sequence_breakers": r'["\n", ":", "\"", "*"]',
    "sampler_priority": "repetition_penalty\ndry\ntemperature\ntop_k\ntop_p\ntypical_p\ntfs\nmin_p\nxtc",
    "logit_bias": {"7": -5},
    "api_type": "ooba",
    "api_server": "http://127.0.0.1:5000",
}


def post(server, route, **body):
    response = server.http.post(route, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def completed(server, prompt, **settings):
    settings = {"max_tokens": 10, "temperature": 0.5, "repetition_penalty": 1.1, "seed": 1} | settings
    return post(server, "/v1/completions", prompt=prompt, **settings)["choices"][0]["text"]


def websocket(server, route="stream"):
    return connect(f"ws://127.0.0.1:{server.port}/api/v1/{route}", proxy=None)


def events_of(socket):
    while (event := json.loads(socket.recv()))["event"] != "stream_end":
        yield event
    yield event


def test_sillytaverns_whole_session(server):
    info = server.http.get("/v1/internal/model/info").json()
    assert info["model_name"] == "tiny" and info["summary"].startswith("llama, ")
    listed = server.http.get("/v1/models/tiny").json()
    assert (info["context_size"], info["max_context_size"], listed["max_model_len"]) == (8192,) * 3
    assert info["context_note"] == listed["context_note"] == ""
    lines = server.http.post("/v1/completions", json=SILLY_TAVERN).text.split("\n\n")[:-2]
    chunks = [json.loads(line.removeprefix("data: ")) for line in lines]
    assert not any("warnings" in chunk for chunk in chunks)
    assert len(chunks[0]["choices"][0]["logprobs"]["top_logprobs"][0]) >= 10
    same = {
        name: SILLY_TAVERN[name] for name in ("temperature", "top_p", "min_p", "dry_multiplier", "logit_bias")
    }
    expected = completed(
        server, "Hello", max_tokens=12, seed=5, repetition_penalty=1.2, temperature_last=True, **same
    )
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == expected


@pytest.mark.parametrize(
    "field",
    [
        {"tfs": 0.9},
        {"mirostat_mode": 2},
        {"num_beams": "4"},
        {"banned_strings": ["a"]},
        {"sampler_priority": ["min_p", "top_p"]},
    ],
    ids=str,
)
def test_an_unsupported_field_that_is_set_is_named_in_the_reply_and_the_log(server, field):
    for route in ("/v1/completions", "/api/v1/generate"):
        (warning,) = post(server, route, **SILLY_TAVERN | field | {"stream": False})["warnings"]
        assert next(iter(field)) in warning and warning in server.log


@pytest.mark.parametrize(
    ("kind", "fields", "ignored"),
    [
        (CompletionBody, {"reasoning_effort": "low"}, ["reasoning_effort"]),
        (CompletionBody, {"prompt": [1], "suffix": "a"}, ["suffix"]),
        (ChatBody, {"tools": [{"type": "web_search"}]}, ["tools of type web_search"]),
        (ChatBody, {"structured_outputs": {"structural_tag": "{}"}}, ["structured_outputs.structural_tag"]),
        (ChatBody, {"chat_template_kwargs": {"enable_thinking": False}}, []),
        (ChatBody, {"allowed_token_ids": [0], "bad_words": ["a"]}, ["allowed_token_ids", "bad_words"]),
        (ChatBody, {"add_bos_token": False}, ["add_bos_token"]),
        (ChatBody, {"add_bos_token": True, "response_format": {"type": "json_object"}}, []),
        (GenerateBody, {"response_format": {"type": "json_object"}}, ["response_format"]),
    ],
)
def test_a_field_that_this_route_cannot_follow_is_named(kind, fields, ignored):
    assert kind.model_validate({"prompt": "", "messages": USER, **fields}).ignored() == ignored


@pytest.mark.parametrize("field", ["n_predict", "num_predict"])
@pytest.mark.parametrize("more", [{}, {"max_tokens": None}])
def test_minus_one_tokens_are_the_rest_of_the_context(field, more):
    body = CompletionBody.model_validate({"prompt": "", field: -1, **more})
    assert body.to_request("", None).max_tokens is None


@pytest.mark.parametrize(
    ("fields", "kind", "text"),
    [
        ({"response_format": {"type": "json_object", "schema": {"const": 1}}}, "json_schema", '{"const": 1}'),
        ({"response_format": {"type": "json_object", "value": {"const": 1}}}, "json_schema", '{"const": 1}'),
        ({"regex_pattern": "a+"}, "regex", "a+"),
        ({"guided_json": {"const": 1}}, "json_schema", '{"const": 1}'),
        ({"structured_outputs": {"regex": "a+"}}, "regex", "a+"),
        ({"guided_choice": ["a", "b"]}, "grammar", 'start: "a" | "b"'),
    ],
)
def test_other_servers_constraints_are_enforced(fields, kind, text):
    grammar = CompletionBody.model_validate({"prompt": "", **fields}).to_request("", None).grammar
    assert (grammar.kind, grammar.text) == (kind, text)


def test_a_schema_in_the_place_of_its_wrapper_is_refused():
    wanted = {"type": "json_object", "json_schema": {"const": 1}}
    with pytest.raises(RequestError, match=r"json_schema\.schema"):
        CompletionBody.model_validate({"prompt": "", "response_format": wanted}).to_request("", None)


@pytest.mark.parametrize(
    "fields",
    [
        {"enable_thinking": True, "reasoning_budget": 9},
        {"chat_template_kwargs": {"thinking": True}, "thinking_budget": 9},
        {"reasoning": {"effort": "low", "max_tokens": 9}},
        {"thinking": {"type": "enabled", "budget_tokens": 9}},
    ],
)
def test_thinking_is_asked_for_in_each_clients_words(fields):
    chat = ChatBody.model_validate({"messages": USER, **fields}).chat(None)
    assert (chat.thinks, chat.reasoning_budget) == (True, 9)


@pytest.mark.parametrize(("name", "alias"), [(name, alias) for name in ALIASES for alias in ALIASES[name]])
def test_an_alias_counts_only_where_the_main_name_is_absent(name, alias):
    def request(fields):
        return CompletionBody.model_validate({"prompt": "", **fields}).to_request("", None)

    one, other = {"stop": "ab", "grammar": "ab", "custom_token_bans": "12", "typical_p": (0.1, 0.2)}.get(
        name, (2, 3)
    )
    assert request({alias: one}) == request({name: one}) == request({name: one, alias: other}) != request({})


def test_two_generate_calls_at_once_get_their_own_new_text(server):
    def generate(prompt):  # with coerced numbers and no Content-Type
        body = json.dumps({"prompt": prompt, "max_length": "10", "seed": 1.0, "preset": "None"})
        return server.http.post("/api/v1/generate", content=body).json()

    with ThreadPoolExecutor(2) as pool:
        replies = list(pool.map(generate, ["Hello", "The fox"]))
    assert replies == [{"results": [{"text": completed(server, prompt)}]} for prompt in ("Hello", "The fox")]


def test_a_preset_replaces_the_requests_samplers(server):
    greedy = completed(server, "Hi", temperature=0, repetition_penalty=1)
    assert completed(server, "Hi", temperature=9, repetition_penalty=0.2, preset="Deterministic") == greedy


@pytest.mark.parametrize(
    "data",
    [
        ["<b>", 10, False, 0.5, 1, 1, 1.3, 0, 0, 0, 1, 0, 1, False],
        ["<b>", 10, False, 0.5, 1, 1, 1.3, 1, 0, 0, 0, 1, 0, 1, False],
        ["<b>", 10, True, 0.5, 1, 1, 1.3, 1, 1, 0, 0, 1, 0, 1, False, -1],
        [json.dumps(["<b>", {"max_new_tokens": 10, "do_sample": False, "repetition_penalty": 1.3}])],
    ],
    ids=len,
)
def test_every_form_of_run_textgen_gives_the_prompt_and_its_continuation(server, data):
    reply = post(server, "/run/textgen", data=data)
    text, _, html = reply.pop("data")
    assert text == "<b>" + completed(server, "<b>", temperature=0, repetition_penalty=1.3)
    assert "<b>" not in html and not reply


def test_the_websocket_streams_reports_errors_and_can_be_reused(server):
    with websocket(server) as socket:
        for bad in ("{", "[]", '{"prompt": "Hi", "top_p": 7}'):
            socket.send(bad)
            assert ["error" in event for event in events_of(socket)] == [True]
        for prompt in ("Hello", "The fox"):
            socket.send(json.dumps({"prompt": prompt, "max_new_tokens": 10, "seed": 1}))
            events = list(events_of(socket))
            assert [event["message_num"] for event in events] == list(range(len(events)))
            assert "".join(event["text"] for event in events[:-1]) == completed(server, prompt)


@pytest.mark.parametrize(
    ("route", "answer"),
    [("/api/v1/stop-stream", {"results": "success"}), ("/v1/internal/stop-generation", "OK"), (None, None)],
)
def test_a_stop_or_a_closed_socket_ends_the_generation(server, route, answer):
    name = 'requests_total{reason="cancelled"}'
    before = server.metric(name)
    with websocket(server) as socket:
        socket.send(json.dumps(ENDLESS))
        socket.recv()
        if route:
            assert post(server, route) == answer
            assert "error" not in list(events_of(socket))[-1]
    server.wait_until(lambda: server.metric(name) == before + 1)


def test_the_old_chat_routes_point_to_the_new_one(server):
    assert "/v1/chat/completions" in server.http.post("/api/v1/chat", json={}).json()["error"]["message"]
    with websocket(server, "chat-stream") as socket:
        socket.send("{}")
        assert "/v1/chat/completions" in socket.recv()


@pytest.mark.parametrize("text", ["Hello 遐", "<s>Hello 遐"])
def test_every_route_counts_exactly_one_bos(server, folder, text):
    tokens = [1, *AutoTokenizer.from_pretrained(folder).encode("Hello 遐", add_special_tokens=False)]
    assert post(server, "/v1/internal/encode", text=text) == {"tokens": tokens, "length": len(tokens)}
    assert post(server, "/v1/internal/decode", tokens=tokens) == {"text": "Hello 遐"}
    assert post(server, "/v1/internal/token-count", text=text) == {"length": len(tokens)}
    assert post(server, "/api/v1/token-count", prompt=text) == {"results": [{"tokens": len(tokens)}]}
    assert post(server, "/v1/completions", prompt=text, max_tokens=0)["usage"]["prompt_tokens"] == len(tokens)
    assert post(server, "/v1/internal/chat-prompt", messages=USER)["prompt"].count("<s>") == 1


def test_logits_are_a_flat_map_of_probabilities(server, folder):
    tokens = post(server, "/v1/internal/encode", text="Hello")["tokens"]
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected = model(torch.tensor([tokens])).logits[0, -1].softmax(0).topk(50).values
    plain = post(server, "/v1/internal/logits", prompt="Hello", top_k=3)
    assert list(plain.values()) == pytest.approx(expected.tolist(), rel=5e-3)
    sampled = post(server, "/v1/internal/logits", prompt="Hello", top_k=3, use_samplers=True)
    assert list(sampled.values()) == pytest.approx((expected[:3] / expected[:3].sum()).tolist(), rel=5e-3)


@pytest.mark.parametrize(
    ("fields", "prompt"),
    [
        ({"mode": "chat", "character": "ann", "name1": "Bo"}, "Ann cooks.\n\nAnn: Hi Bo\nBo: Hello\nAnn:"),
        ({"mode": "chat", "name2": "Cy", "context": "A", "user_bio": "B"}, "A\n\nB\n\nUser: Hello\nCy:"),
        ({"instruction_template_str": "Q: {{ messages[0].content }}"}, "Q: Hello"),
        (
            {"messages": [*USER, {"role": "assistant", "content": "Go"}], "continue_": True},
            "<s><|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\nGo",
        ),
    ],
)
def test_the_chat_extras_shape_the_prompt(server, fields, prompt):
    assert post(server, "/v1/internal/chat-prompt", **{"messages": USER} | fields) == {"prompt": prompt}
