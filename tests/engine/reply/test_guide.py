"""Budgets, switches and grammars, where a reply may also think and call."""

import json
from dataclasses import replace

import jsonschema
import pytest

from halfbyte.modules.engine.request import Chat, Grammar, Sampling, ToolChoice
from tests.engine.reply import templates
from tests.engine.reply.chats import ASKED, TOOLS, prompt_of, reply_to
from tests.engine.reply.vocabularies import tokenizer_for

HULL = {
    "type": "object",
    "properties": {"hull": {"enum": ["oak", "steel"]}},
    "required": ["hull"],
    "additionalProperties": False,
}
OPENINGS = {
    templates.HERMES: "<think>",
    templates.OPENS_THOUGHT: "",
    templates.CHANNELS: "<|channel|>analysis<|message|>",
}
thinkers = pytest.mark.parametrize("template", OPENINGS, ids=["switch", "opens", "channels"])


def schema(value):
    return Grammar("json_schema", json.dumps(value), "response_format")


def tool(parameters):
    return Chat((ASKED,), tools=({"type": "function", "function": {"name": "f", "parameters": parameters}},))


@thinkers
def test_a_budget_ends_a_thought(template):
    reply = reply_to(
        tokenizer_for(template), OPENINGS[template] + "x" * 80, Chat((ASKED,), reasoning_budget=10)
    )
    assert reply.reasoning in ("x" * 9, "x" * 10) and set(reply.text) == {"x"}


@thinkers
@pytest.mark.parametrize(
    "off", [{"enable_thinking": False}, {"reasoning_effort": "none"}, {"reasoning_budget": 0}]
)
def test_thinking_is_switched_off_with_or_without_the_templates_help(template, off):
    reply = reply_to(tokenizer_for(template), OPENINGS[template] + "x" * 40, Chat((ASKED,), **off))
    assert (reply.reasoning, set(reply.text), reply.warnings) == ("", {"x"}, ())


def test_an_effort_reaches_a_template_that_reads_it_and_is_named_otherwise():
    reads = tokenizer_for("Effort: {{ reasoning_effort }}, {{ mood }}" + templates.HERMES)
    fields = {"reasoning_effort": "minimal", "template_options": {"mood": "calm"}}
    prompt = prompt_of(reads, ASKED, **fields)
    assert prompt.text.startswith("Effort: low, calm") and not prompt.warnings
    assert prompt_of(reads, ASKED, reasoning_effort="max").text.startswith("Effort: high")
    mood, effort = prompt_of(tokenizer_for(templates.HERMES), ASKED, **fields).warnings
    assert "chat_template_kwargs.mood" in mood and "reasoning_effort" in effort


@thinkers
def test_a_schema_holds_the_answer_and_not_the_thought(template):
    """The model would end its reply inside the thought."""
    reply = reply_to(
        tokenizer_for(template), OPENINGS[template] + "Oak floats.", Chat((ASKED,)), grammar=schema(HULL)
    )
    assert reply.reasoning == "Oak floats."
    jsonschema.validate(json.loads(reply.text), HULL)


@thinkers
def test_a_required_call_may_follow_a_thought(template):
    chat = Chat((ASKED,), tools=TOOLS, tool_choice=ToolChoice(True, "ship_time"))
    reply = reply_to(tokenizer_for(template), OPENINGS[template] + "Oak floats.", chat)
    assert (reply.reasoning, reply.text, reply.calls) == ("Oak floats.", "", [("ship_time", {})])


@pytest.mark.parametrize(
    "grammar",
    [
        Grammar("grammar", 'root ::= "<think>" [a-z ]+ "</think>" ("yes" | "no")'),
        Grammar("grammar", 'start: <think> /[a-z ]+/ </think> ("yes" | "no")'),
        Grammar("regex", "<think>[a-z ]+</think>(yes|no)"),
    ],
    ids=["GBNF", "Lark", "regex"],
)
def test_a_grammar_that_spells_the_marks_holds_the_thought_too(grammar):
    reply = reply_to(
        tokenizer_for(templates.HERMES), "<think>oak floats</think>yep", Chat((ASKED,)), grammar=grammar
    )
    assert (reply.reasoning, reply.text) == ("oak floats", "yes")


