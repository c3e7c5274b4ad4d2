"""Embedders and rerankers on the CUDA kernels."""

import numpy as np
import pytest
import torch

from halfbyte.kernels.cuda import CudaBackend
from halfbyte.modules.engine.embedding.request import EmbedRequest, RerankRequest
from halfbyte.modules.model import load as load_module
from tests.kernels.cases import relative_error
from tests.kernels.test_cpu_encoder import HEADS, attended, attended_in_torch
from tests.tiny_retrievers import (
    DOCUMENTS,
    QUERY,
    answer,
    build_embedder,
    build_reranker,
    expected_logits,
    expected_qwen_vectors,
    expected_vectors,
    load_retrieving,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def load(monkeypatch, gpu):
    monkeypatch.setattr(load_module, "choose_backend", lambda *choice: CudaBackend(gpu))

    def load_on_gpu(folder):
        model = load_retrieving(folder, "cuda")
        assert model.info.kernels.startswith("cuda")
        return model

    return load_on_gpu


@pytest.mark.parametrize("head_dim", [26, 64])
def test_a_text_attends_to_all_of_itself_and_no_other(any_gpu, head_dim):
    texts = [torch.randn(length, 3 * HEADS * head_dim) for length in (1, 7, 131, 33)]
    assert relative_error(attended(CudaBackend(any_gpu), texts), attended_in_torch(texts)) < 3e-3


@pytest.mark.parametrize(
    ("family", "expected"), [("bert", expected_vectors), ("qwen3", expected_qwen_vectors)]
)
def test_vectors_match_transformers(load, tmp_path, family, expected):
    model = load(build_embedder(tmp_path / "embedder", family))
    for texts in (DOCUMENTS, [""]):  # the second is as short as a decode step
        vectors = answer(model, EmbedRequest(texts=texts)).vectors
        np.testing.assert_allclose(vectors, expected(tmp_path / "embedder", texts), atol=5e-3)


def test_scores_match_transformers(load, tmp_path):
    folder = build_reranker(tmp_path / "reranker")
    logits = answer(load(folder), RerankRequest(query=QUERY, documents=DOCUMENTS)).logits
    np.testing.assert_allclose(logits, expected_logits(folder, QUERY, DOCUMENTS)[:, 0], atol=2e-2)
