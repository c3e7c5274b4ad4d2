import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import (
    MinPLogitsWarper,
    NoRepeatNGramLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
    TypicalLogitsWarper,
)

from halfbyte.modules.engine.errors import GenerationError, RequestError
from halfbyte.modules.engine.request import SAMPLING_RANGES, Sampling
from halfbyte.modules.engine.sampling.penalties import penalize
from halfbyte.modules.engine.sampling.sampler import SamplerContext, sample, sampled_logprobs, top_ids

SEEN = [3, 5, 5, 17, 40]


def random_logits(vocab_size, spread):
    return np.random.default_rng(vocab_size).standard_normal(vocab_size, np.float32) * spread


def transformers_probabilities(logits, sampling):
    processors = [
        RepetitionPenaltyLogitsProcessor(float(sampling.repetition_penalty)),
        TemperatureLogitsWarper(float(sampling.temperature)),
        TopKLogitsWarper(sampling.top_k or len(logits)),
        TopPLogitsWarper(sampling.top_p),
        MinPLogitsWarper(sampling.min_p),
        *([TypicalLogitsWarper(sampling.typical_p)] if sampling.typical_p < 1 else []),
    ]
    if sampling.temperature_last:
        processors.append(processors.pop(1))
    scores = torch.tensor(logits, dtype=torch.float64)[None]
    for processor in processors:
        scores = processor(torch.tensor([SEEN]), scores)
    return scores[0].softmax(0).numpy()


@pytest.mark.parametrize(("vocab_size", "spread"), [(50, 1), (5000, 0.1), (49152, 4)])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0.3},
        {"top_k": 1},
        {"top_k": 40},
        {"top_k": 10**6},
        {"top_p": 0.0},
        {"top_p": 0.5},
        {"top_p": 0.9, "temperature": 0.7},
        {"top_p": 0.999, "temperature": 1.5},
        {"min_p": 0.1},
        {"min_p": 1.0},
        {"typical_p": 0.3},
        {"typical_p": 0.9, "min_p": 0.02, "top_p": 0.95, "temperature": 1.3},
        {"min_p": 0.05, "temperature": 3, "temperature_last": True},
        {"repetition_penalty": 1.8},
        {"repetition_penalty": 0.5, "temperature": 2, "top_k": 20, "top_p": 0.8},
    ],
    ids=str,
)
def test_distribution_matches_transformers(vocab_size, spread, settings):
    logits, sampling = random_logits(vocab_size, spread), Sampling(**settings)
    expected = transformers_probabilities(logits, sampling)
    actual = np.exp(sampled_logprobs(logits, sampling, SEEN, 0))
    assert np.abs(actual - expected).sum() < 1e-5


@pytest.mark.parametrize("vocab_size", [50, 5000])
@pytest.mark.parametrize("vary", ["seed", "position"])
def test_draws_follow_the_distribution(vocab_size, vary):
    logits, draws = random_logits(vocab_size, 3), 4000
    expected = transformers_probabilities(logits, Sampling())
    keys = [(index, 0) if vary == "seed" else (0, index) for index in range(draws)]
    tokens = [sample(logits.copy(), Sampling(), range(position), seed) for seed, position in keys]
    observed = np.bincount(tokens, minlength=vocab_size) / draws
    assert np.abs(observed.cumsum() - expected.cumsum()).max() < 1.95 / draws**0.5  # Kolmogorov, p = 0.001


def test_impossible_tokens_are_never_drawn():
    logits = np.full(5000, -np.inf, np.float32)
    logits[[255, 256, 4999]] = 0
    assert {sample(logits.copy(), Sampling(), [], seed) for seed in range(200)} == {255, 256, 4999}


@pytest.mark.parametrize("temperature", [0, 1e-45, 1e-4])
def test_low_temperatures_pick_the_best(temperature):
    logits = random_logits(5000, 10)
    assert sample(logits.copy(), Sampling(temperature=temperature), [], 1) == logits.argmax()


def test_top_ids_keep_ties():
    assert top_ids(np.array([1, 3, 2, 2, 0], np.float32), 2).tolist() == [1, 2, 3]


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_broken_logits_are_an_error(temperature, value):
    logits = random_logits(50, 1)
    logits[7] = value
    with pytest.raises(GenerationError, match="damaged"):
        sample(logits, Sampling(temperature=temperature), [], 1)


