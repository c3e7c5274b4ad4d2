"""A real 4-bit model on the native kernels gives one text, whatever else is running."""

import random

import pytest

from halfbyte.modules.engine.core import Engine
from halfbyte.modules.engine.request import Grammar, Request, Sampling
from halfbyte.modules.model.load import load_model
from halfbyte.modules.model.options import LoadOptions
from halfbyte.modules.model.plan import plan_load
from tests.engine.fakes import drain, run, scores_of, text_of
from tests.tiny_models import VOCAB_SIZE, build_model

EVERYTHING = Sampling(
    seed=3,
    temperature=1.2,
    min_p=0.01,
    typical_p=0.95,
    repetition_penalty=1.1,
    frequency_penalty=0.2,
    no_repeat_ngram_size=3,
    dry_multiplier=0.8,
    xtc_probability=0.5,
    xtc_threshold=0.02,
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = build_model(tmp_path_factory.mktemp("models") / "tiny")
    options = LoadOptions(model="tiny", model_dir=folder.parent, bits=4, kernels="cpu", threads=1)
    return load_model(plan_load(options), max_rows=64, sequences=4)


@pytest.mark.parametrize("sampling", [Sampling(temperature=0), Sampling(seed=1, top_p=0.9), EVERYTHING])
@pytest.mark.parametrize("grammar", [None, Grammar("grammar", "root ::= [a-z ]+")])
def test_alone_among_fifteen_others_and_from_a_cached_prefix(model, sampling, grammar):
    rng = random.Random(0)

    def prompt(length):
        return tuple(rng.choices(range(5, VOCAB_SIZE), k=length))

    request = Request(prompt(100), 40, sampling, logprobs=0, min_tokens=40, grammar=grammar)
    alone = run(Engine(model.runner, model.tokenizer), request)

    engine = Engine(model.runner, model.tokenizer)
    for request_id in range(16):
        other = Request(prompt(rng.randint(1, 90)), 50, ignore_eos=True)
        engine.submit(request_id, request if request_id == 7 else other)
    among = drain(engine)[7]
    cached = run(engine, request)

    assert [events[-1].timings.cache_n for events in (alone, among, cached)] == [0, 0, 96]
    assert scores_of(alone) == scores_of(among) == scores_of(cached) and len(scores_of(alone)) == 40
    assert text_of(alone) == text_of(among) == text_of(cached)
