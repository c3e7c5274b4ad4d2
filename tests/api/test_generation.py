"""The real openai client against a real server, with transformers as the oracle."""

import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.api.conftest import CONTEXT
from tests.server_process import wait_until

pytestmark = pytest.mark.filterwarnings("ignore:deprecated$")  # openai, of client.completions

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello\nthere"}]
TIMINGS = {"cache_n"} | {f"{a}_{b}" for a in ("prompt", "predicted") for b in ("n", "ms", "per_second")}
NO_EOS = {"extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def oracle(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.fixture(scope="module")
def tokenizer(folder):
    return AutoTokenizer.from_pretrained(folder)


def greedy(oracle, tokens, **settings):
    output = oracle.generate(torch.tensor([tokens]), max_new_tokens=20, do_sample=False, **settings)
    return output[0, len(tokens) :]


@pytest.mark.parametrize("penalty", [1.0, 1.7])
def test_a_greedy_completion_matches_transformers(client, oracle, tokenizer, penalty):
    prompt = [40, 50, 60, 300]
    expected = greedy(oracle, prompt, repetition_penalty=penalty)
    reply = client.completions.create(
        model="tiny", prompt=prompt, max_tokens=20, temperature=0, extra_body={"repetition_penalty": penalty}
    )
    assert reply.choices[0].text == tokenizer.decode(expected, skip_special_tokens=True)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (4, len(expected))
    assert set(reply.timings) == TIMINGS and reply.timings["predicted_n"] == len(expected)


def test_a_greedy_chat_matches_transformers(client, oracle, tokenizer):
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    expected = tokenizer.decode(greedy(oracle, prompt), skip_special_tokens=True)
    parts = [{"type": "text", "text": "Hello"}, {"type": "text", "text": "there"}]
    for messages in (MESSAGES, [MESSAGES[0] | {"role": "developer"}, {"role": "user", "content": parts}]):
        reply = client.chat.completions.create(
            model="gpt-4o", messages=messages, max_completion_tokens=20, temperature=0
        )
        assert (reply.choices[0].message.role, reply.choices[0].message.content) == ("assistant", expected)
        assert (reply.model, reply.usage.prompt_tokens) == ("tiny", len(prompt))


def test_scoring_matches_transformers_even_when_the_prompt_is_cached(client, oracle):
    prompt = torch.randint(5, 384, (150,), generator=torch.Generator().manual_seed(0)).tolist()
    expected = oracle(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
    for _ in range(2):
        reply = client.completions.create(model="tiny", prompt=[prompt], max_tokens=0, echo=True, logprobs=3)
        scores = reply.choices[0].logprobs
        assert scores.token_logprobs[0] is None and scores.top_logprobs[0] is None
        assert scores.token_logprobs[1:] == pytest.approx(expected[range(149), prompt[1:]].tolist(), abs=2e-3)
        best = torch.tensor([list(top.values())[:3] for top in scores.top_logprobs[1:]])
        assert torch.allclose(best, expected.topk(3).values, atol=2e-3)
        assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (0, "length")


def test_chat_logprobs_spell_the_reply(client):
    options = {"max_tokens": 12, "temperature": 0, "logprobs": True, "top_logprobs": 2}
    choice = client.chat.completions.create(model="tiny", messages=MESSAGES, **options).choices[0]
    entries = choice.logprobs.content
    assert (
        b"".join(bytes(entry.bytes) for entry in entries).decode(errors="replace") == choice.message.content
    )
    assert all(
        [top.logprob == entry.logprob for top in entry.top_logprobs] == [True, False] for entry in entries
    )


@pytest.mark.parametrize("stop", [None, ["e", "never"]])
def test_a_streamed_completion_equals_the_whole_one(client, stop):
    request = {"model": "tiny", "prompt": "Hi", "max_tokens": 60, "seed": 3, "echo": True, "logprobs": 0}
    whole = client.completions.create(**request, stop=stop, **NO_EOS).choices[0]
    chunks = list(client.completions.create(**request, stop=stop, stream=True, **NO_EOS))
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(choice.text for choice in choices) == whole.text
    assert [token for choice in choices for token in choice.logprobs.tokens] == whole.logprobs.tokens
    assert [choice.finish_reason for choice in choices] == [None] * (len(chunks) - 1) + [whole.finish_reason]
    assert whole.finish_reason == ("stop" if stop else "length") and whole.text.startswith("Hi")
    assert set(chunks[-1].timings) == TIMINGS


def test_a_streamed_chat_equals_the_whole_one_and_ends_with_usage(client, server):
    request = {"model": "tiny", "messages": MESSAGES, "max_tokens": 30, "seed": 4, "top_p": 0.9}
    streaming = {"stream": True, "stream_options": {"include_usage": True}}
    whole = client.chat.completions.create(**request)
    *chunks, last = client.chat.completions.create(**request, **streaming)
    assert chunks[0].choices[0].delta.role == "assistant"
    assert (
        "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    )
    assert chunks[-1].choices[0].finish_reason == whole.choices[0].finish_reason
    assert (last.choices, last.usage.total_tokens, set(last.timings)) == (
        [],
        whole.usage.total_tokens,
        TIMINGS,
    )

    raw = server.http.post("/v1/chat/completions", json=request | streaming)
    assert raw.headers["content-type"].startswith("text/event-stream")
    assert raw.text.endswith("}\n\ndata: [DONE]\n\n")


def test_a_seed_gives_the_same_text_alone_in_company_and_from_the_cache(client):
    def complete(seed):
        return client.completions.create(model="tiny", prompt=[9] * 70, max_tokens=10, seed=seed, **NO_EOS)

    alone = [complete(seed) for seed in range(6)]
    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(complete, range(6)))
    texts = [reply.choices[0].text for reply in alone]
    assert [reply.choices[0].text for reply in together] == texts and len(set(texts)) == 6
    assert [reply.timings["cache_n"] for reply in (alone[0], together[0])] == [0, 64]


@pytest.mark.parametrize("stream", [False, True])
def test_choices_and_batched_prompts_equal_their_own_requests(client, stream):
    settings = {"model": "tiny", "max_tokens": 8, **NO_EOS}
    prompts = ["Hello", "The quick brown fox"]
    alone = [
        client.completions.create(prompt=p, seed=seed, **settings) for p in prompts for seed in (7, 8, 9)
    ]
    if stream:
        settings |= {"stream": True, "stream_options": {"include_usage": True}}
    reply = client.completions.create(prompt=prompts, n=3, seed=7, **settings)
    chunks = list(reply) if stream else [reply]
    choices = [choice for chunk in chunks for choice in chunk.choices]
    texts = ["".join(choice.text for choice in choices if choice.index == index) for index in range(6)]
    assert texts == [each.choices[0].text for each in alone]
    assert sum(choice.finish_reason == "length" for choice in choices) == 6
    usage = chunks[-1].usage
    assert usage.prompt_tokens == alone[0].usage.prompt_tokens + alone[3].usage.prompt_tokens
    assert usage.completion_tokens == chunks[-1].timings["predicted_n"] == 48


def test_unseeded_choices_differ(client):
    reply = client.chat.completions.create(model="tiny", messages=MESSAGES, n=3, max_tokens=12, **NO_EOS)
    assert len({choice.message.content for choice in reply.choices}) == 3


@pytest.mark.parametrize(
    ("fields", "tokens", "reason"),
    [
        ({}, 1, "stop"),
        ({"min_tokens": 3}, 4, "stop"),
        ({"ban_eos_token": True}, 6, "length"),
        ({"custom_token_bans": "7, 2"}, 6, "length"),
        ({"ignore_eos": True, "stop_token_ids": [2]}, 1, "stop"),
    ],
)
def test_what_ends_a_reply_that_is_biased_to_end(client, fields, tokens, reason):
    settings = {"max_tokens": 6, "logit_bias": {"2": 100}, "extra_body": fields}
    reply = client.completions.create(model="tiny", prompt="Hi", **settings)
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (tokens, reason)


def test_metrics_count_what_usage_reports(client, server):
    names = ("prompt_tokens", "generated_tokens", "prefix_hit_tokens")
    names = (*(f"{name}_total" for name in names), "time_to_first_token_seconds_count")
    before = [server.metric(name) for name in names]
    for _ in range(2):
        client.completions.create(model="tiny", prompt=[11] * 40, max_tokens=5, **NO_EOS)
    assert [server.metric(name) - old for name, old in zip(names, before, strict=True)] == [80, 10, 32, 2]
    assert server.metric("kv_pages") > server.metric("kv_pages_used") == 0


@pytest.mark.parametrize(
    ("route", "stream", "seed"),
    [("/v1/completions", False, 9000), ("/v1/completions", True, 9001), ("/api/v1/generate", False, 9002)],
)
def test_closing_the_connection_stops_the_generation(server, route, stream, seed):
    body = json.dumps(
        {"prompt": "", "max_tokens": CONTEXT, "ignore_eos": True, "stream": stream, "seed": seed}
    )
    head = f"POST {route} HTTP/1.1\r\nHost: 127.0.0.1:{server.port}\r\nContent-Type: application/json"
    with socket.create_connection(("127.0.0.1", server.port)) as connection:
        connection.sendall(f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())
        server.wait_until(lambda: server.metric("requests_running"))
    line = wait_until(lambda: re.search(rf"tokens/s, (\d+) tokens, context 1, seed {seed}\)", server.log))
    assert 0 < int(line[1]) < CONTEXT // 2


def test_models_and_health(client, server):
    assert [model.id for model in client.models.list()] == ["tiny"]
    assert server.http.get("/health").json() == {"status": "ok"}
    assert client.models.retrieve("tiny").id == "tiny"


def test_the_documentation_page_has_local_assets(server):
    links = re.findall(r"""(?:src=|href=|url: )["']([^"']+)""", server.http.get("/docs").text)
    assert len(links) == 4 and not any("//" in link for link in links)
    assert all(server.http.get(link).status_code == 200 for link in links)
