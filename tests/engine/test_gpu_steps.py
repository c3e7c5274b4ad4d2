"""Shortlists and steps that run ahead, against the same engine with whole rows and one step at a time."""

import zlib
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from halfbyte.kernels.step_profile import CPU_STEPS, StepProfile, combine_profiles
from halfbyte.modules.engine.core import Engine
from halfbyte.modules.engine.errors import GenerationError
from halfbyte.modules.engine.events import Delta, Finished
from halfbyte.modules.engine.request import Request, Sampling
from halfbyte.modules.engine.sampling import sampler
from halfbyte.modules.engine.sampling.device_logits import DeviceLogits
from halfbyte.modules.engine.sampling.shortlist import RowNeeds, sample_shortlist, shortlist_size
from halfbyte.modules.engine.scheduler import MAX_RUNNING, SCORED_ROWS
from halfbyte.modules.model.memory import ENGINE_OUTPUTS
from tests.engine.fakes import ByteTokenizer, PagedRunner, drain, run, text_of

GPU_STEPS = StepProfile(
    max_rows=2048, prefill_rows_beside_decode=512, row_cost=0.03, logits_on_gpu=True, takes_device_tokens=True
)
VOCABULARY = 5000


class Spelling(ByteTokenizer):
    def token_bytes(self, token):
        return b"%d " % token


class Model(PagedRunner):
    """Logits with a long tail and many ties. Like a real program, it overwrites them at each step."""

    def __init__(self, profile, spread=3.0, **limits):
        super().__init__(vocab_size=VOCABULARY, **limits)
        self.profile, self._spread = profile, spread
        self._buffer = torch.empty(self.limits.max_rows, VOCABULARY)
        self._favourites = np.random.default_rng(0).standard_normal(VOCABULARY, np.float32)

    def logits(self, context):
        own = np.random.default_rng(zlib.crc32(np.array(context, np.int32).tobytes()))
        logits = (self._favourites + own.standard_normal(VOCABULARY, np.float32) / 2) * self._spread
        return (logits * 16).round() / 16

    def forward(self, batch):
        if batch.device_tokens is not None:
            assert self.profile.takes_device_tokens
            batch = replace(batch, tokens=batch.device_tokens.numpy().astype(np.int32))
        logits = torch.from_numpy(super().forward(batch).numpy(force=True))
        return self._buffer.fill_(torch.nan)[: len(logits)].copy_(logits)

    @property
    def steps_ahead(self):
        return sum(batch.device_tokens is not None for batch in self.batches)


def maybe(default, *others):
    return st.sampled_from([default] * 2 * len(others) + list(others))


SAMPLINGS = st.builds(
    Sampling,
    temperature=st.sampled_from([0, 0.01, 0.7, 1, 2]),
    top_k=maybe(0, 1, 40, 1000, 6000),
    top_p=st.sampled_from([0, 0.5, 0.9, 0.99, 1]),
    min_p=maybe(0, 1e-6, 0.05),
    typical_p=maybe(1, 0.8),
    repetition_penalty=maybe(1, 0.5, 1.2, 50),
    presence_penalty=maybe(0, -5, 1),
    frequency_penalty=maybe(0, 0.5),
    no_repeat_ngram_size=maybe(0, 1),
    dry_multiplier=maybe(0, 0.8),
    xtc_probability=maybe(0, 0.5),
    temperature_last=st.booleans(),
    logit_bias=maybe((), ((7, 30.0),), ((7, -3.0),)),
    banned_tokens=maybe((), tuple(range(0, VOCABULARY, 2))),
    seed=st.integers(0, 99),
)
REQUESTS = st.builds(
    Request,
    st.sampled_from([(1,), (2,) * 31, (2,) * 32, (2,) * 70]),
    st.sampled_from([1, 2, 12, 40, None]),
    SAMPLINGS,
    stop=maybe((), ("7 ",)),
    min_tokens=maybe(0, 5),
    logprobs=maybe(None, 1),
)


def results(events):
    return [event.reason if isinstance(event, Finished) else event for event in events]


