"""Real windowed and recurrent models give one text, whatever the engine reuses."""

import random
from dataclasses import replace

import pytest

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.cpu import CpuBackend
from halfbyte.modules.engine.core import Engine
from halfbyte.modules.engine.request import Request, Sampling
from halfbyte.modules.model.load import load_model
from halfbyte.modules.model.offload import OffloadRunner
from halfbyte.modules.model.options import LoadOptions
from halfbyte.modules.model.plan import plan_load
from tests.engine.fakes import always_draft, drain, run, scores_of
from tests.loaders.test_transformers_state import build
from tests.scale.steps import lazy_model, plan_of
from tests.shared import shared_path
from tests.tiny_models import edit_json


def load(family, sequences):
    folder = shared_path(f"families/{family}")
    options = LoadOptions(model=family, model_dir=folder.parent, kernels="cpu", threads=1, context_size=512)
    return load_model(plan_load(options), max_rows=64, sequences=sequences).runner


def follows_a_chat(runner, **options):
    """The scores of a prompt, its next turn and a regenerated reply, and the tokens that each reused."""
    engine, first = Engine(runner, **options), tuple(range(5, 125))
    events = []
    for index in range(3):
        reply = [token.id for token in scores_of(events[0])] if index == 1 else []
        request = Request((*first, *reply, *reply[:3]), 12, Sampling(temperature=0), logprobs=0)
        events.append(run(engine, request))
    return list(map(scores_of, events)), [each[-1].timings.cache_n for each in events]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma4", "qwen3_5"])
def test_every_stage_of_an_offloaded_model_resumes(family):
    model, backend = lazy_model(shared_path(f"families/{family}")), CpuBackend(1)
    limits = Limits(32, 256, 16, None, 8 if model.spec.cache.window else None, 8)
    staged = OffloadRunner(model, [(backend, layers) for layers in model.spec.layer_groups], limits)
    expected, _ = follows_a_chat(model.runner(backend, limits), reuse_prefixes=False)
    assert follows_a_chat(staged) == (expected, [0, 128, 96])


@pytest.mark.slow
def test_a_recurrent_model_resumes_through_transformers(tmp_path):
    folder = build(tmp_path, "bamba")
    edit_json(folder / "config.json", max_position_embeddings=256)
    runner = load_model(plan_of(folder, kernels="reference", threads=1)).runner
    expected, _ = follows_a_chat(runner, reuse_prefixes=False)
    actual, reused = follows_a_chat(runner, speculate=7)
    assert reused == [0, 128, 96]
    for tokens, plain in zip(actual, expected, strict=True):
        assert [each.logprob for each in tokens] == pytest.approx([each.logprob for each in plain], abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5", "lfm2", "gemma4"])
def test_reuse_guesses_and_preemption_change_no_score(family, monkeypatch):
    always_draft(monkeypatch)
    runner, rng = load(family, 2), random.Random(0)
    assert runner.limits.window_pages or runner.limits.slots > 1

    def text(length):
        return tuple(rng.choices(range(5, runner.spec.vocab_size), k=length))

    def ask(prompt, max_tokens=40):
        return Request(prompt, max_tokens, Sampling(seed=1, temperature=0.5), logprobs=0)

    def plain(request):
        return scores_of(run(Engine(runner, reuse_prefixes=False), request))

    first = ask(text(330))
    reply = tuple(token.id for token in plain(first))
    turns = [first, first, ask(first.prompt + reply + text(20)), ask(first.prompt[:100] + text(30))]
    expected = list(map(plain, turns))
    for options in (
        {},
        {"speculate": 4, "draft": load(family, 1)},
        {"speculate": 3, "draft": load("lfm2", 1)},
    ):
        engine = Engine(runner, **options)
        events = [run(engine, request) for request in turns]
        assert list(map(scores_of, events)) == expected
        assert [each[-1].timings.cache_n for each in events] == [0, 288, 352, 64]

    crowd = [ask(text(length), 60) for length in (250, 250, 250, 120)]
    expected = list(map(plain, crowd))
    runner.limits = replace(runner.limits, pages=18)
    engine = Engine(runner)
    for request_id, request in enumerate(crowd):
        engine.submit(request_id, request)
    assert [scores_of(events) for _, events in sorted(drain(engine).items())] == expected
    assert engine.take_activity().preemptions
