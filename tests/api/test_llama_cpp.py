"""llama.cpp's protocol, against OpenAI's routes, the model's own tokenizer and llama-server's keys."""

import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from halfbyte.modules.api import streaming
from halfbyte.modules.api.llamacpp.bodies import CompletionBody
from halfbyte.modules.api.llamacpp.replies import Reply, Setup
from halfbyte.modules.engine.errors import GenerationError
from halfbyte.modules.engine.events import Delta, Progress
from tests.api.conftest import API_KEY, CONTEXT, bearer
from tests.api.replay import PAUSE, STARTED, Forecast, finished, replaying
from tests.tiny_models import BOS_ID, CHATML, EOS_ID

GREEDY = {"prompt": "Hi", "temperature": 0, "n_predict": 8, "ignore_eos": True}
# As llama-server b9222 writes them.
PART_KEYS = {"index", "content", "tokens", "stop", "id_slot", "tokens_predicted", "tokens_evaluated"}
FINAL_KEYS = PART_KEYS | {
    *("model", "generation_settings", "prompt", "has_new_line", "truncated"),
    *("stop_type", "stopping_word", "tokens_cached", "timings"),
}
TIMING_KEYS = {"cache_n"} | {
    f"{phase}_{key}" for phase in ("prompt", "predicted") for key in ("n", "ms", "per_token_ms", "per_second")
}


@pytest.fixture(scope="module")
def tokenizer(folder):
    return Tokenizer.from_file(str(folder / "tokenizer.json"))


def complete(server, **body):
    reply = server.http.post("/completion", json=GREEDY | body)
    assert reply.status_code == 200, reply.text
    return parts_of(reply) if body.get("stream") else reply.json()


def parts_of(reply):
    assert reply.headers["content-type"].startswith("text/event-stream")
    events = reply.text.removesuffix("\n\n").split("\n\n")
    return [json.loads(each.removeprefix("data: ")) for each in events if not each.startswith(":")]


def saying(text):
    return {"grammar": f"root ::= {json.dumps(text)}", "n_predict": -1, "ignore_eos": False}


def openai_choice(server, **more):
    body = {"prompt": "Hi", "temperature": 0, "max_tokens": 8, "min_tokens": 8, **more}
    return server.http.post("/v1/completions", json=body).json()["choices"][0]


def test_a_completion_is_the_same_whole_streamed_and_in_openais_protocol(server, tokenizer):
    whole = complete(server, return_tokens=True)
    *parts, last = complete(server, return_tokens=True, stream=True)
    assert whole["content"] == "".join(part["content"] for part in parts) == openai_choice(server)["text"]
    assert whole["tokens"] == [token for part in parts for token in part["tokens"]]
    assert tokenizer.decode(whole["tokens"]) == whole["content"]
    assert all(part.keys() == PART_KEYS and not part["stop"] for part in parts)
    read = 1 + len(tokenizer.encode("Hi").ids)
    for reply in (whole, last):
        assert (reply.keys(), reply["timings"].keys()) == (FINAL_KEYS, TIMING_KEYS)
        assert (reply["stop"], reply["stop_type"], reply["truncated"]) == (True, "limit", False)
        counts = [reply[f"tokens_{name}"] for name in ("evaluated", "predicted", "cached")]
        assert (reply["prompt"], counts) == ("<s>Hi", [read, 8, read + 7])


def test_a_prompt_is_text_ids_both_or_several(server, tokenizer):
    first, second = (tokenizer.encode(text).ids for text in ("Hi", " there"))
    expected = complete(server, prompt=[BOS_ID, *first, *second])
    assert expected["prompt"] == "<s>Hi there"
    for prompt in (["Hi", *second], {"prompt_string": [BOS_ID, *first, " there"]}):
        assert complete(server, prompt=prompt)["content"] == expected["content"]
    several = complete(server, prompt=["Hi", second], n_cmpl=2)
    assert [(each["index"], each["prompt"]) for each in several] == list(
        enumerate(["<s>Hi", "<s>Hi", " there", " there"])
    )


def test_the_end_of_a_reply_is_told(server):
    ended = complete(server, **saying("one\ntwo"))
    assert (ended["content"], ended["stop_type"], ended["has_new_line"]) == ("one\ntwo", "eos", True)
    stopped = complete(server, **saying("one two three"), stop=["three", "two"])
    assert (stopped["content"], stopped["stop_type"], stopped["stopping_word"]) == ("one ", "word", "two")
    full = complete(server, n_predict=-1, truncation_length=12)
    assert (full["stop_type"], full["truncated"]) == ("limit", True)


