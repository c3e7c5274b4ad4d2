from itertools import accumulate

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from halfbyte.modules.engine.core import Engine
from halfbyte.modules.engine.events import Delta
from halfbyte.modules.engine.request import Request
from tests.engine.fakes import END_OF_TURN, EOS, MARKER, ByteTokenizer, ScriptedRunner, run, text_of

FIRST_EXTRA = MARKER + 1


def generate(script, prompt="ABC", extra_pieces=(), **options):
    return run(Engine(ScriptedRunner(script), ByteTokenizer(extra_pieces)), Request(prompt, **options))


def texts(events):
    return [event.text for event in events if isinstance(event, Delta)]


def unstreamed(pieces, stops):
    """Decodes everything again after each token, and cuts at the first stop string to appear."""
    text = ""
    for so_far in accumulate(pieces):
        text = so_far.decode(errors="replace")
        if found := [text.index(stop) for stop in stops if stop and stop in text]:
            return text[: min(found)], "stop"
    return text, "length"


LETTERS = "ab \n遐😀"


@st.composite
def token_pieces(draw):
    """Text and stray bytes, cut anywhere."""
    parts = st.text(LETTERS, min_size=1, max_size=4).map(str.encode) | st.sampled_from([b"\xe9", b"\x80"])
    data = b"".join(draw(st.lists(parts, min_size=1, max_size=8)))
    cuts = [0, *sorted(draw(st.lists(st.integers(0, len(data)), max_size=20))), len(data)]
    return [data[cuts[index] : cuts[index + 1]] for index in range(len(cuts) - 1)]


@settings(max_examples=400, deadline=None, derandomize=True)
@given(pieces=token_pieces(), stops=st.lists(st.text(LETTERS, max_size=4), max_size=3))
def test_streamed_text_equals_unstreamed_text(pieces, stops):
    script = range(FIRST_EXTRA, FIRST_EXTRA + len(pieces))
    events = generate(script, extra_pieces=pieces, max_tokens=len(pieces), stop=tuple(stops))
    assert (text_of(events), events[-1].reason) == unstreamed(pieces, stops)


def test_a_character_is_sent_as_soon_as_it_is_whole():
    assert texts(generate("a遐😀".encode())) == ["a", "遐", "😀"]


@pytest.mark.parametrize(
    ("reply", "sent"),
    [(b"xDEFGHIJy", ["x"]), (b"xDEFy", ["x", "DEFy"]), (b"xDEF", ["x", "DEF"]), (b"DEDEFGHIJ", ["DE"])],
)
def test_the_start_of_a_stop_string_is_held_until_it_is_settled(reply, sent):
    assert texts(generate(reply, stop=("DEFGHIJ",))) == sent


def test_a_stop_string_in_the_prompt_does_not_count():
    assert text_of(generate(b"DE", stop=("BC", "CD"), echo=True)) == "ABCDE"


@pytest.mark.parametrize("end", [EOS, END_OF_TURN])
def test_any_end_token_stops(end):
    events = generate([*b"hi", end, *b"more"], max_tokens=3)
    assert (text_of(events), events[-1].reason, events[-1].timings.predicted_n) == ("hi", "stop", 3)


def test_a_cancelled_request_gives_up_its_held_text_and_its_timings():
    engine = Engine(ScriptedRunner(b"xDEFGH"), ByteTokenizer())
    engine.submit(0, Request("ABC", stop=("DEFGHIJ",)))
    events = [event for _ in range(4) for _, event in engine.step()] + engine.cancel(0)
    assert (texts(events), events[-1].reason, events[-1].timings.predicted_n) == (
        ["x", "DEF"],
        "cancelled",
        4,
    )


@pytest.mark.parametrize("end", [EOS, END_OF_TURN])
def test_special_tokens_can_be_shown_and_an_end_token_still_stops(end):
    assert text_of(generate([*b"a", MARKER, end, *b"b"], skip_special_tokens=False)) == "a<marker>"


def test_ignore_eos_goes_on():
    assert text_of(generate([*b"a", EOS, *b"b"], max_tokens=3, ignore_eos=True)) == "ab"


def test_a_special_token_is_hidden_but_can_be_a_stop_string():
    script = [*b"a", MARKER, *b"b"]
    assert text_of(generate(script)) == "ab"
    assert text_of(generate(script, stop=("<marker>",))) == "a"


@pytest.mark.parametrize(("echo", "expected"), [(False, "😀!"), (True, "a😀!")])
def test_a_reply_finishes_the_character_that_its_prompt_began(echo, expected):
    data = "a😀!".encode()
    assert text_of(generate(data[4:], tuple(data[:4]), echo=echo)) == expected