def test_a_schema_may_ask_for_the_spelling_of_a_special_token():
    reply = reply_to(
        tokenizer_for(templates.HERMES), "", Chat((ASKED,)), grammar=schema({"const": "a<|im_end|>"})
    )
    assert json.loads(reply.text) == "a<|im_end|>"


def test_a_reply_with_a_schema_may_still_call():
    script = '<tool_call>\n{"name": "ship_time", "arguments": {}}\n</tool_call>'
    assert reply_to(tokenizer_for(templates.HERMES), script, grammar=schema(HULL)).calls == [
        ("ship_time", {})
    ]


@pytest.mark.parametrize("required", [False, True])
def test_a_call_has_no_arguments_but_those_listed(required):
    chat = replace(
        tool({"properties": {"a": {"const": 1}}, "required": ["a"]}), tool_choice=ToolChoice(required)
    )
    script = '<tool_call>\n{"name": "f", "arguments": {"a": 1, "b": 2}}\n</tool_call>'
    assert reply_to(tokenizer_for(templates.HERMES), script, chat).calls[0] == ("f", {"a": 1})


def test_granites_spelled_tag_begins_a_call_too():
    tokenizer = tokenizer_for(templates.DROPS_CALLS, ("<|tool_call|>", "<|start_of_role|>"))
    script = '<tool_call>[{"name": "ship_clock", "arguments": {}}]'
    assert reply_to(tokenizer, script, Chat((ASKED,), tools=TOOLS[2:])).calls == [("ship_time", {})]


def test_a_call_to_no_tool_becomes_a_call_to_one():
    script = '<tool_call>\n{"name": "ship_clock", "arguments": {"a": 1}}\n</tool_call>'
    chat = Chat((ASKED,), tools=TOOLS[2:], tool_choice=ToolChoice(parallel=False))
    assert reply_to(tokenizer_for(templates.HERMES), script, chat).calls == [("ship_time", {})]


@pytest.mark.parametrize("text", ["A <tool_call> tag opens a call.", '{"name": "Ann", "parameters": 1}'])
def test_text_about_calls_is_not_forced_into_one(text):
    tokenizer = tokenizer_for(templates.HERMES)
    by_letters = [token for letter in text for token in tokenizer.encode(letter)]
    assert reply_to(tokenizer, by_letters).text == text


def test_whitespace_after_a_call_commits_to_no_other():
    script = '<tool_call>\n{"name": "ship_time", "arguments": {}}\n</tool_call>\n'
    assert reply_to(tokenizer_for(templates.HERMES), script).calls == [("ship_time", {})]


def test_text_after_a_call_ends_the_reply_and_forces_no_other_call():
    tokenizer = tokenizer_for(templates.HERMES)
    script = '<tool_call>\n{"name": "ship_time", "arguments": {}}\n</tool_call>\nDone.'
    eager = Sampling(temperature=0, logit_bias=((tokenizer.encode("<tool_call>")[0], 50),))
    reply = reply_to(tokenizer, script, sampling=eager, max_tokens=200)
    assert (reply.calls, reply.text) == ([("ship_time", {})], "")


@pytest.mark.parametrize("template", [templates.HERMES, templates.OPENS_THOUGHT], ids=["switch", "opens"])
def test_a_budget_forces_nothing_after_the_closing_tag(template):
    """The model may have that whitespace in one token with its first word."""
    script = OPENINGS[template] + "x" * 10
    reply = reply_to(
        tokenizer_for(template),
        script + "..At noon.",
        Chat((ASKED,), reasoning_budget=10 + bool(OPENINGS[template])),
    )
    assert (reply.reasoning, reply.text) == ("x" * 10, "At noon.")


def test_zods_record_is_enforced_without_a_warning():
    record = {
        "type": "object",
        "propertyNames": {"type": "string"},
        "additionalProperties": {"type": "integer"},
    }
    reply = reply_to(tokenizer_for(templates.NO_TOOLS), '{"a":x', Chat((ASKED,)), grammar=schema(record))
    jsonschema.validate(json.loads(reply.text), record)
    assert reply.warnings == ()


