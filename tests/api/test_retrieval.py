"""/v1/embeddings and /v1/rerank, through a real server and real clients."""

import numpy as np
import ollama
import openai
import pytest
from langchain_ollama import OllamaEmbeddings
from langchain_openai import OpenAIEmbeddings

from tests.server_process import ServerProcess
from tests.tiny_retrievers import (
    POSITIONS,
    QUERY,
    WIDTH,
    build_embedder,
    build_reranker,
    encode,
    expected_logits,
    expected_vectors,
)

pytestmark = pytest.mark.slow

TEXTS = ["The quick brown fox", "", "jumps over the lazy dog, twice! " * 3, "naïve 東京 🙂"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("retrievers")
    build_embedder(folder / "embedder")
    build_reranker(folder / "reranker")
    return folder


@pytest.fixture(scope="module")
def server(models):
    with ServerProcess("--model", "embedder", "--model-dir", models, "--nowebui", "--threads", 1) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def vectors_of(reply):
    assert [item.index for item in reply.data] == list(range(len(reply.data)))
    return np.array([item.embedding for item in reply.data], np.float32)


def test_the_sdk_gets_the_vectors_of_transformers_in_either_encoding(client, models):
    reply = client.embeddings.create(model="text-embedding-3-small", input=TEXTS)
    floats = client.embeddings.create(model="embedder", input=TEXTS, encoding_format="float")
    np.testing.assert_allclose(vectors_of(reply), expected_vectors(models / "embedder", TEXTS), atol=5e-3)
    assert np.array_equal(vectors_of(reply), vectors_of(floats))
    assert reply.model == "embedder"
    assert reply.usage.total_tokens == sum(len(encode(models / "embedder", text)) for text in TEXTS)


def test_dimensions_are_cut_before_normalizing(client):
    (whole,) = vectors_of(client.embeddings.create(model="embedder", input=TEXTS[0]))
    (cut,) = vectors_of(client.embeddings.create(model="embedder", input=TEXTS[0], dimensions=8))
    np.testing.assert_allclose(cut, whole[:8] / np.linalg.norm(whole[:8]), atol=1e-6)


def test_langchain_is_told_how_to_send_text(server, models):
    options = {"model": "embedder", "base_url": f"{server.url}/v1", "api_key": "unused", "max_retries": 0}
    vectors = OpenAIEmbeddings(check_embedding_ctx_length=False, **options).embed_documents(TEXTS)
    np.testing.assert_allclose(vectors, expected_vectors(models / "embedder", TEXTS), atol=5e-3)
    for ids in ([[791, 4062], [39935]], [791, 4062]):  # tiktoken, which would make them, needs the network
        with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
            OpenAIEmbeddings(**options).client.create(model="embedder", input=ids)


def test_ollamas_routes_give_the_same_vectors(server, models):
    expected = expected_vectors(models / "embedder", TEXTS)
    with ollama.Client(server.url, trust_env=False) as sdk:
        reply = sdk.embed("embedder:latest", TEXTS, options={"num_ctx": 8})
        np.testing.assert_allclose(reply.embeddings, expected, atol=5e-3)
        assert reply.model == "embedder:latest" and reply.total_duration > reply.load_duration > 0
        assert reply.prompt_eval_count == sum(len(encode(models / "embedder", text)) for text in TEXTS)
        np.testing.assert_allclose(sdk.embeddings("embedder", TEXTS[0]).embedding, expected[0], atol=5e-3)
        (cut,) = sdk.embed("embedder", TEXTS[0], dimensions=8).embeddings
        np.testing.assert_allclose(cut, expected[0, :8] / np.linalg.norm(expected[0, :8]), atol=1e-2)
        assert sdk.embed("embedder").embeddings == sdk.embeddings("embedder").embedding == []
        assert sdk.generate("embedder").done_reason == "load"
        assert [sdk.show(name).capabilities for name in ("embedder", "reranker")] == [
            ["embedding"],
            ["reranking"],
        ]
        with pytest.raises(ollama.ResponseError, match=r"has 202 tokens.*400"):
            sdk.embed("embedder", "fox " * 200, truncate=False)
    langchain = OllamaEmbeddings(model="embedder", base_url=server.url, client_kwargs={"trust_env": False})
    np.testing.assert_allclose(langchain.embed_documents(TEXTS), expected, atol=5e-3)
    other = server.http.post("/api/embed", json={"model": "nomic-embed-text", "input": "fox " * 200}).json()
    assert other["model"] == "embedder"
    assert "'nomic-embed-text'" in other["warnings"][0] and "has 202 tokens" in other["warnings"][1]


@pytest.mark.parametrize("named", [{}, {"model": "embedder"}])
def test_llama_cpps_routes_know_an_embedders_tokens(server, models, named):
    text = "the lazy dog"
    tokens = server.http.post("/tokenize", json={"content": text, "add_special": True, **named}).json()[
        "tokens"
    ]
    assert tokens == encode(models / "embedder", text).ids
    for parse_special in (True, False):
        reply = server.http.post(
            "/tokenize", json={"content": "[SEP]", "parse_special": parse_special, **named}
        )
        assert (tokens[-1] in reply.json()["tokens"]) == parse_special
    assert server.http.post("/detokenize", json={"tokens": tokens[1:-1], **named}).json() == {"content": text}
    assert server.http.get("/props", params=named).json()["default_generation_settings"]["n_ctx"] == POSITIONS


def test_a_long_text_is_cut_with_a_warning_or_else_refused(client, models):
    texts = ["short", "fox " * 200]
    reply = client.embeddings.create(model="embedder", input=texts, extra_body={"colour": "red"})
    expected = expected_vectors(models / "embedder", texts, POSITIONS)
    np.testing.assert_allclose(vectors_of(reply), expected, atol=5e-3)
    assert "colour" in reply.warnings[0] and "input[1] has 202 tokens" in reply.warnings[1]
    with pytest.raises(openai.BadRequestError, match=r"input\[1\] has 202 tokens") as refusal:
        client.embeddings.create(model="embedder", input=texts, extra_body={"truncate": False})
    assert refusal.value.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("route", "body", "words"),
    [
        ("embeddings", {}, "input"),
        ("embeddings", {"input": ["a", 1]}, "input"),
        ("embeddings", {"input": ["a"] * 8193}, "at most 8,192"),
        ("embeddings", {"input": "a", "dimensions": 0}, "1 or more"),
        ("embeddings", {"input": "a", "dimensions": WIDTH + 1}, f"have {WIDTH}"),
        ("embeddings", {"input": "a", "prompt_name": "query"}, "no prompt named 'query'"),
        ("embeddings", {"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ("rerank", {"query": "a", "documents": ["b"]}, "is an embedder"),
        ("completions", {"prompt": "a"}, "is an embedder"),
        ("chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "is an embedder"),
    ],
)
def test_a_bad_request_is_told_why(server, route, body, words):
    reply = server.http.post(f"/v1/{route}", json={"model": "embedder", **body})
    assert reply.status_code == 400 and words in reply.json()["error"]["message"]


def test_documents_are_ranked_as_by_transformers(server, models):
    documents = [text for text in TEXTS if text]
    logits = expected_logits(models / "reranker", QUERY, documents)[:, 0]
    order, body = np.argsort(-logits).tolist(), {"model": "reranker", "query": QUERY}
    results = server.http.post("/v1/rerank", json={**body, "documents": documents}).json()["results"]
    assert [result["index"] for result in results] == order
    scores = [result["relevance_score"] for result in results]
    np.testing.assert_allclose(scores, 1 / (1 + np.exp(-logits[order])), atol=5e-3)

    body |= {"documents": [{"text": text} for text in documents], "top_n": 1}
    (best,) = server.http.post("/rerank", json={**body, "return_documents": True, "raw_scores": True}).json()[
        "results"
    ]
    assert best["document"] == {"text": documents[order[0]]}
    assert best["relevance_score"] == pytest.approx(logits.max(), abs=2e-2)
    assert server.http.post("/rerank", json={**body, "documents": []}).json()["results"] == []
