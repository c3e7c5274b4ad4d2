import pytest

from halfbyte.modules.engine.core import Engine
from halfbyte.modules.engine.errors import RequestError
from halfbyte.modules.engine.prompt.prepare import prepare
from halfbyte.modules.engine.request import Chat, Message, Request
from tests.engine.fakes import EOS, ByteTokenizer, PagedRunner, ScriptedRunner, run, text_of

LONG_CHAT = (
    Message("system", "Be brief."),
    *(Message(role, f"{role} {turn}") for turn in range(9) for role in ("user", "assistant")),
    Message("user", "last"),
)


def prepared(prompt, context_size=1000, **options):
    return prepare(Request(prompt, **options), ByteTokenizer(), 300, context_size)


def test_a_model_with_no_template_chats_through_a_transcript():
    chat = Chat((Message("system", "A talk."), Message("user", "Hi")), user_name="Ann", assistant_name="Bot")
    assert prepared(chat).text == "A talk.\n\nAnn: Hi\nBot:"
    events = run(Engine(ScriptedRunner(b" Hello.\nBye.\nAnn: Wait"), ByteTokenizer()), Request(chat))
    assert (text_of(events), events[-1].reason) == ("Hello.\nBye.", "stop")


@pytest.mark.parametrize("context_size", [40, 80, 81, 120, 200, 360, 1000])
def test_the_fewest_whole_old_turns_are_dropped(context_size):
    choices = [prepared(Chat((LONG_CHAT[0], *LONG_CHAT[start:]))).text for start in range(1, 20, 2)]
    expected = next((text for text in choices if len(text) + 10 <= context_size), choices[-1])
    prompt = prepared(Chat(LONG_CHAT, drop_old_turns=True), context_size, max_tokens=10)
    assert (prompt.text, prompt.dropped_messages) == (expected, 2 * choices.index(expected))


@pytest.mark.parametrize("chat", [Chat(LONG_CHAT), Chat((Message("user", "x" * 200),), drop_old_turns=True)])
def test_a_chat_that_cannot_fit_is_refused_with_both_counts(chat):
    with pytest.raises(RequestError, match=rf"has {len(prepared(chat).tokens)} tokens.* holds 100"):
        prepared(chat, 100)


@pytest.mark.parametrize("max_tokens", [None, 64, 10**9])
@pytest.mark.parametrize("prompt_tokens", [3, 63])
def test_the_reply_is_shortened_and_never_the_prompt(max_tokens, prompt_tokens):
    engine = Engine(PagedRunner(max_positions=64))
    finished = run(engine, Request((1,) * prompt_tokens, max_tokens=max_tokens))[-1]
    assert (finished.timings.prompt_n, finished.timings.predicted_n) == (prompt_tokens, 64 - prompt_tokens)
    assert finished.reason == "length"


def test_a_prompt_that_fills_the_context_can_only_be_scored():
    assert len(prepared((1,) * 64, 64, max_tokens=0).tokens) == 64
    with pytest.raises(RequestError, match="has 64 tokens"):
        prepared((1,) * 64, 64, max_tokens=1)


@pytest.mark.parametrize(("length", "max_tokens", "kept"), [(10, 100, 10), (200, 10, 90), (200, 100, 50)])
def test_truncation_keeps_the_end_and_never_favours_the_reply_over_a_short_prompt(length, max_tokens, kept):
    prompt = prepared(tuple(range(length)), 100, max_tokens=max_tokens, truncate=True)
    assert (list(prompt.tokens), prompt.dropped_tokens) == (list(range(length))[-kept:], length - kept)


@pytest.mark.parametrize(("begun", "added"), [("Hel", " lo"), ("", "lo")])
def test_a_continued_message_gets_its_exact_rest(begun, added):
    chat = Chat((Message("user", "Hi"), Message("assistant", begun)), continue_last=True)
    assert prepared(chat).text == f"User: Hi\nAssistant: {begun}".rstrip()
    assert text_of(run(Engine(ScriptedRunner(b" lo"), ByteTokenizer()), Request(chat))) == added


def test_empty_text_starts_a_document():
    assert prepared("").tokens == [EOS]


@pytest.mark.parametrize("tokens", [(), (1, -1), (300,), (2**70,)])
def test_bad_token_ids_are_refused(tokens):
    with pytest.raises(RequestError, match="token"):
        prepared(tokens)
