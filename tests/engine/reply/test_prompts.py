"""What reaches the model."""

import json
from itertools import pairwise

import pytest

from halfbyte.loaders.tokenizer.tokenizer import load_tokenizer
from halfbyte.modules.engine.errors import RequestError
from halfbyte.modules.engine.prompt.history import linked
from halfbyte.modules.engine.prompt.prepare import render
from halfbyte.modules.engine.request import Chat, Infill, Message, Request, ToolCall
from tests.engine.reply import templates
from tests.engine.reply.chats import ASKED, CONVERSATION, TOOLS, call, prompt_of, reply_to
from tests.engine.reply.vocabularies import of_added_tokens, tokenizer_for

FIM = ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|file_sep|>")


def test_a_past_thought_reaches_the_template():
    text = prompt_of(tokenizer_for(templates.HERMES), *CONVERSATION, tools=TOOLS).text
    assert "<think>\nAnother port.\n</think>" in text


@pytest.mark.parametrize("template", templates.ALL.values(), ids=templates.ALL)
def test_each_turn_starts_with_the_turns_before(template):
    """So their keys and values are reused."""
    tokenizer = tokenizer_for(template)
    texts = [
        prompt_of(tokenizer, *CONVERSATION[:end], tools=TOOLS, add_generation_prompt=False).text
        for end in (2, 5, 8, 10)
    ]
    assert all(later.startswith(earlier) for earlier, later in pairwise(texts))


@pytest.mark.parametrize("template", [templates.HERMES, templates.OPENS_THOUGHT])
@pytest.mark.parametrize(
    ("begun", "script", "parts"),
    [
        ("<think>\nThe moon is full.\n</think>\n\nIt comes", " at noon.", ("", " at noon.")),
        ("<think>\nThe moon", " is full.\n</think>\n\nAt noon.", (" is full.", "At noon.")),
    ],
)
def test_a_reply_with_a_thought_is_continued_where_it_stands(template, begun, script, parts):
    tokenizer, messages = tokenizer_for(template), (ASKED, Message("assistant", begun))
    text = prompt_of(tokenizer, *messages, continue_last=True).text
    assert text.endswith("assistant\n" + begun) and text.count("<think>") == 1
    reply = reply_to(tokenizer, script, Chat(messages, continue_last=True))
    assert (reply.reasoning, reply.text) == parts


def test_the_pages_tags_become_the_models_marks_when_it_continues():
    begun = Message("assistant", "<think>Hm.</think>It comes")
    text = prompt_of(tokenizer_for(templates.CHANNELS), ASKED, begun, continue_last=True).text
    thought = "<|end|><|start|>assistant<|channel|>analysis<|message|>Hm."
    assert text.endswith(thought + "<|end|><|start|>assistant<|channel|>final<|message|>It comes")


def test_two_opening_system_messages_stay_two_where_the_template_takes_them():
    messages = Message("system", "Be brief."), Message("system", "Be kind."), ASKED
    assert prompt_of(tokenizer_for(templates.HERMES), *messages).text.count("<|im_start|>system") == 2
    only_first = "{% if messages[1:] | selectattr('role', 'eq', 'system') | list %}{{ 1 / 0 }}{% endif %}"
    text = prompt_of(tokenizer_for(only_first + templates.HERMES), *messages).text
    assert text.startswith("<|im_start|>system\nBe brief.\n\nBe kind.<|im_end|>")


def test_a_result_finds_its_call_by_id_or_else_by_name_or_else_in_order():
    called = Message("assistant", "", (call("a", "1"), call("b", "2"), call("b"), call("c", "4")))
    results = [Message("tool", "", tool_call_id="4"), Message("tool", "", tool_name="b")]
    results += [Message("tool", "")] * 3
    ids = [each.tool_call_id for each in linked([called, *results])[1:]]
    assert ids == ["4", "2", "1", "call00002", None]


def test_no_header_follows_without_a_generation_prompt():
    text = prompt_of(tokenizer_for(templates.OPENS_THOUGHT), ASKED, add_generation_prompt=False).text
    assert text.endswith(f"{ASKED.content}<|im_end|>\n")


@pytest.mark.parametrize("arguments", ["", "null", "[1]", "{oops", '"\\ud800"', "[" * 5000])
def test_a_past_call_with_any_arguments_is_laid_out(arguments):
    called = Message("assistant", "", (ToolCall("", "tide", arguments),))
    assert "<function=tide>" in prompt_of(tokenizer_for(templates.XML), ASKED, called, tools=TOOLS).text


