"""How much a windowed or recurrent model computes again, in the ways that people chat."""

import random
from dataclasses import replace

import pytest

from halfbyte.kernels.batch import PAGE_TOKENS, pages_for
from halfbyte.modules.engine.cache.state import LOOK_BACK_TOKENS
from halfbyte.modules.engine.core import Engine
from halfbyte.modules.engine.prompt.breaks import SLACK_TOKENS, chat_breaks
from halfbyte.modules.engine.prompt.prepare import render
from halfbyte.modules.engine.request import Chat, Message, Request, Sampling
from halfbyte.modules.model.cache_size import SNAPSHOT_BYTES
from tests.engine.cache.strict_runner import KINDS, MIB, StrictRunner
from tests.engine.cache.test_state import alone, scored
from tests.engine.fakes import ByteTokenizer, drain, run, text_of

every_kind = pytest.mark.parametrize("kind", ["windows", "recurrent alone", "both"])


class Thinking(ByteTokenizer):
    """Its template opens a thought for each reply, and keeps only those since the user last spoke."""

    chat_template = "tools and tool_calls"

    def render_chat(self, messages, **options):
        asked = max(index for index, each in enumerate(messages) if each["role"] == "user")
        turns = []
        for index, each in enumerate(messages):
            thought = "[think]" if each["role"] == "assistant" and index > asked else ""
            turns.append(f"<{each['role'][0]}>{thought}{each['content']}</>")
        return "".join(turns) + "<a>[think]"


class Unthinking(Thinking):
    def render_chat(self, messages, **options):
        return super().render_chat(messages).replace("[think]", "")


def words(seed, length):
    return "".join(random.Random(seed).choices("klmnopqrstuvwxyz", k=length))


def chat(*texts, system=None):
    turns = [Message("assistant" if index % 2 else "user", text) for index, text in enumerate(texts)]
    return Chat((Message("system", system), *turns) if system else tuple(turns))


def engine_of(kind, tokenizer=None, **options):
    cache = KINDS[kind] if isinstance(kind, str) else kind
    return Engine(StrictRunner.fitted(cache, sureness=50, **options), tokenizer or ByteTokenizer())


def ask(engine, prompt, max_tokens=1):
    """The reply, and how many of the prompt's tokens were computed."""
    events = run(engine, Request(prompt, max_tokens, Sampling(temperature=0)))
    return text_of(events), events[-1].timings.prompt_n


@every_kind
@pytest.mark.parametrize("reply_tokens", [1, 20, 100])
def test_the_next_turn_computes_the_new_text_and_part_of_a_page(kind, reply_tokens):
    engine, text = engine_of(kind), words(0, 300)
    for turn in range(3):
        reply, computed = ask(engine, text, reply_tokens)
        assert not turn or computed <= 21 + PAGE_TOKENS
        text += reply + words(turn, 21)


@every_kind
def test_a_reply_that_lost_its_last_tokens_is_still_reused(kind):
    engine, text = engine_of(kind), words(0, 100)
    reply, _ = ask(engine, text, 96)  # it ends just past a page
    assert ask(engine, text + reply[:-10] + words(1, 20))[1] <= 20 + PAGE_TOKENS


@every_kind
def test_regenerating_editing_and_dropped_thinking(kind):
    engine, history = engine_of(kind, Thinking()), [words(0, 200), words(1, 200)]
    ask(engine, chat(*history, words(2, 150)), 150)
    assert ask(engine, chat(*history, words(2, 150)), 5)[1] <= 48
    assert ask(engine, chat(*history, words(3, 100)), 150)[1] <= 100 + 48
    assert ask(engine, chat(*history, words(3, 100), words(4, 30), words(5, 30)))[1] <= 60 + 64


@every_kind
def test_editing_the_end_of_a_long_message_keeps_its_start(kind):
    engine, document = engine_of(kind, Thinking()), words(0, 1000)
    ask(engine, chat(document + words(1, 100)), 5)
    assert ask(engine, chat(document + words(2, 100)))[1] <= LOOK_BACK_TOKENS + PAGE_TOKENS


@pytest.mark.parametrize("speculate", [0, 7])
def test_the_fewest_slots_keep_a_turns_snapshots_through_a_long_reply(speculate):
    runner = StrictRunner.fitted(KINDS["recurrent"], spare_bytes=0, sureness=50)
    engine, history = Engine(runner, Thinking(), speculate=speculate), [words(0, 200), words(1, 200)]
    assert runner.limits.slots == 4
    ask(engine, chat(*history, words(2, 400)), 150)
    assert ask(engine, chat(*history, words(2, 400)), 150)[1] <= 48
    assert ask(engine, chat(*history, words(3, 100)))[1] <= 100 + 48


