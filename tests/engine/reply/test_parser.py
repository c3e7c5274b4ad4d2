import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from halfbyte.modules.engine.reply.parser import Parser, Parts
from halfbyte.modules.engine.request import Chat, Message, ToolChoice
from tests.engine.reply import templates
from tests.engine.reply.chats import ASKED, TOOLS, as_the_template_writes, call, prompt_of, reply_to
from tests.engine.reply.contract import CALLS
from tests.engine.reply.vocabularies import tokenizer_for
from tests.serving.replies import REPLIES

NOW = ({"type": "function", "function": {"name": "now"}},)
THINKS = "<think>\nThe moon is full.\n</think>\n\nAt noon."


def parsed(template, pieces, tools=TOOLS, **fields):
    tokenizer = tokenizer_for(template)
    prompt = prompt_of(tokenizer, ASKED, tools=tools)
    parser = Parser(prompt.form, prompt.place, Chat((ASKED,), tools=tools, **fields), tokenizer.special_ids)
    parts = sum(map(parser.add, pieces), Parts()) + parser.finish(ended=True)
    return parts.reasoning, parts.text, [(each.name, each.arguments) for each in parser.calls]


@settings(derandomize=True, deadline=None, max_examples=150)
@given(data=st.data(), template=st.sampled_from(list(templates.ALL.values())), inline=st.booleans())
def test_a_reply_is_the_same_wherever_the_stream_is_cut(data, template, inline):
    tokenizer = tokenizer_for(template)
    script = as_the_template_writes(tokenizer, Message("assistant", "Well.", CALLS[:1], reasoning="Hm."))[0]
    alphabet = prompt_of(tokenizer, ASKED, tools=TOOLS).form.alphabet
    for spelling, token in alphabet.ids.items():
        script = script.replace(spelling, alphabet.stand_ins[token])
    places = st.integers(0, len(script))
    fragments = st.tuples(places, places).map(lambda ends: script[min(ends) : max(ends)])
    text = "".join(
        data.draw(st.lists(st.just(script) | fragments | st.text(" \n<{a", max_size=4), max_size=4))
    )
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    whole = parsed(template, [text], inline_reasoning=inline)
    assert parsed(template, pieces, inline_reasoning=inline) == whole
    json.dumps(whole, ensure_ascii=False).encode()  # no stand-in is left


@pytest.mark.parametrize("template", [templates.HERMES, templates.XML, templates.ONE_BARE_CALL])
@pytest.mark.parametrize(("text", "content", "calls"), REPLIES)
def test_hermes_tags_and_bare_json_are_read_whatever_the_form(template, text, content, calls):
    assert parsed(template, text, NOW) == ("", content, calls)


@pytest.mark.parametrize(
    ("template", "script", "whole"),
    [
        (templates.HERMES, THINKS, THINKS),
        (templates.OPENS_THOUGHT, THINKS.removeprefix("<think>\n"), THINKS.removeprefix("<think>\n")),
        (
            templates.CHANNELS,
            "<|channel|>analysis<|message|>The moon is full.<|end|>"
            "<|start|>assistant<|channel|>final<|message|>At noon.",
            "<think>The moon is full.</think>At noon.",
        ),
    ],
)
def test_a_thought_is_split_off_or_kept_in_the_text(template, script, whole):
    tokenizer = tokenizer_for(template)
    reply = reply_to(tokenizer, script, Chat((ASKED,)))
    assert (reply.reasoning, reply.text) == ("The moon is full.", "At noon.")
    assert reply.finished.reasoning_tokens >= len("The moon is full.")
    reply = reply_to(tokenizer, script, Chat((ASKED,), inline_reasoning=True))
    assert (reply.reasoning, reply.text) == ("", whole)
    reply = reply_to(tokenizer, script, Chat((ASKED,), inline_reasoning=True, think_tags=True))
    assert reply.text.replace("\n", "") == "<think>The moon is full.</think>At noon."


def test_a_model_may_open_a_thought_that_the_prompt_has_opened():
    assert parsed(templates.OPENS_THOUGHT, THINKS) == ("The moon is full.", "At noon.", [])
    assert parsed(templates.OPENS_THOUGHT, THINKS, inline_reasoning=True, think_tags=True)[1] == THINKS
    assert parsed(templates.OPENS_THOUGHT, "A <think> tag")[0] == "A <think> tag"


@pytest.mark.parametrize("text", ['{"hull": "oak"}', '{"name": "Ann"}', "<tool_call>?"])
def test_what_is_no_call_loses_the_whitespace_after_a_thought_too(text):
    assert parsed(templates.OPENS_THOUGHT, f"Hm.\n</think>\n\n{text}") == ("Hm.", text, [])