@pytest.mark.parametrize(
    ("keyword", "value"),
    [
        ("pattern", {"type": "string", "pattern": "^(?!x)"}),
        ("format", {"type": "string", "format": "colour"}),
        ("uniqueItems", {"type": "array", "uniqueItems": True}),
        ("oneOf", {"oneOf": [{"type": "integer"}, {"type": "number"}]}),
        ("not", {"not": {"type": "null"}}),
        ("minimum", {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}),
        ("maximum", {"type": "number", "minimum": 0, "maximum": 1.7976931348623157e308}),
        ("patternProperties", {"type": "object", "patternProperties": {"^h": {}, "l$": {}}}),
    ],
)
def test_a_keyword_that_cannot_be_enforced_is_named_and_the_rest_holds(keyword, value):
    tokenizer, wanted = (
        tokenizer_for(templates.HERMES),
        {**HULL, "properties": {**HULL["properties"], "more": value}},
    )
    reply = reply_to(tokenizer, '{"hull": "oak"}', Chat((ASKED,)), grammar=schema(wanted))
    assert reply.text == '{"hull": "oak"}' and keyword in reply.warnings[0]
    reply = reply_to(
        tokenizer, '<tool_call>{"name": "f", "arguments": {"hull": "tin"}}</tool_call>', tool(wanted)
    )
    assert reply.calls[0][1]["hull"] in ("oak", "steel") and keyword in reply.warnings[0]


@pytest.mark.parametrize("pattern", ["^hull$", "^(hull)$", "^h[u]l{2}$"])
@pytest.mark.parametrize("properties", [{}, {"hull": {"type": "string"}}], ids=["required", "declared"])
def test_a_pattern_for_a_named_key_leads_to_no_dead_end(pattern, properties):
    tokenizer = tokenizer_for(templates.NO_TOOLS)
    wanted = {**HULL, "properties": properties, "patternProperties": {pattern: {"const": "oak"}}}
    sampling = Sampling(temperature=0, logit_bias=((tokenizer.encode(",")[0], 50),))
    reply = reply_to(tokenizer, '{"hull":"elm"', Chat((ASKED,)), grammar=schema(wanted), sampling=sampling)
    assert (json.loads(reply.text), reply.warnings) == ({"hull": "oak"}, ())


def test_a_pattern_still_allows_its_other_keys():
    wanted, text = {**HULL, "patternProperties": {"^(hull|mast)$": {}}}, '{"hull":"oak","mast":1}'
    assert (
        reply_to(tokenizer_for(templates.NO_TOOLS), text, Chat((ASKED,)), grammar=schema(wanted)).text == text
    )


def test_zods_optional_value_and_gos_null_are_enforced_without_a_warning():
    optional = {"anyOf": [{"not": {}}, {"const": None}]}
    wanted = {
        "type": "object",
        "properties": {"a": optional},
        "required": None,
        "additionalProperties": False,
    }
    reply = reply_to(tokenizer_for(templates.NO_TOOLS), '{"a":1', Chat((ASKED,)), grammar=schema(wanted))
    assert (json.loads(reply.text), reply.warnings) == ({"a": None}, ())


def test_an_invalid_schema_is_named_and_its_tool_can_still_be_called():
    chat = tool({"type": "object", "properties": {"a": {"type": "colour"}}})
    reply = reply_to(
        tokenizer_for(templates.HERMES), '<tool_call>{"name": "f", "arguments": {"a": 1}}</tool_call>', chat
    )
    assert reply.calls == [("f", {"a": 1})] and "invalid schema" in reply.warnings[0]


def test_a_schema_that_refers_to_itself_many_times_is_enforced():
    lists = [{"type": "array", "items": {"$ref": "#/$defs/tree"}, "title": str(each)} for each in range(30)]
    tree = {"anyOf": [{"type": "integer"}, *lists]}
    chat = tool({"properties": {"a\x7f": {"$ref": "#/$defs/tree"}}, "$defs": {"tree": tree}})
    reply = reply_to(
        tokenizer_for(templates.QUOTE_TOKENS), "<|tool_call>call:f{a\x7f:[[1],2]}<tool_call|>", chat
    )
    assert (reply.calls, reply.warnings) == ([("f", {"a\x7f": [[1], 2]})], ())


@pytest.mark.parametrize(
    ("limits", "text"),
    [({"min_indent": 2}, "a\n  b\n\n\t c\n"), ({"max_reply_ms": 0}, "a\n")],
    ids=["indent", "time"],
)
def test_an_editors_limits_end_a_reply_at_a_line(limits, text):
    reply = reply_to(tokenizer_for(templates.NO_TOOLS), "a\n  b\n\n\t c\n d\n", "def f(", **limits)
    assert (reply.text, reply.reason) == (text, "length")
