"""No request's size holds up the others. These count work; benchmarks/load.py times it."""

import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from halfbyte.modules.engine.choices import AT_ONCE
from halfbyte.modules.engine.core import Engine
from halfbyte.modules.engine.errors import RequestError
from halfbyte.modules.engine.events import Delta, Finished
from halfbyte.modules.engine.request import Request, Sampling
from halfbyte.modules.engine.sampling.penalties import penalize
from halfbyte.modules.engine.scheduler import SCORED_ROWS
from tests.engine.fakes import ByteTokenizer, PagedRunner, drain, run, scores_of, text_of


class CountingTokenizer(ByteTokenizer):
    encoded = spelled = 0

    def encode(self, text, add_bos=True):
        self.encoded += len(text)
        return super().encode(text)

    def token_bytes(self, token):
        self.spelled += 1
        return super().token_bytes(token)


def engine_with(tokenizer=None, pages=256):
    return Engine(PagedRunner(max_positions=2048, pages=pages, vocab_size=259), tokenizer or ByteTokenizer())


def steps_until_event(engine, request_id):
    return next(count for count in range(1, 999) if any(own == request_id for own, _ in engine.step()))


def test_choices_share_one_tokenizing_one_echo_and_one_prefill():
    tokenizer, prompt = CountingTokenizer(), "abcdefghij" * 100
    engine = engine_with(tokenizer)
    engine.submit(0, Request(prompt, 1, echo=True, n=128))
    events = drain(engine)
    assert tokenizer.encoded == 1000 and tokenizer.spelled < 2000
    assert all(text_of(events[choice]).startswith(prompt) for choice in range(128))
    assert sum(own[-1].timings.prompt_n for own in events.values()) <= 1000 + 127 * (1000 % 32) + 32


def test_a_prompt_that_is_too_long_is_tokenized_once():
    tokenizer = CountingTokenizer()
    with pytest.raises(RequestError, match="has 3000 tokens"):
        engine_with(tokenizer).submit(0, Request("a" * 3000, n=128))
    assert tokenizer.encoded == 3000


def test_each_choice_is_what_its_prompt_and_seed_give_alone():
    request = Request("ab", 6, Sampling(seed=5), logprobs=1, echo=True, more_prompts=((7, 8, 9),), n=40)
    engine = engine_with()
    engine.submit(0, request)
    events = drain(engine)
    for index in (0, 1, 39, 40, 79):
        alone = Request(request.prompts[index // 40], 6, Sampling(seed=5 + index % 40), logprobs=1, echo=True)
        assert scores_of(events[index]) == scores_of(run(engine_with(), alone))


def test_many_choices_leave_room_for_another_request_and_can_be_cancelled_while_held():
    engine = engine_with()
    engine.submit(0, Request("a", 500, ignore_eos=True, logprobs=0, n=128))
    assert len(engine.step()) == AT_ONCE
    engine.submit(128, Request("b", 1))
    assert steps_until_event(engine, 128) == 1
    assert {engine.cancel(choice)[-1].reason for choice in range(128)} == {"cancelled"}
    assert not engine.busy and engine.step() == [] and engine.pool.free_pages == engine.pool.pages


@pytest.mark.parametrize("scored", [False, True])
def test_a_short_prompt_does_not_wait_for_long_ones(scored):
    engine = engine_with()
    long = Request("a" * 2000, 1, more_prompts=tuple(letter * 2000 for letter in "bcd"))
    engine.submit(0, replace(long, echo=True, logprobs=0) if scored else long)
    engine.submit(10, Request("e" * 2000, 1))
    engine.step()
    engine.submit(11, Request("f" * 60, 1))
    assert steps_until_event(engine, 11) == 2
    assert all(isinstance(events[-1], Finished) for events in drain(engine).values())


def test_several_short_prompts_start_in_one_step_beside_a_long_one():
    engine = engine_with()
    engine.submit(0, Request("a" * 2000, 1))
    engine.step()
    for request_id in range(1, 9):
        engine.submit(request_id, Request("abc", 1))
    assert {request_id for request_id, _ in engine.step()} == set(range(1, 9))


def test_a_scored_echo_comes_a_step_at_a_time():
    prompt = "é, " * 200
    events = run(engine_with(), Request(prompt, 0, echo=True, logprobs=2))
    deltas = [event for event in events if isinstance(event, Delta)]
    assert text_of(events) == prompt and max(len(delta.tokens) for delta in deltas) <= SCORED_ROWS + 1
    assert [token.id for token in scores_of(events)] == list(prompt.encode())
    assert [token.offset for token in scores_of(events)[-4:]] == [597, 597, 598, 599]


@settings(max_examples=200, deadline=None, derandomize=True)
@given(tokens=st.lists(st.integers(0, 2), min_size=1, max_size=40), size=st.integers(1, 12))
def test_hashed_ngrams_ban_what_comparing_them_would(tokens, size):
    logits = np.zeros(3, np.float32)
    penalize(logits, Sampling(no_repeat_ngram_size=size), tokens)
    ending = tokens[max(0, len(tokens) - size + 1) :] if size > 1 else []
    seen = [tokens[start : start + size] for start in range(len(tokens) - size + 1)]
    assert set(np.flatnonzero(logits)) == {ngram[-1] for ngram in seen if ngram[:-1] == ending}


class TestGrammars:
    @pytest.fixture(autouse=True)
    def trial(self):
        from halfbyte.modules.engine.sampling import grammar_trial

        self.trial = grammar_trial

    def test_gbnf_means_what_llguidance_reads_in_it(self):
        from llguidance.gbnf_to_lark import gbnf_to_lark

        text = 'root ::= list "#" # the top\nlist ::= "[" (oneItem | list)* "]"\n'
        text += "# x\noneItem ::= d-1+\nd-1 ::= [0-9#]"
        theirs = [line for line in gbnf_to_lark(text).splitlines() if line and not line.startswith("//")]
        assert self.trial.gbnf_to_lark(text).splitlines() == theirs

    def test_a_chain_of_rules_is_read_in_linear_time(self, monkeypatch):
        visits, node = [], self.trial.gbnf.RuleRefNode
        monkeypatch.setattr(
            node, "is_terminal", lambda ref, real=node.is_terminal: visits.append(1) or real(ref)
        )
        chain = "".join(f'r{index} ::= "a" r{index + 1}\n' for index in range(500))
        assert "R499: " in self.trial.gbnf_to_lark(f'root ::= r0\n{chain}r500 ::= "b"')
        assert len(visits) <= 1000

    @pytest.mark.slow
    def test_blank_lines_and_comments_at_the_limit_of_a_body_are_read(self):
        assert (
            "start" in self.trial.tried("grammar", "\n" * 2**18 + "# a comment\n" * 2**15 + 'root ::= "a"')[0]
        )

    @pytest.mark.slow
    def test_a_grammar_that_overflows_the_stack_is_refused(self):
        chain = "".join(f'r{index}: "a" r{index + 1} | "b"\n' for index in range(20000))
        with pytest.raises(ValueError, match="nest too deeply"):
            self.trial.tried("grammar", f'start: r0\n{chain}r20000: "x" r0?')

    @pytest.mark.slow
    def test_a_grammar_that_takes_too_long_is_refused(self, monkeypatch):
        monkeypatch.setattr(self.trial, "TRIAL_SECONDS", 1)
        schema = {"type": "object", "properties": {f"p{index}": {"type": "string"} for index in range(10000)}}
        with pytest.raises(ValueError, match="takes over 1 s"):
            self.trial.tried("json_schema", json.dumps(schema))
