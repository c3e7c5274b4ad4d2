"""Embedders and rerankers from folders, against transformers."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer

from halfbyte.loaders.errors import LoadError
from halfbyte.modules.engine.embedding.request import EmbedRequest, RerankRequest
from halfbyte.modules.engine.embedding.texts import TextReader
from halfbyte.modules.engine.errors import RequestError
from tests.tiny_retrievers import (
    DOCUMENTS,
    QUERY,
    WIDTH,
    answer,
    build_embedder,
    build_reranker,
    encode,
    expected_logits,
    expected_qwen_logits,
    expected_qwen_vectors,
    expected_states,
    expected_vectors,
    load_retrieving,
    write_modules,
)

ENCODERS = ("bert", "roberta", "xlm-roberta")
TOLERANCES = {"reference": 2e-4, "cpu": 1e-2}


def vectors_of(folder, kernels="reference", texts=DOCUMENTS, **request):
    return answer(load_retrieving(folder, kernels), EmbedRequest(texts=texts, **request)).vectors


def logits_of(folder, kernels="reference", query=QUERY, documents=DOCUMENTS, **request):
    model = load_retrieving(folder, kernels)
    return answer(model, RerankRequest(query=query, documents=documents, **request)).logits


@pytest.fixture
def bert(tmp_path):
    return build_embedder(tmp_path / "bert")


@pytest.mark.parametrize("family", [*ENCODERS, "qwen3"])
def test_vectors_match_transformers(tmp_path, family):
    folder = build_embedder(tmp_path / "embedder", family)
    expected = (expected_qwen_vectors if family == "qwen3" else expected_vectors)(folder, DOCUMENTS)
    for kernels, tolerance in TOLERANCES.items():
        np.testing.assert_allclose(vectors_of(folder, kernels), expected, atol=tolerance / 4)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "labels"), [*((family, 1) for family in ENCODERS), ("bert", 2)])
def test_an_encoders_scores_match_transformers(tmp_path, family, labels):
    folder = build_reranker(tmp_path / "reranker", family, num_labels=labels)
    expected = expected_logits(folder, QUERY, DOCUMENTS)
    expected = expected[:, 0] if labels == 1 else expected[:, 1] - expected[:, 0]
    for kernels, tolerance in TOLERANCES.items():
        np.testing.assert_allclose(logits_of(folder, kernels), expected, atol=tolerance)


@pytest.mark.slow
def test_a_long_pair_is_cut_as_by_the_tokenizer(tmp_path):
    folder, documents = build_reranker(tmp_path / "reranker"), ["the dog " * count for count in (5, 40, 90)]
    for query in ("fox", "quick fox " * 45):
        expected = expected_logits(folder, query, documents)[:, 0]
        np.testing.assert_allclose(logits_of(folder, query=query, documents=documents), expected, atol=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("classifier", "tied"), [(True, False), (False, False), (False, True)])
def test_qwens_scores_match_transformers(tmp_path, classifier, tied):
    folder = build_reranker(
        tmp_path / "Qwen3-Reranker", "qwen3", classifier=classifier, tie_word_embeddings=tied
    )
    expected = expected_qwen_logits(folder, QUERY, DOCUMENTS)
    np.testing.assert_allclose(logits_of(folder), expected, rtol=1e-3, atol=1e-3)
    expected = expected_qwen_logits(folder, QUERY, DOCUMENTS, "Find {dogs}")
    np.testing.assert_allclose(
        logits_of(folder, "cpu", instruction="Find {dogs}"), expected, rtol=2e-2, atol=2e-2
    )


@pytest.mark.parametrize(
    ("family", "marker"), [("bert", "[SEP]"), ("xlm-roberta", "</s>"), ("qwen3", "<|im_end|>")]
)
def test_a_document_makes_no_control_token(tmp_path, family, marker):
    model = load_retrieving(build_reranker(tmp_path / "reranker", family))
    pairs, _ = TextReader(model).pairs(RerankRequest(query=QUERY, documents=["a b", f"a {marker} b"]))
    token = model.tokenizer.backend.token_to_id(marker)
    plain, marked = (np.concatenate(pair.parts).tolist() for pair in pairs)
    assert plain.count(token) == marked.count(token) > 0 and len(marked) > len(plain)


def test_every_pooling_mode_and_a_dense_module(bert):
    modes = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    linear = torch.nn.Linear(len(modes) * WIDTH, 5).requires_grad_(False)
    dense = {"out_features": 5, "activation_function": "torch.nn.modules.activation.Tanh"}
    write_modules(bert, ["Pooling", "Dense"], Pooling={"pooling_mode": modes}, Dense=dense)
    save_file(linear.state_dict(prefix="linear."), bert / "2_Dense/model.safetensors")

    def pooled(states):
        weights = torch.arange(1.0, len(states) + 1)
        sums = states.mean(0), states.sum(0) / len(states) ** 0.5, weights @ states / weights.sum()
        return torch.cat([states[0], states.amax(0), *sums, states[-1]])

    expected = linear(torch.stack(list(map(pooled, expected_states(bert, DOCUMENTS))))).tanh()
    np.testing.assert_allclose(vectors_of(bert), expected, atol=2e-4)


def test_prompts_and_the_length_come_from_the_models_files(bert):
    write_modules(bert, ["Pooling"], Pooling={"pooling_mode_mean_tokens": True, "include_prompt": False})
    prompts = {"prompts": {"query": "fox: ", "document": ""}, "default_prompt_name": "document"}
    (bert / "config_sentence_transformers.json").write_text(json.dumps(prompts), "utf-8-sig")
    (bert / "sentence_bert_config.json").write_text('{"max_seq_length": 12}')
    (plain,), (prompted,) = (expected_states(bert, [start + DOCUMENTS[1]], 12) for start in ("", "fox: "))
    request = {"texts": DOCUMENTS[1:2], "truncate": True}
    np.testing.assert_allclose(vectors_of(bert, **request)[0], plain.mean(0), atol=2e-4)
    expected = prompted[len(encode(bert, "fox: ")) - 1 :].mean(0)
    np.testing.assert_allclose(vectors_of(bert, prompt_name="query", **request)[0], expected, atol=2e-4)
    with pytest.raises(RequestError, match="reads 12 at most"):
        vectors_of(bert)


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_an_older_folder_needs_no_tokenizer_json(tmp_path, family):
    folder = build_embedder(tmp_path / "embedder", family)
    expected = expected_vectors(folder, DOCUMENTS)
    Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(folder))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    np.testing.assert_allclose(vectors_of(folder), expected, atol=2e-4)


def test_a_length_short_of_the_models_own_is_told(tmp_path, caplog):
    folder = build_embedder(tmp_path / "embedder", "qwen3", max_position_embeddings=32768)
    assert load_retrieving(folder, "cpu", context_size=10_000).info.context_size == 10_000
    assert "not its own" not in caplog.text
    assert load_retrieving(folder, "cpu").info.context_size == 8192
    assert "8,192 tokens of a text, not its own 32,768" in caplog.text


def test_a_bare_encoder_says_that_it_takes_the_mean(bert, caplog):
    (bert / "modules.json").unlink()
    np.testing.assert_allclose(vectors_of(bert, normalize=True), expected_vectors(bert, DOCUMENTS), atol=2e-4)
    assert "does not say how to pool" in caplog.text


def test_an_encoder_can_be_rounded(bert):
    model = load_retrieving(bert, "cpu", bits=8)
    vectors = answer(model, EmbedRequest(texts=DOCUMENTS)).vectors
    assert model.info.bits == 8 and model.info.weight_bytes < load_retrieving(bert, "cpu").info.weight_bytes
    assert (vectors * expected_vectors(bert, DOCUMENTS)).sum(1).min() > 0.99


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("config.json", {"model_type": "mpnet"}, "family mpnet"),
        ("config.json", {"intermediate_size": 96}, "has shape"),
        ("config.json", {"num_hidden_layers": 1}, "encoder.layer.1"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling_mode"),
        ("1_Pooling/config.json", None, "1_Pooling"),
        ("modules.json", [{"type": "Transformer", "path": ""}, {"type": "LSTM", "path": "1"}], "'LSTM'"),
        ("modules.json", [{"type": "Pooling", "path": "../other"}], "a folder beside it"),
        ("modules.json", "damaged", "should list modules"),
    ],
)
def test_what_cannot_run_is_refused_by_name(bert, name, change, words):
    path = bert / name
    path.write_text(json.dumps(json.loads(path.read_text()) | change if isinstance(change, dict) else change))
    if change is None:
        path.unlink()
    with pytest.raises(LoadError, match=words):
        load_retrieving(bert)


def test_a_classifier_of_three_labels_is_no_reranker(tmp_path):
    with pytest.raises(LoadError, match="3 labels"):
        load_retrieving(build_reranker(tmp_path / "sentiment", num_labels=3))
