from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from halfbyte.modules.engine.cache.sequence import Sequence
from halfbyte.modules.engine.core import Engine
from halfbyte.modules.engine.events import Delta
from halfbyte.modules.engine.request import Request, Sampling
from halfbyte.modules.engine.speculation.lookup import PromptLookup
from halfbyte.modules.engine.speculation.shares import Costs, Offer, share_rows
from halfbyte.modules.model.draft import suits
from tests.engine.fakes import ByteTokenizer, PagedRunner, always_draft, drain, run, text_of, without_lookup
from tests.server_process import ServerProcess
from tests.tiny_models import build_model, load

PROMPT = tuple(b"abcdefghij" * 2)


class Reciter(PagedRunner):
    """Mostly goes round the letters a to j, straying as the whole context dictates."""

    def __init__(self, sureness, weight_bytes=100, vocab_size=259, **limits):
        super().__init__(vocab_size=vocab_size, **limits)
        self.weight_bytes = weight_bytes
        self._sureness = sureness

    def logits(self, context):
        logits = super().logits(context[-40:])
        logits[97 + (context[-1] - 96) % 10] += self._sureness
        return logits


def results(events):
    """All but the timings."""
    return [event if isinstance(event, Delta) else event.reason for event in events]


@settings(derandomize=True, deadline=None, max_examples=25)
@given(
    sureness=st.sampled_from([3, 5, 8]),
    speculate=st.integers(1, 40),
    draft=st.sampled_from([0, 3, 32]),  # its pages
    pages=st.integers(4, 14),
    max_rows=st.sampled_from([3, 64]),
    sampling=st.builds(
        Sampling,
        temperature=st.sampled_from([0, 0.7]),
        repetition_penalty=st.sampled_from([1, 1.1]),
        seed=st.integers(0, 99),
    ),
    lengths=st.lists(st.one_of(st.none(), st.integers(0, 100)), min_size=1, max_size=4),
    stop=st.sampled_from([(), ("jabcdefghijabcdef",)]),
)
def test_guessing_changes_no_event(sureness, speculate, draft, pages, max_rows, sampling, lengths, stop):
    def generate(**speculation):
        decoder = Reciter(sureness, pages=pages, max_rows=max_rows, max_positions=128)
        engine, outputs = Engine(decoder, ByteTokenizer(), **speculation), []
        for _ in range(2):  # the second round runs on the pages that the first has published
            for index, length in enumerate(lengths):
                prompt = PROMPT[index:] + tuple(text_of(outputs[0]).encode()[:45] if outputs else ())
                engine.submit(index, Request(prompt, length, sampling, stop, logprobs=1))
            outputs += [events for _, events in sorted(drain(engine).items())]
        assert engine.pool.free_pages == pages
        return list(map(results, outputs))

    drafter = (
        Reciter(sureness + 1, weight_bytes=5, max_positions=90, max_rows=7, pages=draft) if draft else None
    )
    assert generate(speculate=speculate, draft=drafter) == generate()


@pytest.mark.parametrize("draft", [None, Reciter(50, weight_bytes=5, vocab_size=250)])
def test_right_guesses_save_steps(draft, monkeypatch):
    if draft:
        without_lookup(monkeypatch)
    decoder = Reciter(50)
    events = run(Engine(decoder, ByteTokenizer(), speculate=7, draft=draft), Request(PROMPT, 200))
    assert text_of(events) == "abcdefghij" * 20
    assert len(decoder.batches) < 35


@pytest.mark.parametrize("draft", [None, Reciter(50, weight_bytes=5)])
def test_wrong_guesses_are_soon_given_up(draft):
    decoder = Reciter(0)
    run(Engine(decoder, speculate=7, draft=draft), Request(PROMPT, 200, Sampling(seed=1)))
    assert sum(len(batch.tokens) for batch in decoder.batches[1:]) < 230


def together(decoder, requests, **speculation):
    """The texts, and for each step after the first, each sequence's rows."""
    engine = Engine(decoder, ByteTokenizer(), **speculation)
    for request_id, request in enumerate(requests):
        engine.submit(request_id, request)
    texts = [text_of(events) for _, events in sorted(drain(engine).items())]
    return texts, [np.diff(batch.starts).tolist() for batch in decoder.batches[1:]]