@pytest.mark.parametrize(
    ("limit", "content"), [({"n_indent": 2}, "one\n  two\n"), ({"t_max_predict_ms": 1e-6}, "one\n")]
)
def test_an_editor_can_end_a_reply_by_its_lines(server, limit, content):
    reply = complete(server, **saying("one\n  two\n three\n"), **limit)
    assert (reply["content"], reply["stop_type"]) == (content, "limit")


def test_a_schema_constrains_the_reply(server):
    reply = complete(server, json_schema=Forecast.model_json_schema(), n_predict=-1, ignore_eos=False)
    assert Forecast.model_validate_json(reply["content"])
    assert complete(server, json_schema={})["content"].lstrip().startswith("{")


def test_probabilities_are_those_of_openais_protocol(server):
    scored = complete(server, n_probs=3)["completion_probabilities"]
    expected = openai_choice(server, logprobs=3)["logprobs"]["token_logprobs"]
    assert [each["logprob"] for each in scored] == pytest.approx(expected, abs=1e-2)
    assert {len(each["top_logprobs"]) for each in scored} == {3}
    drawn = complete(server, n_probs=3, post_sampling_probs=True, temperature=1, top_k=2, min_p=0, top_p=1)
    for each in drawn["completion_probabilities"]:
        assert len(each["top_probs"]) == 2
        assert math.isclose(sum(other["prob"] for other in each["top_probs"]), 1, abs_tol=1e-4)


def test_a_bias_is_by_id_or_text_and_false_bans(server, tokenizer):
    (letter,), usual = tokenizer.encode("z").ids, complete(server, return_tokens=True)["tokens"][0]
    for bias in ([[letter, 100]], [["z", 100]], {str(letter): 100}, {"z": 100}):
        assert complete(server, logit_bias=bias)["content"] == "z" * 8
    assert usual not in complete(server, logit_bias=[[usual, False]], return_tokens=True)["tokens"]


def test_no_reply_warms_the_cache_and_fields_can_be_chosen(server):
    prompt, fields = "Warm. " * 40, ["content", "timings/prompt_n", "timings/nothing", "content/length"]
    warming = complete(server, prompt=prompt, n_predict=0)
    assert (warming["content"], warming["tokens_cached"]) == ("", warming["tokens_evaluated"])
    reply = server.http.post("/completion", json=GREEDY | {"prompt": prompt, "response_fields": fields})
    assert reply.text.startswith('{"content":"')  # llama.vim looks for just this
    assert list(reply.json()) == fields[:2]
    assert reply.json()["timings/prompt_n"] <= 32 < warming["timings"]["prompt_n"]


def test_what_is_not_supported_is_named(server):
    unasked = {"id_slot": 0, "cache_prompt": True, "lora": [], "mirostat": 0, "top_n_sigma": -1}
    assert "warnings" not in complete(server, **unasked)
    warnings = complete(server, mirostat=2, lora=[{"id": 0}])["warnings"]
    assert [warning.split("'")[1] for warning in warnings] == ["mirostat", "lora"]


def test_samplers_have_llama_cpps_defaults_and_meanings(server):
    def settings_of(**body):
        reply = server.http.post("/completion", json={"prompt": "Hi", "n_predict": 0, **body})
        return reply.json()["generation_settings"]

    names = ("temperature", "top_k", "top_p", "min_p", "repeat_last_n", "seed")
    assert [settings_of()[name] for name in names] == [0.8, 40, 0.95, 0.05, 64, 2**32 - 1]
    odd = settings_of(temperature=-1, top_k=-5, top_p=2, min_p=None, repeat_last_n=-1, seed=-1)
    assert [odd[name] for name in names] == [0, 0, 1, 0.05, -1, 2**32 - 1]
    assert settings_of(repeat_penalty=1.5, repeat_last_n=0)["repeat_penalty"] == 1


def test_tokens_are_the_tokenizers_own(server, tokenizer):
    def tokens(**body):
        return server.http.post("/tokenize", json=body).json()["tokens"]

    text = "Héllo \U0001f30a<|im_end|>\r\n"
    ids = tokenizer.encode(text).ids
    assert (tokens(content=text), tokens(content=text, add_special=True), tokens()) == (
        ids,
        [BOS_ID, *ids],
        [],
    )
    assert tokens(content=[text, EOS_ID, text], add_special=True) == [BOS_ID, *ids, EOS_ID, *ids]
    plain = tokens(content=text, parse_special=False)
    assert tokenizer.token_to_id("<|im_end|>") in set(ids) - set(plain) and tokenizer.decode(plain) == text
    pieces = [each["piece"] for each in tokens(content=text, with_pieces=True)]
    assert [0xF0] in pieces and "<|im_end|>" in pieces
    assert (
        b"".join(each.encode() if isinstance(each, str) else bytes(each) for each in pieces) == text.encode()
    )
    assert server.http.post("/detokenize", json={"tokens": ids}).json() == {"content": text}


