"""Requests that share an embedder's steps."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from halfbyte.modules.engine.embedding.core import EmbeddingEngine
from halfbyte.modules.engine.embedding.request import EmbedRequest
from tests.tiny_retrievers import answer, build_embedder, load_retrieving

pytestmark = pytest.mark.slow

# The longest is cut. In Qwen3 it spans two steps and takes every page.
TEXTS = [("the quick fox, " * 400)[:length] for length in (0, 3, 70, 300, 900, 6000)]


@pytest.fixture(scope="module", params=["bert", "qwen3"])
def model(request, tmp_path_factory):
    return load_retrieving(
        build_embedder(tmp_path_factory.mktemp("embedder"), request.param), "cpu", threads=1
    )


@pytest.fixture(scope="module")
def alone(model):
    return np.concatenate([answer(model, request_for([index])).vectors for index in range(len(TEXTS))])


def request_for(indices):
    return EmbedRequest(texts=[TEXTS[index] for index in indices], truncate=True)


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(st.lists(st.integers(0, len(TEXTS) - 1), max_size=6), st.integers(0, 2), st.booleans()),
        max_size=5,
    )
)
def test_a_vector_is_the_same_in_any_company_and_beside_cancelled_requests(model, alone, requests):
    engine, answers, cancelled = EmbeddingEngine(model), {}, set()
    for number, (indices, steps, cancels) in enumerate(requests):
        engine.admit(engine.embed(number, request_for(indices)))
        for _ in range(steps):
            answers.update(engine.step())
        if cancels and engine.cancel(number):
            cancelled.add(number)
    for _ in range(100):
        answers.update(engine.step())
    assert not engine.busy and answers.keys() == set(range(len(requests))) - cancelled
    for number, result in answers.items():
        assert np.array_equal(result.vectors, alone[requests[number][0]])


def test_a_query_does_not_wait_for_a_whole_index(model):
    engine = EmbeddingEngine(model)
    engine.admit(engine.embed(0, request_for([5, 3] * 50)))
    engine.step()
    engine.admit(engine.embed(1, request_for([1])))
    assert [number for _ in range(4) for number, _ in engine.step()] == [1]