def test_json_that_can_be_no_call_is_not_held_back():
    prompt = prompt_of(tokenizer_for(templates.HERMES), ASKED, tools=TOOLS)
    parser = Parser(prompt.form, prompt.place, Chat((ASKED,), tools=TOOLS), frozenset())
    assert parser.add('{"hull": "oa').text == '{"hull": "oa'


def test_nothing_in_a_thought_is_a_call_or_a_stop():
    thought = 'At noon? <tool_call>\n{"name": "ship_time", "arguments": {}}\n</tool_call>'
    script = f"<think>\n{thought}\n</think>\n\nIt is noon now."
    reply = reply_to(tokenizer_for(templates.HERMES), script, stop=("noon",))
    assert (reply.reasoning, reply.text, reply.calls) == (thought, "It is ", [])
    assert reply.finished.stop_string == "noon"


def test_a_thought_that_runs_out_of_tokens_is_still_a_thought():
    reply = reply_to(tokenizer_for(templates.OPENS_THOUGHT), "The moon is full.", max_tokens=8)
    assert (reply.reasoning, reply.text, reply.reason) == ("The moon", "", "length")


@pytest.mark.parametrize(
    "value", ["12", " two\nlines\n", "a </parameter> b", '"quoted"', "null", "", "<![CDATA"]
)
def test_the_schema_decides_a_bare_values_type(value):
    script = as_the_template_writes(
        tokenizer_for(templates.XML), Message("assistant", "", (call("tide", berth=value, days=3),))
    )[0]
    calls = parsed(templates.XML, script.removesuffix("<|im_end|>\n"))[2]
    assert calls == [("tide", json.dumps({"berth": value, "days": 3}))]


def test_a_key_in_a_tag_may_hold_signs():
    tokenizer, arguments = tokenizer_for(templates.XML), {"xml:lang": "ga", "size (m, ft)": "2 m"}
    script = as_the_template_writes(tokenizer, Message("assistant", "", (call("tide", **arguments),)))[0]
    assert parsed(templates.XML, script.removesuffix("<|im_end|>\n"))[2] == [("tide", json.dumps(arguments))]


@pytest.mark.parametrize(
    "head",
    [
        "<|channel|>commentary to=functions.tide <|constrain|>json<|message|>",
        "<|channel|>analysis<|message|>Hm.<|end|>"
        "<|start|>assistant<|channel|>commentary to=functions.tide<|message|>",
        "<|channel|>commentary<|message|>Well.<|end|>"
        "<|start|>assistant to=functions.tide<|channel|>commentary json<|message|>",
    ],
)
def test_harmonys_other_orders_are_calls_too(head):
    reply = reply_to(tokenizer_for(templates.CHANNELS), head + '{"berth":"Cork"}<|call|>')
    assert (reply.calls, reply.text) == ([("tide", {"berth": "Cork"})], "Well." * ("Well." in head))


def test_a_list_of_calls_needs_no_ids():
    script = '[TOOL_CALLS][{"name": "tide", "arguments": {"berth": "Cork"}}]'
    reply = reply_to(tokenizer_for(templates.LIST_WITH_IDS), script)
    assert (reply.calls, reply.text, reply.reason) == ([("tide", {"berth": "Cork"})], "", "tool_calls")


@pytest.mark.parametrize(
    ("limit", "reason"), [({"max_tokens": 43}, "length"), ({"stop": ("rk",)}, "stop")], ids=["tokens", "stop"]
)
def test_a_required_call_that_is_cut_keeps_its_arguments_so_far(limit, reason):
    chat = Chat((ASKED,), tools=TOOLS, tool_choice=ToolChoice(True, "tide"))
    script = '<tool_call>\n{"name": "tide", "arguments": {"berth": "Cork"}}\n</tool_call>'
    limit = (
        {"max_tokens": len(tokenizer_for(templates.HERMES).encode(script.partition("rk")[0]))}
        if reason == "length"
        else limit
    )
    reply = reply_to(tokenizer_for(templates.HERMES), script, chat, **limit)
    assert ([each.arguments for each in reply.finished.calls], reply.reason) == (['{"berth": "Co'], reason)


def test_a_number_beyond_floats_does_not_undo_a_call():
    text = '<tool_call>\n{"name": "now", "arguments": {"in": -3E+2419}}\n</tool_call>'
    assert parsed(templates.HERMES, text, NOW) == ("", "", [("now", '{"in": -1.7976931348623157e+308}')])
