"""Embedders and rerankers that llama.cpp's own converter wrote, against transformers on their folders."""

import os
import subprocess
import sys

import numpy as np
import pytest
import sentencepiece

from benchmarks.peer import source_folder
from benchmarks.programs import CACHE
from halfbyte.loaders.sources.gguf.header import read_header
from halfbyte.loaders.tokenizer.gguf.embedding import embedding_tokenizer
from halfbyte.modules.engine.embedding.request import EmbedRequest, RerankRequest
from tests import tiny_retrievers as tiny
from tests.loaders.gguf_tokenizer.test_llama_cpp import SEPARATOR
from tests.tiny_models import CORPUS
from tests.tiny_retrievers import DOCUMENTS, QUERY, answer, load_retrieving

pytestmark = pytest.mark.slow

# One process for all. The converter knows a pre-tokenizer by a hash of real vocabularies, so it is told ours.
CONVERT = """
import sys
import convert_hf_to_gguf
from conversion.base import TextModel
TextModel.get_vocab_base_pre = lambda model, _: "qwen2" if "Qwen" in type(model).__name__ else "roberta-bpe"
for folder in sys.argv[1:]:
    kind = "q8_0" if folder.endswith("q8_0") else "f16"
    sys.argv[1:] = [folder, "--outtype", kind, "--outfile", folder + ".gguf"]
    convert_hf_to_gguf.main()
"""


@pytest.fixture(scope="module")
def llama_cpp():
    if not (source := source_folder(CACHE)).exists():
        outcome = pytest.fail if os.environ.get("CI") else pytest.skip
        outcome("needs llama.cpp's source; run `python -m benchmarks.peer`")
    return source


@pytest.fixture(scope="module")
def models(llama_cpp, tmp_path_factory):
    root = tmp_path_factory.mktemp("converted")
    folders = [
        tiny.build_embedder(root / "bert"),
        tiny.build_embedder(root / "bert-q8_0"),
        tiny.build_embedder(root / "roberta", "roberta", pooling={"pooling_mode_cls_token": True}),
        tiny.build_embedder(root / "qwen3", "qwen3"),
        tiny.build_reranker(root / "bert-reranker"),
        with_sentencepiece(tiny.build_reranker(root / "xlmr-reranker", "xlm-roberta")),
        tiny.build_reranker(root / "Qwen3-Reranker", "qwen3", classifier=False),
    ]
    command = [sys.executable, "-B", "-c", CONVERT, *folders]
    result = subprocess.run(command, cwd=llama_cpp, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return root


def with_sentencepiece(folder):
    """The converter reads XLM-R's vocabulary from this file, and so does transformers here."""
    from transformers import XLMRobertaTokenizer

    with (folder / "sentencepiece.bpe.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([*CORPUS, QUERY, *DOCUMENTS]),
            model_writer=file,
            vocab_size=200,
            hard_vocab_limit=False,
            num_threads=1,
            minloglevel=2,
        )
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (folder / name).unlink()
    XLMRobertaTokenizer.from_pretrained(folder).save_pretrained(folder)
    return folder


def first_states(folder, texts):
    states = np.array([states[0] for states in tiny.expected_states(folder, texts)])
    return states / np.linalg.norm(states, axis=1, keepdims=True)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("bert", tiny.expected_vectors), ("roberta", first_states), ("qwen3", tiny.expected_qwen_vectors)],
)
def test_vectors_match_transformers(models, name, expected):
    vectors = answer(load_retrieving(models / f"{name}.gguf", "cpu"), EmbedRequest(texts=DOCUMENTS)).vectors
    np.testing.assert_allclose(vectors, expected(models / name, DOCUMENTS), atol=3e-3)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("xlmr-reranker", tiny.expected_logits), ("Qwen3-Reranker", tiny.expected_qwen_logits)],
)
def test_scores_match_transformers(models, name, expected):
    ranking = answer(
        load_retrieving(models / f"{name}.gguf"), RerankRequest(query=QUERY, documents=DOCUMENTS)
    )
    np.testing.assert_allclose(ranking.logits, expected(models / name, QUERY, DOCUMENTS).ravel(), atol=5e-3)


def test_an_8_bit_encoder_loses_nothing_beyond_its_weights(models):
    loaded = [load_retrieving(models / "bert-q8_0.gguf", kernels) for kernels in ("reference", "cpu")]
    exact, vectors = (answer(model, EmbedRequest(texts=DOCUMENTS)).vectors for model in loaded)
    assert loaded[1].info.file_type == "Q8_0"
    np.testing.assert_allclose(vectors, exact, atol=3e-4)
    assert (vectors * tiny.expected_vectors(models / "bert-q8_0", DOCUMENTS)).sum(1).min() > 0.999


def test_a_bert_reranker_says_that_the_converter_dropped_its_pooler(models, caplog):
    assert load_retrieving(models / "bert-reranker.gguf").info.task == "rerank"
    assert "lacks the pooler" in caplog.text


def test_berts_vocabulary_gives_llama_cpps_ids(llama_cpp):
    path = llama_cpp / "models/ggml-vocab-bert-bge.gguf"
    tokenizer = embedding_tokenizer(read_header(path).metadata, path)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    for text, line in zip(texts, path.with_suffix(".gguf.out").read_text().splitlines(), strict=True):
        assert tokenizer.encode(text, add_bos=False) == list(map(int, line.split())), text