@settings(max_examples=60)
@given(
    jobs=st.lists(st.tuples(REQUESTS, st.integers(0, 12), maybe(None, 3, 20)), min_size=1, max_size=4),
    pages=st.integers(3, 9),
    spread=st.sampled_from([1.0, 3.0]),
    speculate=maybe(0, 4),
)
def test_a_gpu_gives_the_hosts_tokens_in_any_company_and_every_page_returns(jobs, pages, spread, speculate):
    sizes = {"spread": spread, "pages": pages, "max_positions": 96}
    engine, events = Engine(Model(GPU_STEPS, **sizes), Spelling(), speculate=speculate), defaultdict(list)
    for step in range(2000):
        for request_id, (request, start, patience) in enumerate(jobs):
            if step == start:
                engine.submit(request_id, request)
            if patience is not None and step == start + patience:
                engine.cancel(request_id)
        for request_id, event in engine.step():
            events[request_id].append(event)
        if step > 12 and not engine.busy:
            break
    assert not engine.busy and engine.pool.free_pages == pages
    for request_id, (request, _, patience) in enumerate(jobs):
        actual = results(events[request_id])
        expected = results(run(Engine(Model(CPU_STEPS, **sizes), Spelling()), request))
        assert actual == (expected if patience is None else expected[: len(actual)])


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(temperature=0),
        Sampling(temperature=0, repetition_penalty=1.1),
        Sampling(temperature=0.7, top_p=0.9, seed=1),
        Sampling(temperature=0.8, top_k=40, top_p=0.95, min_p=0.05, repetition_penalty=1.1, seed=1),
        Sampling(min_p=0.05, seed=1),
    ],
)
def test_the_usual_samplers_seldom_fetch_a_whole_row(sampling, monkeypatch):
    fetched, fetch = [], DeviceLogits._whole_row
    monkeypatch.setattr(DeviceLogits, "_whole_row", lambda *given: fetched.append(1) or fetch(*given))
    rows = DeviceLogits.rows
    kinds = set()
    monkeypatch.setattr(
        DeviceLogits, "rows", lambda self: [kinds.add(type(one)) or one for one in rows(self)]
    )
    run(Engine(Model(GPU_STEPS)), Request((1,), 100, sampling))
    assert np.ndarray not in kinds and len(fetched) <= 10


@pytest.mark.parametrize(
    "fields", [{"temperature": 0}, {}, {"temperature": 0.7, "top_p": 0.9}, {"top_k": 40, "min_p": 0.05}]
)
def test_nearly_every_decode_step_is_queued_before_the_last_is_sampled(fields):
    model = Model(GPU_STEPS)
    engine = Engine(model)
    for stream in range(4):
        engine.submit(stream, Request((stream,), 100, Sampling(seed=stream, **fields)))
    drain(engine)
    assert model.steps_ahead >= 95 and len(model.batches) <= 102


def test_a_lone_request_runs_ahead_while_nothing_is_guessed_and_guesses_once_it_repeats():
    class Counting(Model):
        """Counts to 100, and starts again."""

        def logits(self, context):
            logits = np.zeros(VOCABULARY, np.float32)
            logits[(context[-1] + 1) % 100] = 1
            return logits

    model = Counting(GPU_STEPS)
    events = run(Engine(model, Spelling(), speculate=7), Request((0,), 199, Sampling(temperature=0)))
    assert text_of(events).split() == [str(number % 100) for number in range(1, 200)]
    assert model.steps_ahead >= 95 and len(model.batches) < 125


def test_a_request_that_the_gpu_keeps_mispredicting_stops_wasting_steps():
    model = Model(GPU_STEPS)
    run(Engine(model), Request((1,), 200, Sampling(temperature=0, no_repeat_ngram_size=1)))
    assert 0 < model.steps_ahead < 30 and len(model.batches) <= 210


