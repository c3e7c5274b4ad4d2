"""The engine's windows and slots, on a model whose logits are wrong whenever they are."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.batch import PAGE_TOKENS
from halfbyte.kernels.step_profile import CPU_STEPS
from halfbyte.loaders.cache_shape import CacheShape
from halfbyte.modules.engine.core import Engine
from halfbyte.modules.engine.events import Finished
from halfbyte.modules.engine.request import Request, Sampling
from halfbyte.modules.engine.sampling.sampler import SamplerContext, log_softmax, sample
from halfbyte.modules.model.cache_size import cache_bytes, window_pages_for
from halfbyte.modules.model.memory import Capacity, fit_limits_across, least_limits
from halfbyte.modules.quantize.perplexity import measure_perplexity
from tests.draft_heads import watch_guesses
from tests.engine.cache.strict_runner import KINDS, MIB, StrictRunner
from tests.engine.fakes import always_draft, drain, run, scores_of, without_lookup
from tests.engine.test_gpu_steps import GPU_STEPS

CONTEXT = 7 * PAGE_TOKENS
LETTERS = tuple(b"abcdefghij" * 30)


def alone(runner, request):
    """The tokens and logprobs of a request, with no engine."""
    tokens, hashes, context = list(request.prompt), [], SamplerContext(len(request.prompt))
    scores = [(tokens[0], None)] if request.echo else []
    end = min(len(tokens) + request.max_tokens, runner.limits.max_positions)
    for position in range(1 if request.echo else len(tokens), end):
        logits = runner.logits_alone(tokens[:position], hashes)
        logprobs = log_softmax(logits)
        if position == len(tokens):
            tokens.append(sample(logits, request.sampling, tokens, request.sampling.seed, context))
        scores.append((tokens[position], float(logprobs[tokens[position]])))
    return scores


def scored(events):
    return [(token.id, token.logprob) for token in scores_of(events)]


@st.composite
def runners(draw, profiles=(CPU_STEPS, GPU_STEPS), **options):
    cache = draw(st.sampled_from(list(KINDS.values())))
    if draw(st.booleans()):  # so large that the budget binds
        cache = replace(cache, window_bytes=cache.window_bytes * 2 * MIB, state_bytes=cache.state_bytes * MIB)
    limits = Limits(
        max_rows=draw(st.sampled_from([3, 32, 50, 200])),
        max_positions=CONTEXT,
        pages=draw(st.sampled_from([7, 10, 30])),
        window_pages=window_pages_for(cache.window, 1) + draw(st.sampled_from([0, 1, 5, 9, 30])),
        slots=draw(st.sampled_from([1, 2, 4, 7, 20])),
    )
    limits = limits if cache.window else replace(limits, window_pages=None)
    return StrictRunner(cache, limits, draw(st.sampled_from(profiles)), **options)


@st.composite
def requests(draw):
    # Few different pages, so that prompts share prefixes.
    pages = draw(st.lists(st.sampled_from([0, 0, 0, 1]), min_size=7, max_size=7))
    tokens = [token for page in pages for token in LETTERS[page : page + PAGE_TOKENS]]
    return Request(
        tuple(tokens[: draw(st.sampled_from([1, 31, 32, 33, 64, 80, 97, 130, 160, CONTEXT - 1]))]),
        max_tokens=draw(st.sampled_from([0, 1, 5, 40, 70])),
        # A GPU knows nothing of the penalty, so it predicts some tokens wrongly.
        sampling=Sampling(
            temperature=draw(st.sampled_from([0, 0.7])), seed=1, presence_penalty=draw(st.integers(0, 1))
        ),
        logprobs=0,
        echo=draw(st.sampled_from([False, False, False, True])),
    )


@pytest.mark.slow
@settings(max_examples=100)
@given(
    runner=runners(),
    jobs=st.lists(
        st.tuples(requests(), st.sampled_from([0, 0, 3, 20, 60]), st.none() | st.integers(0, 60)),
        min_size=1,
        max_size=5,
    ),
    speculate=st.sampled_from([0, 3, 40]),
    draft=st.none() | runners([CPU_STEPS], sureness=5, weight_bytes=1),
)
def test_nothing_changes_a_result_and_all_memory_returns(runner, jobs, speculate, draft):
    engine = Engine(runner, speculate=speculate, draft=draft)
    state, events = engine.state, defaultdict(list)
    for step in range(5000):
        for request_id, (request, start, patience) in enumerate(jobs):
            if step == start:
                engine.submit(request_id, request)
            if patience is not None and step == start + patience:
                events[request_id] += engine.cancel(request_id)
        for request_id, event in engine.step():
            events[request_id].append(event)
        assert state.snapshots.retained_bytes <= state.snapshots.budget_bytes
        if step > 60 and not engine.busy:
            break
    assert not engine.busy
    for request_id, (request, _, _) in enumerate(jobs):
        actual, expected, last = scored(events[request_id]), alone(runner, request), events[request_id][-1]
        assert isinstance(last, Finished)
        assert actual == (expected[: len(actual)] if last.reason == "cancelled" else expected)

    # The next turn runs on the snapshots that the last job has left.
    reply = [token for token, _ in actual[len(request.prompt) * request.echo :]]
    following = replace(request, prompt=(*request.prompt, *reply, 1)[: CONTEXT - 1], max_tokens=3, echo=False)
    assert scored(run(engine, following)) == alone(runner, following)
    assert (engine.pool.free_pages, state.window_pages.used, state.slots.used) == (runner.limits.pages, 0, 0)


@pytest.mark.slow
@settings(max_examples=15)
@given(
    draft=runners([CPU_STEPS], sureness=5, weight_bytes=1),
    jobs=st.lists(st.tuples(requests(), st.integers(0, 9)), min_size=2, max_size=4),
)
def test_a_shared_draft_guesses_from_each_requests_own_text(draft, jobs):
    engine = Engine(StrictRunner.fitted(KINDS["recurrent"], CONTEXT), speculate=3, draft=draft)
    with pytest.MonkeyPatch.context() as patch:
        always_draft(patch)
        seen = watch_guesses(patch)
        for request_id, (request, pause) in enumerate(jobs):
            engine.submit(request_id, replace(request, max_tokens=40, echo=False))
            for _ in range(pause):
                engine.step()
        drain(engine)
    hashes = defaultdict(list)
    for sequence, known, guesses, logits in seen:
        text, own = [*sequence.tokens[:known], *guesses], hashes[sequence]
        assert (logits.numpy() == draft.logits_alone(text, own)).all()
        del own[known:]


@pytest.mark.parametrize("kind", ["windows", "both"])
def test_a_windows_memory_stops_growing_in_a_long_prompt_and_a_long_reply(kind):
    runner = StrictRunner.fitted(KINDS[kind])
    engine, window = Engine(runner, reuse_prefixes=False), KINDS[kind].window
    run(engine, Request((7,) * 1500, 300))
    assert engine.state.window_pages.touched <= window_pages_for(window, runner.limits.max_rows)


def test_decode_updates_its_state_in_place_but_after_a_snapshot():
    runner = StrictRunner.fitted(KINDS["recurrent"])
    engine = Engine(runner)
    run(engine, Request((7,) * 10, 200))
    moved = [int(batch.positions[0]) for batch in runner.batches[1:] if batch.slots[0] != batch.saves[0]]
    assert moved == [32, 64, 96, 128, 160, 192]
    assert engine.state.slots.touched == 3


def test_snapshots_do_not_cut_a_chunk():
    runner = StrictRunner.fitted(KINDS["both"], max_rows=512)
    run(Engine(runner), Request((7,) * 500, 1))
    [batch] = runner.batches
    assert (np.flatnonzero(batch.saves >= 0) + 1).tolist() == [224, 480, 500]


@pytest.mark.parametrize("kind", ["windows", "recurrent"])
@pytest.mark.parametrize("pages", [12, 13])
def test_a_preempted_sequence_resumes_from_its_snapshot_unless_it_has_lost_pages(kind, pages):
    cache = KINDS[kind]
    runner = StrictRunner(cache, Limits(64, CONTEXT, pages, None, 20 if cache.window else None, 8))
    engine = Engine(runner)
    both = [Request((first, 2), 200, Sampling(seed=1), logprobs=0) for first in (0, 1)]
    for request_id, request in enumerate(both):
        engine.submit(request_id, request)
    events = drain(engine)
    assert engine.take_activity().preemptions == 1
    assert [scored(events[index]) for index in (0, 1)] == [alone(runner, request) for request in both]
    assert (runner.rows == 2 * 201) == (pages == 13)


@pytest.mark.parametrize("kind", ["windows", "both"])
@pytest.mark.parametrize("draft_kind", [None, "windows alone", "recurrent"])
def test_right_guesses_save_steps(kind, draft_kind, monkeypatch):
    if draft_kind:
        without_lookup(monkeypatch)
    runner = StrictRunner.fitted(KINDS[kind], sureness=50)
    draft = draft_kind and StrictRunner.fitted(KINDS[draft_kind], sequences=1, sureness=50, weight_bytes=1)
    request = Request(LETTERS[:20], 200, Sampling(seed=1), logprobs=0)
    assert scored(run(Engine(runner, speculate=7, draft=draft), request)) == alone(runner, request)
    assert len(runner.batches) < 35
    assert not draft or draft.rows < 230


def test_a_recurrent_draft_takes_back_wrong_guesses_and_computes_nothing_twice(monkeypatch):
    always_draft(monkeypatch)
    runner = StrictRunner.fitted(KINDS["recurrent"], sureness=3)
    draft = StrictRunner.fitted(KINDS["both"], sequences=1, sureness=3, weight_bytes=1)
    request = Request(LETTERS[:100], 100, Sampling(temperature=0), logprobs=0)
    tokens = [
        *request.prompt,
        *(token for token, _ in scored(run(Engine(runner, speculate=3, draft=draft), request))),
    ]
    checks = [batch for batch in runner.batches[1:] if len(batch.tokens) > 1]
    for batch in checks:
        text = [*tokens[: batch.positions[0]], *batch.tokens.tolist()]
        assert text[-1] == draft.logits_alone(text[:-1], []).argmax()
    assert 30 < len(checks) < 99 and draft.rows <= 100 + 4 * len(checks)


@pytest.mark.parametrize("kind", ["windows", "both"])
@pytest.mark.parametrize("draft_kind", [None, "recurrent"])
def test_right_guesses_save_steps_in_company(kind, draft_kind, monkeypatch):
    if draft_kind:
        without_lookup(monkeypatch)
    runner = StrictRunner.fitted(KINDS[kind], sureness=50)
    draft = draft_kind and StrictRunner.fitted(KINDS[draft_kind], sequences=4, sureness=50, weight_bytes=1)
    engine = Engine(runner, speculate=7, draft=draft)
    three = [Request(LETTERS[index:25], 80, Sampling(seed=1), logprobs=0) for index in range(3)]
    for request_id, request in enumerate(three):
        engine.submit(request_id, request)
    events = drain(engine)
    assert [scored(events[index]) for index in range(3)] == [alone(runner, request) for request in three]
    assert len(runner.batches) < 30
    assert not draft or (draft.rows < 3 * 110 and len(draft.batches) < 90)


def test_a_gpu_runs_ahead_and_survives_wrong_predictions():
    runner = StrictRunner.fitted(KINDS["both"], profile=GPU_STEPS)
    request = Request(LETTERS[:20], 60, Sampling(temperature=0, presence_penalty=1, seed=1), logprobs=0)
    assert scored(run(Engine(runner), request)) == alone(runner, request)
    assert any(batch.device_tokens is not None for batch in runner.batches) and len(runner.batches) > 60


def test_scarce_slots_make_requests_wait():
    runner = StrictRunner(KINDS["recurrent"], Limits(64, CONTEXT, 100, slots=6))
    engine = Engine(runner)
    for request_id in range(8):
        engine.submit(request_id, Request((request_id,), 5))
    assert len(drain(engine)) == 8
    assert max(len(batch.slots) for batch in runner.batches) == 3


def test_perplexity_reuses_the_few_window_pages_that_there_are():
    runner = StrictRunner.fitted(KINDS["both"], context=512, sequences=1, spare_bytes=0, max_rows=50)
    whole = StrictRunner(KINDS["both"], Limits(512, 512, 16))
    windows = [list(LETTERS), list(LETTERS[3:])]
    assert runner.limits.window_pages == 5
    assert measure_perplexity(runner, windows).perplexity == pytest.approx(
        measure_perplexity(whole, windows).perplexity, rel=1e-5
    )


@given(
    parts=st.lists(st.sampled_from([CacheShape(), *KINDS.values()]), min_size=1, max_size=3),
    spares=st.lists(st.integers(0, 400_000), min_size=3, max_size=3),
    context=st.sampled_from([100, 2048]),
)
@settings(max_examples=50)
def test_limits_hold_one_context_and_otherwise_fit_every_memory(parts, spares, context):
    cache, capacity = sum(parts, CacheShape()), Capacity(context, None, 16)
    memories = list(zip(parts, spares, strict=False))
    limits, least = (
        fit_limits_across(cache, capacity, CPU_STEPS, memories),
        least_limits(cache, capacity, CPU_STEPS),
    )
    assert limits.pages >= least.pages and limits.slots >= least.slots
    assert (limits.window_pages or 0) >= (least.window_pages or 0)
    for part, spare in memories:
        assert cache_bytes(part, limits) <= max(spare, cache_bytes(part, least))


@pytest.mark.parametrize("kind", KINDS)
def test_as_many_full_windows_run_at_once_as_were_asked_for(kind):
    runner = StrictRunner.fitted(KINDS[kind], sequences=5)
    engine = Engine(runner)
    for request_id in range(5):
        engine.submit(request_id, Request((request_id,) * 100, 12))
    drain(engine)
    assert max(len(batch.slots) for batch in runner.batches) == 5


@pytest.mark.parametrize("kind", KINDS)
def test_one_contexts_snapshots_come_before_a_second_context(kind):
    cache = KINDS[kind]
    single = StrictRunner.fitted(cache, sequences=1).limits
    tight = StrictRunner.fitted(cache, spare_bytes=cache_bytes(cache, single)).limits
    assert (tight.window_pages, tight.slots) == (single.window_pages, single.slots)


def test_the_warning_counts_a_window_once(caplog):
    cache = CacheShape(full_bytes=1, window_bytes=10, window=64)
    StrictRunner.fitted(cache, spare_bytes=7 * 320 + 1024)
    assert "past 1024 tokens of the 2048-token context" in caplog.text