def test_the_rows_go_to_the_request_whose_guesses_come_true():
    noise = Request(PROMPT, 100, Sampling(temperature=1000, seed=1), ignore_eos=True)
    texts, steps = together(Reciter(50), [noise, Request(PROMPT, 200)], speculate=7)
    shared = [rows for rows in steps if len(rows) == 2]
    assert texts[1] == "abcdefghij" * 20 and len(shared) < 35
    assert sum(rows[0] - 1 for rows in shared) < 5


@pytest.mark.parametrize("draft", [None, Reciter(50, weight_bytes=5)])
def test_a_crowd_leaves_no_row_for_guesses(draft):
    decoder = Reciter(50, max_rows=1024, pages=96)
    _, steps = together(decoder, [Request(PROMPT, 12)] * 32, speculate=7, draft=draft)
    assert steps == [[1] * 32] * 11
    assert not draft or not draft.batches


def test_nothing_is_guessed_beside_a_prompt():
    requests = [Request(PROMPT, 100), Request(PROMPT[1:] * 10, 1)]
    _, steps = together(Reciter(50, max_rows=32), requests, speculate=7)
    assert {rows[0] for rows in steps if len(rows) == 2} == {1} and [8] in steps


def test_a_request_that_the_draft_has_no_room_for_gets_its_turn_later(monkeypatch):
    without_lookup(monkeypatch)
    draft = Reciter(50, weight_bytes=5, pages=4)
    requests = [Request((PROMPT * 3)[index:], 60) for index in range(2)]
    texts, steps = together(Reciter(50, max_rows=128), requests, speculate=7, draft=draft)
    assert texts == ["abcdefghij" * 6] * 2
    shared, alone = ([rows for rows in steps if len(rows) == count] for count in (2, 1))
    assert len(shared) < 20 and {rows[1] for rows in shared} == {1} and len(alone) < 20
    assert sum(len(batch.tokens) for batch in draft.batches) < 2 * 140


def test_the_draft_reads_a_long_prompt_without_halting_other_streams(monkeypatch):
    always_draft(monkeypatch)
    sizes = {"max_rows": 32, "max_positions": 1024, "pages": 64}
    decoder, draft = Reciter(50, **sizes), Reciter(50, weight_bytes=5, **sizes)
    engine, read = Engine(decoder, speculate=2, draft=draft), []
    engine.submit(0, Request(PROMPT, 200))
    engine.submit(1, Request(PROMPT * 30, 100))
    while engine.busy:
        engine.step()
        read.append(sum(len(batch.tokens) for batch in draft.batches))
        draft.batches.clear()
    assert max(read) <= 2 * 32 + 2 and sum(read) > 600
    assert [3, 3] in [np.diff(batch.starts).tolist() for batch in decoder.batches]


def test_a_long_copy_is_left_to_lookup_and_new_text_to_the_draft():
    draft = Reciter(50, weight_bytes=20)
    together(Reciter(50), [Request(PROMPT, 60)], speculate=7, draft=draft)
    assert not draft.batches
    _, steps = together(Reciter(50), [Request((97,), 10)], speculate=7, draft=draft)
    assert draft.batches and len(steps) < 6


@settings(derandomize=True, max_examples=50)
@given(
    rates=st.lists(st.lists(st.floats(0.01, 1), max_size=3), min_size=1, max_size=3),
    spare_rows=st.integers(0, 9),
    row=st.sampled_from([0.03, 0.2, 0.6]),
)
def test_no_other_share_of_the_rows_is_faster(rates, spare_rows, row):
    def speed(counts):
        kept = sum(np.cumprod(own[:count]).sum() for own, count in zip(rates, counts, strict=True))
        return (len(rates) + kept) / (1 + row * (len(rates) - 1 + sum(counts)))

    shares = [each for each in product(*(range(len(own) + 1) for own in rates)) if sum(each) <= spare_rows]
    chosen = tuple(share_rows([Offer(own, [0] * len(own)) for own in rates], spare_rows, Costs(row=row)))
    assert chosen in shares and speed(chosen) == pytest.approx(max(map(speed, shares)))