@every_kind
def test_a_prompt_that_was_cancelled_halfway_goes_on_from_there(kind):
    runner = StrictRunner.fitted(KINDS[kind])
    engine = Engine(runner)
    request = Request(tuple(words(0, 900).encode()), 3, Sampling(seed=1), logprobs=0)
    engine.submit(0, request)
    for _ in range(3):
        engine.step()
    engine.cancel(0)
    assert scored(run(engine, request)) == alone(runner, request)
    assert runner.rows == 900 + 2


@every_kind
def test_thinking_that_is_dropped_after_many_tool_calls(kind):
    engine, messages = engine_of(kind, Thinking()), [Message("user", words(0, 400))]
    for call in range(5):
        ask(engine, Chat(tuple(messages)), 40)
        messages += [Message("assistant", words(call, 20)), Message("tool", words(-call - 1, 54))]
    computed = ask(engine, Chat((*messages, Message("user", words(9, 20)))))[1]
    assert computed <= 5 * 86 + 20 + 64


@every_kind
def test_chats_share_a_system_prompt_even_if_they_come_at_once(kind):
    engine = engine_of(kind, Thinking())
    for index in range(4):
        engine.submit(index, Request(chat(words(index + 1, 100), system=words(0, 300)), 1))
    computed = [events[-1].timings.prompt_n for _, events in sorted(drain(engine).items())]
    assert computed[0] > 400 and max(computed[1:]) <= 100 + 64


@every_kind
def test_several_replies_to_one_prompt_compute_it_once(kind):
    runner = StrictRunner.fitted(KINDS[kind])
    engine, prompt = Engine(runner), tuple(words(0, 400).encode())
    requests = [Request(prompt, 10, Sampling(seed=seed), logprobs=0) for seed in range(4)]
    for index, request in enumerate(requests):
        engine.submit(index, request)
    events = drain(engine)
    assert [scored(events[index]) for index in range(4)] == [alone(runner, each) for each in requests]
    assert runner.rows <= 400 + 3 * 48 + 4 * 10


@every_kind
def test_texts_that_part_in_the_middle_leave_a_snapshot_there(kind):
    engine = engine_of(kind)
    computed = [ask(engine, words(0, 200) + words(index + 1, 400))[1] for index in range(3)]
    assert computed == [600, 600, 600 - 192]


def test_a_text_within_its_window_is_reused_from_any_page():
    engine = engine_of(replace(KINDS["windows"], window=1024))
    ask(engine, words(0, 600))
    assert ask(engine, words(0, 600)[:100] + words(1, 50))[1] == 150 - 96


def test_a_long_chat_does_not_collect_windows():
    engine, text, touched = engine_of("windows"), words(0, 300), []
    for turn in range(16):
        text += ask(engine, text, 40)[0] + words(turn, 56)
        touched.append(engine.state.window_pages.touched)
    assert touched[6] == touched[-1] < 20


def test_a_chats_windows_take_no_more_than_its_last_turn_needs():
    window, turn_tokens = 256, 50 + 100 + 12
    engine, texts = engine_of(replace(KINDS["windows"], window=window), Unthinking()), []
    for turn in range(8):
        texts.append(words(turn, 50))
        texts.append(ask(engine, chat(*texts), 100)[0])
    assert engine.state.window_pages.touched <= pages_for(window + turn_tokens) + 2
    assert ask(engine, chat(*texts[:-2], words(9, 50)))[1] <= 50 + 64


def test_one_busy_chat_does_not_push_another_out_of_the_budget():
    engine = engine_of(replace(KINDS["recurrent"], state_bytes=100 * MIB), Thinking())
    ask(engine, chat(words(0, 300)), 5)
    texts = [words(1, 70)]
    for turn in range(10):
        ask(engine, chat(*texts), 1)
        texts += [words(turn + 10, 30), words(turn + 50, 70)]
    assert engine.state.snapshots.retained_bytes == SNAPSHOT_BYTES // (100 * MIB) * 100 * MIB
    assert ask(engine, chat(words(0, 300), "yes", "and?"))[1] <= 64


def test_breaks_lie_at_the_messages():
    tokenizer, source = Thinking(), chat("first", "a", "second", "calling", system="be first")
    prompt = render(Request(source), tokenizer, 1000)
    found = [
        prompt.text[each + SLACK_TOKENS :][:8] for each in sorted(chat_breaks(source, prompt, tokenizer))
    ]
    assert found == ["first</>", "second</", "[think]c", "calling<"]