TEXTS = st.lists(st.integers(0, 3), min_size=1, max_size=70)


def penalized(tokens, *marks, **settings):
    logits = random_logits(5, 1)
    penalize(logits, Sampling(**settings), tokens, *marks)
    return logits


@given(tokens=TEXTS, size=st.integers(1, 5), last=st.integers(0, 6))
def test_ngram_bans_and_the_penalty_range_match_transformers(tokens, size, last):
    scores = torch.tensor(random_logits(5, 1))[None]
    scores = RepetitionPenaltyLogitsProcessor(1.5)(torch.tensor([tokens[-last:]]), scores)
    scores = NoRepeatNGramLogitsProcessor(size)(torch.tensor([tokens]), scores)
    actual = penalized(
        tokens, repetition_penalty=1.5, repetition_penalty_range=last, no_repeat_ngram_size=size
    )
    assert actual.tolist() == pytest.approx(scores[0].tolist())


def test_presence_and_frequency_count_the_reply_alone():
    logits = penalized([0, 1, 1, 2, 2, 2], 2, presence_penalty=0.5, frequency_penalty=0.25)
    assert random_logits(5, 1) - logits == pytest.approx([0, 0.75, 1.25, 0, 0])


@given(tokens=TEXTS, allowed=st.integers(1, 3), last=st.sampled_from([0, 9]), breakers=st.sets(st.just(3)))
def test_dry_matches_its_definition(tokens, allowed, last, breakers):
    recent, expected = tokens[-last:], random_logits(5, 1)
    for token in set(range(5)) - breakers:
        repeats = [
            length
            for length in range(allowed, min(51, len(recent)))
            if not breakers & set(recent[-length:]) and bytes([*recent[-length:], token]) in bytes(recent)
        ]
        expected[token] -= 0.8 * 1.75 ** (max(repeats) - allowed) if repeats else 0
    settings = {"dry_multiplier": 0.8, "dry_allowed_length": allowed, "dry_penalty_last_n": last}
    assert penalized(tokens, 0, breakers, **settings) == pytest.approx(expected, rel=1e-5, abs=1e-6)


@pytest.mark.parametrize(
    ("threshold", "spared", "left"),
    [(0.1, (), [0, 2]), (0.2, (), [0, 2, 3]), (0.4, (), None), (0.1, (3,), None)],
)
def test_xtc_keeps_the_least_of_the_likely_tokens(threshold, spared, left):
    logits = np.log(np.array([0.05, 0.5, 0.15, 0.3], np.float32))
    sampling, marks = Sampling(xtc_threshold=threshold, xtc_probability=1), SamplerContext(xtc_spared=spared)
    drawn = {sample(logits.copy(), sampling, [], seed, marks) for seed in range(200)}
    assert sorted(drawn) == (left or [0, 1, 2, 3])


def test_xtc_strikes_at_its_probability_whatever_the_token_drawn():
    logits = np.log(np.array([0.6, 0.4], np.float32))
    tokens = [sample(logits.copy(), Sampling(xtc_probability=0.5), [], seed) for seed in range(2000)]
    assert tokens.count(0) / 2000 == pytest.approx(0.3, abs=0.03)


@given(
    st.fixed_dictionaries({}, optional={k: st.sampled_from(v) for k, v in SAMPLING_RANGES.items()}),
    st.booleans(),
)
@pytest.mark.filterwarnings("error")
def test_the_ends_of_every_range_still_give_a_token(settings, temperature_last):
    logits = random_logits(300, 5)
    logits[:100] = -np.inf
    sampling = Sampling(**settings, temperature_last=temperature_last)
    assert sample(logits, sampling, [200, 201] * 40, 1) >= 100


@pytest.mark.parametrize("name", SAMPLING_RANGES)
@pytest.mark.parametrize("value", [-101, float("inf"), float("nan")])
def test_bad_settings_are_named(name, value):
    with pytest.raises(RequestError, match=name):
        Sampling(**{name: value})
