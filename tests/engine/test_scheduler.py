import logging
import re
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from halfbyte.kernels.batch import PAGE_TOKENS
from halfbyte.modules.engine.cache.pages import PagePool
from halfbyte.modules.engine.core import Engine
from halfbyte.modules.engine.errors import GenerationError
from halfbyte.modules.engine.events import Finished
from halfbyte.modules.engine.request import Request, Sampling
from halfbyte.modules.engine.sampling.sampler import log_softmax, sample
from halfbyte.modules.engine.scheduler import SCORED_ROWS
from tests.engine.fakes import PagedRunner, drain, run, scores_of

CONTEXT = 4 * PAGE_TOKENS


def alone(decoder, request):
    """The tokens and logprobs of a request, with no engine."""
    tokens = list(request.prompt)
    for _ in range(min(request.max_tokens, CONTEXT - len(tokens))):
        tokens.append(sample(decoder.logits(tokens), request.sampling, tokens, request.sampling.seed))
    first = 0 if request.echo else len(request.prompt)
    return [
        (token, float(log_softmax(decoder.logits(tokens[:position]))[token]) if position else None)
        for position, token in enumerate(tokens[first:], first)
    ]


@st.composite
def requests(draw):
    # Few different pages, so that prompts share prefixes, and equal pages follow unequal ones.
    pages = draw(st.lists(st.integers(0, 1), min_size=4, max_size=4))
    length = draw(st.sampled_from([1, 2, 31, 32, 33, 63, 64, 65, 100, CONTEXT - 1]))
    return Request(
        tuple(np.repeat(pages, PAGE_TOKENS)[:length].tolist()),
        max_tokens=draw(st.sampled_from([0, 1, 5, 40, 70])),
        sampling=Sampling(temperature=draw(st.integers(0, 1)), seed=draw(st.integers(0, 1))),
        logprobs=0,
        echo=draw(st.booleans()),
    )


@settings(max_examples=80, deadline=None, derandomize=True)
@given(
    jobs=st.lists(
        st.tuples(requests(), st.integers(0, 20), st.none() | st.integers(0, 60)), min_size=1, max_size=8
    ),
    max_rows=st.sampled_from([1, 3, 32, 200]),
    pages=st.integers(4, 9),
    reuse_prefixes=st.booleans(),
)
def test_company_never_changes_a_result_and_every_page_returns(jobs, max_rows, pages, reuse_prefixes):
    decoder = PagedRunner(max_rows=max_rows, max_positions=CONTEXT, pages=pages)
    engine = Engine(decoder, reuse_prefixes=reuse_prefixes)
    events, cancelled = defaultdict(list), set()
    for step in range(5000):
        for request_id, (request, start, patience) in enumerate(jobs):
            if step == start:
                engine.submit(request_id, request)
            if patience is not None and step == start + patience:
                engine.cancel(request_id)
                cancelled.add(request_id)
        for request_id, event in engine.step():
            assert request_id not in cancelled
            events[request_id].append(event)
        if step > 20 and not engine.busy:
            break

    assert not engine.busy
    assert engine.pool.free_pages == pages
    for request_id, (request, _, _) in enumerate(jobs):
        actual = [(token.id, token.logprob) for token in scores_of(events[request_id])]
        expected = alone(decoder, request)
        assert actual == (expected[: len(actual)] if request_id in cancelled else expected)
        assert request_id in cancelled or isinstance(events[request_id][-1], Finished)


@pytest.mark.parametrize("reuse_prefixes", [False, True])
def test_the_youngest_is_preempted_and_resumes(reuse_prefixes):
    decoder = PagedRunner(max_positions=CONTEXT, pages=5)
    engine = Engine(decoder, reuse_prefixes=reuse_prefixes)
    both = [Request((first, 2), max_tokens=120, sampling=Sampling(seed=1), logprobs=0) for first in (0, 1)]
    for request_id, request in enumerate(both):
        engine.submit(request_id, request)
    events = drain(engine)

    rows = [len(batch.tokens) for batch in decoder.batches]
    assert rows[1] == 2 and rows[100] == 1 and max(rows[120:]) > PAGE_TOKENS // 2
    for request_id, request in enumerate(both):
        assert [(t.id, t.logprob) for t in scores_of(events[request_id])] == alone(decoder, request)


def test_a_long_prompt_does_not_stall_a_stream():
    decoder = PagedRunner(max_rows=512, max_positions=2048, pages=80)
    engine = Engine(decoder)
    engine.submit(0, Request((1,), max_tokens=100, logprobs=0))
    engine.step()
    engine.submit(1, Request((2,) * 1000, max_tokens=1))
    for _ in range(5):
        assert [request_id for request_id, _ in engine.step()] == [0]
        assert len(decoder.batches[-1].tokens) == 1 + 128


def test_scoring_takes_few_rows_of_logits_at_a_time():
    decoder = PagedRunner(max_rows=512, max_positions=320)
    events = run(Engine(decoder), Request((7,) * 320, max_tokens=0, echo=True, logprobs=1))
    assert len(scores_of(events)) == 320
    assert max(len(batch.output_rows) for batch in decoder.batches) == SCORED_ROWS


@pytest.mark.parametrize(("reuse_prefixes", "cached_tokens"), [(True, 96), (False, 0)])
def test_a_follow_up_computes_only_its_new_pages(reuse_prefixes, cached_tokens):
    decoder = PagedRunner()
    engine = Engine(decoder, reuse_prefixes=reuse_prefixes)
    prompt = tuple(range(60))
    reply = tuple(token.id for token in scores_of(run(engine, Request(prompt, max_tokens=40, logprobs=0))))
    decoder.batches.clear()

    timings = run(engine, Request((*prompt, *reply, 1, 2), max_tokens=1))[-1].timings

    assert (timings.cache_n, timings.prompt_n) == (cached_tokens, 102 - cached_tokens)
    assert sum(len(batch.tokens) for batch in decoder.batches) == timings.prompt_n


def test_old_idle_pages_are_recycled_before_fresh_ones_are_touched():
    pool = PagePool(1000, idle_pages_kept=6)
    for request in range(50):
        keys = [bytes([request, index]) for index in range(3)]
        pages = [pool.take() for _ in keys]
        for page, key in zip(pages, keys, strict=True):
            pool.publish(page, key)
        pool.release(pages)
        assert max(pages) < 9
    assert pool.share(keys) == pages
    assert pool.share([bytes([0, 0])]) == []


def test_broken_logits_fail_only_their_own_request():
    class Broken(PagedRunner):
        def logits(self, context):
            return super().logits(context) * (np.nan if context[0] == 0 else 1)

    engine = Engine(Broken())
    for token in (0, 1):
        engine.submit(token, Request((token,), max_tokens=3))
    events = drain(engine)
    assert isinstance(events[0][-1], GenerationError)
    assert events[1][-1].timings.predicted_n == 3
    assert engine.pool.free_pages == engine.pool.pages


def test_the_log_counts_the_tokens_really_made(caplog):
    caplog.set_level(logging.INFO, "halfbyte")
    engine = Engine(PagedRunner())
    engine.submit(0, Request((1, 2, 3), max_tokens=100, sampling=Sampling(seed=7)))
    for _ in range(5):
        engine.step()
    engine.cancel(0)
    line = r"Output generated in \d+\.\d\d seconds \(\d+\.\d\d tokens/s, 5 tokens, context 3, seed 7\)"
    assert [bool(re.fullmatch(line, message)) for message in caplog.messages] == [True]