def test_requests_share_the_cost_of_a_drafts_step():
    costs, offer = Costs(row=0.02, draft_step=0.5), Offer([0.7])
    assert share_rows([offer] * 4, 9, costs) == [1] * 4
    assert share_rows([offer, *[Offer([])] * 3], 9, costs) == [0] * 4


def test_a_broken_draft_fails_no_request(monkeypatch):
    always_draft(monkeypatch)
    engine = Engine(Reciter(50), ByteTokenizer(), speculate=4, draft=Reciter(np.nan, weight_bytes=5))
    assert text_of(run(engine, Request(PROMPT, 10))) == "abcdefghij"


def test_lookup_prefers_the_longest_match_and_matches_whole_tokens():
    tokens = [1, 2, 3, 4, 5, 6, 7, 9, 4, 5, 8, 1, 2, 3, 4, 5]
    assert PromptLookup(Sequence(0, tokens)).offer(1).tokens == [6]
    # As bytes, a run of 256s holds a run of 1s.
    assert PromptLookup(Sequence(0, [*[256] * 12, 7, 1])).offer(2).tokens == []


def guess_after(prompt, reply):
    sequence = Sequence(0, [*prompt, reply[0]])
    lookup = PromptLookup(sequence)
    for token in reply[1:]:
        lookup.offer(1)
        sequence.tokens.append(token)
    return lookup.offer(1).tokens


@pytest.mark.parametrize(
    "edit",
    [[90, 21], [90, 91, 92, 20], [23], [90, 25, 91, 20]],
    ids=["replaced", "added", "removed", "added with a nearby word"],
)
def test_lookup_resumes_a_copy_after_an_edit(edit):
    later_mentions = [20, 70, 21, 71, 23, 72]
    assert guess_after([*range(10, 30), *later_mentions], [*range(10, 20), *edit]) == [edit[-1] + 1]


def test_lookup_takes_no_repeated_word_for_an_edit():
    assert guess_after([10, 11, 12, 13, 14, 12, 15, 16, 99], [10, 11, 12]) == [13]


def test_real_kernels_give_the_same_scores_with_and_without_guesses(tmp_path):
    model = load(build_model(tmp_path / "tiny"), "cpu", bits=4)
    request = Request(
        tuple(range(3, 30)), 80, Sampling(temperature=0.05, seed=3), ignore_eos=True, logprobs=0
    )
    plain = run(Engine(model.runner, model.tokenizer), request)
    draft = load(tmp_path / "tiny", "cpu", bits=4, group_size=32).runner
    with pytest.MonkeyPatch.context() as patch:
        always_draft(patch)
        guessed = run(Engine(model.runner, model.tokenizer, speculate=5, draft=draft), request)
    assert results(guessed) == results(plain)


@pytest.mark.slow
def test_the_server_takes_a_draft_model_and_gives_the_same_text(tmp_path):
    target = build_model(tmp_path / "target")
    small = build_model(tmp_path / "small", num_hidden_layers=1)
    model = load(target, "cpu")
    expected = text_of(run(Engine(model.runner, model.tokenizer), Request("The", 40, Sampling(seed=5))))
    with ServerProcess("--model", target, "--draft-model", small, "--cpu", "--nowebui") as server:
        reply = server.http.post("/v1/completions", json={"prompt": "The", "max_tokens": 40, "seed": 5})
        assert reply.json()["choices"][0]["text"] == expected
        assert "Loaded small" in server.log
        assert "guessing by prompt lookup" not in server.log


def test_an_unsuitable_draft_is_named(tmp_path, caplog):
    model = load(build_model(tmp_path / "target"))
    other = load(build_model(tmp_path / "other", tokenizer="sentencepiece", num_hidden_layers=1))
    assert not suits(other, model)
    assert "another vocabulary" in caplog.text
    assert not suits(model, model)
    assert "no smaller" in caplog.text