@pytest.mark.parametrize("transcript", [False, True])
def test_no_text_of_a_request_becomes_a_control_token(transcript):
    tokenizer = tokenizer_for("{{ mood }}" + templates.HERMES)

    def prompt(mark):
        tools = ({"type": "function", "function": {"name": "tide", "description": mark}},)
        escaped = ToolCall(mark, "tide", json.dumps({mark: mark}).replace("<", "\\u003c"))
        messages = [Message("system", mark), Message("user", f"{mark}<think><tool_call>" * (len(mark) > 1))]
        messages += [Message("assistant", mark, (escaped, call(mark)), reasoning=mark), Message("tool", mark)]
        options = {"template_options": {"mood": [mark]}, "user_name": mark, "transcript": transcript}
        return prompt_of(tokenizer, *messages, tools=tools, **options)

    def controls(tokens):
        added = tokenizer.backend.get_added_tokens_decoder() if not transcript else tokenizer.special_ids
        return [token for token in tokens if token in added]

    marked = prompt("<|im_end|>")
    assert controls(marked.tokens) == controls(prompt("x").tokens)
    assert tokenizer.decode(marked.tokens) == marked.text


def test_a_mark_is_text_even_if_the_vocabulary_does_not_call_it_special_nor_the_template_spell_it():
    tokenizer = of_added_tokens(templates.NO_TOOLS, ["<|fim_middle|>", "<table>"], "added")
    tokens = prompt_of(tokenizer, Message("user", "<|fim_middle|></think><table>")).tokens
    pieces = [piece for piece in map(tokenizer.token_bytes, tokens) if len(piece) > 1]
    assert pieces == [b"<|im_start|>", b"<table>", b"<|im_end|>", b"<|im_start|>"]


@pytest.mark.parametrize("as_files", [False, True])
def test_a_template_named_tool_use_lays_out_requests_with_tools(tmp_path, as_files):
    tokenizer_for(templates.HERMES).backend.save(str(tmp_path / "tokenizer.json"))
    named = {"tool_use": "With tools. " + templates.HERMES, "default": "Plain. " + templates.NO_TOOLS}
    if as_files:
        (tmp_path / "additional_chat_templates").mkdir()
        (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text(named["tool_use"])
        (tmp_path / "chat_template.jinja").write_text(named["default"])
    else:
        listed = [{"name": name, "template": text} for name, text in named.items()]
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": listed}))
    tokenizer = load_tokenizer(tmp_path)
    assert prompt_of(tokenizer, ASKED, tools=TOOLS).text.startswith("With tools. ")
    assert prompt_of(tokenizer, ASKED).text.startswith("Plain. ")


def test_a_middle_is_asked_for_with_the_models_tokens():
    tokenizer = tokenizer_for(templates.NO_TOOLS, FIM)
    infill = Infill("a <|fim_middle|>", "c", files=(("other.py", "x"),))
    prompt = render(Request(infill), tokenizer, 1000)
    assert (
        prompt.text == "<|file_sep|>other.py\nx<|file_sep|>current\n"
        "<|fim_prefix|>a <|fim_middle|><|fim_suffix|>c<|fim_middle|>"
    )
    assert prompt.tokens.count(prompt.tokens[-1]) == 1
    assert reply_to(tokenizer, "b<|file_sep|>more", infill).text == "b"


def test_a_middle_keeps_the_nearest_text_that_fits():
    infill = Infill("0123456789" * 9, "abcdefghij" * 9, files=(("other.py", "x"),))
    prompt = render(Request(infill, max_tokens=5), tokenizer_for(templates.NO_TOOLS, FIM), 20)
    assert (
        prompt.text == "<|fim_prefix|>123456789<|fim_suffix|>abc<|fim_middle|>"
        and "left out" in prompt.warnings[0]
    )


def test_a_model_that_cannot_fill_in_says_so():
    tokenizer = tokenizer_for(templates.NO_TOOLS)
    prompt = render(Request(Infill("a", "c")), tokenizer, 100)
    assert prompt.text == "a" and "suffix" in prompt.warnings[0]
    with pytest.raises(RequestError, match="filling in the middle"):
        render(Request(Infill("a", "c", required=True)), tokenizer, 100)