def test_an_id_that_is_used_again_gets_nothing_from_a_queued_step():
    engine, request = Engine(Model(GPU_STEPS), Spelling()), Request((1,), 9, Sampling(temperature=0))
    engine.submit(0, replace(request, prompt=(2,)))
    for _ in range(4):
        engine.step()
    engine.cancel(0)
    assert text_of(run(engine, request)) == text_of(run(Engine(Model(CPU_STEPS), Spelling()), request))


@pytest.mark.parametrize("damage", [np.nan, np.inf])
@pytest.mark.parametrize("sampling", [Sampling(temperature=0), Sampling(top_p=0.9), Sampling()])
def test_logits_that_are_not_finite_fail_their_request_alone(damage, sampling):
    class Damaged(Model):
        def logits(self, context):
            logits = super().logits(context)
            logits[4000] = damage if context[0] == 1 and len(context) > 4 else 0
            return logits

    engine = Engine(Damaged(GPU_STEPS), Spelling())
    for stream in (1, 2):
        engine.submit(stream, Request((stream,), 9, sampling, ignore_eos=True))
    events = drain(engine)
    assert isinstance(events[1][-1], GenerationError)
    assert [type(event) for event in events[2]] == [Delta] * 9 + [Finished]


@given(st.integers(0, 999), st.floats(-2e-6, 2e-6), st.floats(-1e-7, 1e-7), st.integers(0, 30))
def test_a_nucleus_that_ends_within_rounding_of_a_token_is_left_to_the_whole_row(seed, error, offset, last):
    logits = np.random.default_rng(seed).standard_normal(VOCABULARY, np.float32) * 3
    shares = np.sort(np.exp(sampler.log_softmax(logits).astype(np.float64)))[::-1].cumsum()
    sampling = Sampling(top_p=shares[last] + offset)
    needs = RowNeeds(shortlist_size(sampling, False), False, sampling, 0.0)
    [row] = DeviceLogits(torch.from_numpy(logits)[None], [needs], predicts=False).rows()
    row = row._replace(total=row.total * (1 + error))  # as a GPU that adds in another order may give it
    assert sample_shortlist(row, None, sampling, 1, seed, sampler.NO_CONTEXT) is None


def test_steps_and_guesses_are_sized_by_the_backend():
    def rows(profile):
        model = Model(profile, max_rows=profile.max_rows, max_positions=4096, pages=256)
        engine = Engine(model)
        engine.submit(0, Request((1,) * 2100, 9))
        while not engine.decoding:
            engine.step()
        engine.submit(1, Request((2,) * 1000, 1))
        engine.step()
        return len(model.batches[0].tokens), len(model.batches[-1].tokens) - 1

    assert (rows(CPU_STEPS), rows(GPU_STEPS)) == ((512, 128), (2048, 512))

    def guesses(profile):
        model = Model(profile)
        run(
            Engine(model, speculate=7),
            Request(tuple(range(VOCABULARY - 200, VOCABULARY)), 40, Sampling(seed=0)),
        )
        return sum(len(batch.output_rows) for batch in model.batches) - 40

    assert guesses(replace(CPU_STEPS, row_cost=GPU_STEPS.row_cost)) > guesses(CPU_STEPS)


def test_the_fullest_step_has_room_for_its_logits():
    model = Model(GPU_STEPS, max_rows=2048, pages=400)
    engine = Engine(model)
    for stream in range(63):
        engine.submit(stream, Request((stream,), 9))
    engine.step()
    engine.submit(63, Request((1,) * 200, 1, echo=True, logprobs=0))
    drain(engine)
    assert max(len(batch.output_rows) for batch in model.batches) == ENGINE_OUTPUTS - 1
    assert MAX_RUNNING + SCORED_ROWS <= ENGINE_OUTPUTS


def test_a_model_that_is_partly_on_the_cpu_steps_as_the_cpu_does():
    assert combine_profiles([CPU_STEPS, GPU_STEPS], True) == replace(CPU_STEPS, logits_on_gpu=True)
    assert combine_profiles([GPU_STEPS] * 2, True) == replace(GPU_STEPS, takes_device_tokens=False)
