"""Real windowed and recurrent models on the native kernels give one text, whatever the engine reuses."""

import random
from dataclasses import replace

import pytest

from halfbyte.modules.engine.core import Engine
from halfbyte.modules.engine.request import Request, Sampling
from halfbyte.modules.model.load import load_model
from halfbyte.modules.model.options import LoadOptions
from halfbyte.modules.model.plan import plan_load
from tests.engine.fakes import drain, run, scores_of
from tests.shared import shared_path


def load(family, sequences):
    folder = shared_path(f"families/{family}")
    options = LoadOptions(model=family, model_dir=folder.parent, kernels="cpu", threads=1, context_size=512)
    return load_model(plan_load(options), max_rows=64, sequences=sequences).runner


@pytest.mark.slow
@pytest.mark.parametrize("family", ["gemma3", "qwen3_5", "lfm2", "gemma4"])
def test_reuse_guesses_and_preemption_change_no_score(family, monkeypatch):
    monkeypatch.setattr("halfbyte.modules.engine.draft.worthwhile_guesses", lambda rates, cost: len(rates))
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
    turns = [first, ask(first.prompt + reply + text(20)), first, ask(first.prompt[:100] + text(30))]
    expected = list(map(plain, turns))
    for options in (
        {},
        {"speculate": 4, "draft": load(family, 1)},
        {"speculate": 3, "draft": load("lfm2", 1)},
    ):
        engine = Engine(runner, **options)
        events = [run(engine, request) for request in turns]
        assert list(map(scores_of, events)) == expected
        assert [each[-1].timings.cache_n for each in events] == [0, 352, 288, 64]

    crowd = [ask(text(length), 60) for length in (250, 250, 250, 120)]
    expected = list(map(plain, crowd))
    runner.limits = replace(runner.limits, pages=18)
    engine = Engine(runner)
    for request_id, request in enumerate(crowd):
        engine.submit(request_id, request)
    assert [scores_of(events) for _, events in sorted(drain(engine).items())] == expected
    assert engine.take_activity().preemptions