def test_props(server):
    props = server.http.get("/props").json()
    assert props["default_generation_settings"]["n_ctx"] == CONTEXT
    assert (props["chat_template"], props["bos_token"], props["eos_token"]) == (CHATML, "<s>", "</s>")
    assert (props["model_path"], props["modalities"]["vision"]) == ("tiny", False)
    assert server.http.get("/props", params={"model": "tiny"}).json() == props


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("completion", {}, "prompt: Field required"),
        ("completion", {"prompt": []}, "prompt is empty"),
        ("completion", {"prompt": [10**6], "stream": True}, "prompt holds token 1000000"),
        ("completion", {"prompt": ["a"] * 65, "n_cmpl": 2}, "over 128"),
        ("completion", {"prompt": "a", "grammar": "root ::= ("}, "grammar cannot be enforced"),
        ("completion", {"prompt": "a", "grammar": 'root ::= "a"', "grammar_lazy": True}, "grammar_lazy"),
        ("completion", {"prompt": {"prompt_string": "a", "multimodal_data": ["AA=="]}}, "see pictures"),
        ("infill", {"input_prefix": "a"}, "input_suffix: Field required"),
        ("infill", {"input_prefix": "a", "input_suffix": "b"}, "no tokens for filling in the middle"),
        ("tokenize", {"content": "\ud800"}, "half of a surrogate pair"),
        ("detokenize", {"tokens": [10**6]}, "tokens holds token 1000000"),
    ],
)
def test_refusals(server, route, body, words):
    reply = server.http.post(f"/{route}", content=json.dumps(body))
    error = reply.json()["error"]
    assert (reply.status_code, error["code"], error["type"]) == (400, 400, "invalid_request_error")
    assert words in error["message"]


@pytest.mark.parametrize("more", [{}, {"stream": True}, {"response_fields": ["content"]}])
def test_an_overflow_has_its_counts(server, more):
    error = server.http.post("/completion", json={"prompt": [5] * (CONTEXT + 1), **more}).json()["error"]
    counts = error["n_prompt_tokens"], error["n_ctx"]
    assert (error["type"], counts) == ("exceed_context_size_error", (CONTEXT + 1, CONTEXT))


@pytest.mark.slow
def test_keys(keyed_server):
    def error(key, **body):
        return keyed_server.http.post("/tokenize", json=body, headers=bearer(key)).json().get("error", {})

    assert error("wrong")["type"] == "authentication_error"
    assert error(API_KEY, model="second")["type"] == "permission_error"
    assert error(API_KEY, model="first") == {}


def replayed(script, **fields):
    def respond(body, events):
        reply = Reply(CompletionBody.model_validate_json(body))
        reply.setup = Setup({}, ["Hi"], CONTEXT, [])
        return reply.respond(events)

    with replaying(respond, script) as client:
        return client.post("http://replay.invalid/completion", json={"prompt": "Hi", **fields})


@settings(max_examples=20)
@given(st.lists(st.builds(Delta, st.text('a"\n\u2028\U0001f30a', min_size=1, max_size=3)), max_size=5))
def test_a_whole_reply_is_its_parts_joined(deltas):
    script = [STARTED, *deltas, finished(stop_string="END")]
    whole, parts = replayed(script).json(), parts_of(replayed(script, stream=True))
    assert parts[-1] | {"content": "".join(part["content"] for part in parts)} == whole
    assert (whole["stop_type"], whole["stopping_word"]) == ("word", "END")


def test_a_stream_has_progress_comments_in_a_pause_and_a_late_error(monkeypatch):
    monkeypatch.setattr(streaming, "QUIET_SECONDS", 0.005)
    script = [PAUSE, STARTED, Progress(64, 70, 32), GenerationError("It broke")]
    reply = replayed(script, stream=True, return_progress=True)
    progress, failure = parts_of(reply)
    assert reply.text.startswith(":")
    assert progress["prompt_progress"].items() >= {"total": 70, "cache": 32, "processed": 64}.items()
    assert failure == {"error": {"code": 500, "message": "It broke", "type": "server_error"}}
