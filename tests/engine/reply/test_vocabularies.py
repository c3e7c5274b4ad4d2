"""A reply is read alike whatever the kind of vocabulary, and wherever its tokens begin and end."""

import re

import pytest

from halfbyte.modules.engine.errors import RequestError
from halfbyte.modules.engine.request import Chat, Message, ToolChoice
from tests.engine.reply import templates
from tests.engine.reply.chats import ASKED, TOOLS, as_the_template_writes, call, reply_to
from tests.engine.reply.vocabularies import TAGS, of_added_tokens, of_words, tokenizer_for

WRITTEN = Message("assistant", "Well.", (call("tide", berth="12 <b>", days=3),), reasoning="Hm.")
CUTS = {"words": r"\s*\S+|\s+", "lines": r"[^\n]+|\n+", "fives": r"(?s).{1,5}"}


def ids_of(tokenizer, pieces):
    ids = {
        tokenizer.token_bytes(token).decode(errors="ignore"): token for token in range(tokenizer.vocab_size)
    }
    return [ids[piece] for piece in pieces]


@pytest.mark.parametrize("template", [templates.HERMES, templates.XML], ids=["JSON", "XML"])
@pytest.mark.parametrize("vocabulary", [of_words, of_added_tokens])
@pytest.mark.parametrize("marks", ["special", "added", "spelled"])
def test_a_thought_a_text_and_a_call_in_any_tokens(template, vocabulary, marks):
    script = as_the_template_writes(tokenizer_for(template), WRITTEN)[0].removesuffix("<|im_end|>\n")
    parts = [script] if marks == "spelled" else re.split(f"({'|'.join(TAGS)})", script)
    for cut in CUTS.values():
        pieces = [each for part in parts for each in ([part] if part in TAGS else re.findall(cut, part))]
        tokenizer = vocabulary(template, pieces, marks)
        reply = reply_to(tokenizer, ids_of(tokenizer, pieces))
        assert (reply.reasoning, reply.text, reply.warnings) == ("Hm.", "Well.", ())
        assert reply.calls == [("tide", {"berth": "12 <b>", "days": 3})]


def test_an_argument_may_hold_added_tokens_that_look_like_marks():
    pieces = ["<tool_call>", '{"name": "tide", "arguments": {"berth": "', "<table>", "<think>", '"}}']
    tokenizer = of_added_tokens(templates.HERMES, pieces, "added")
    reply = reply_to(tokenizer, ids_of(tokenizer, [*pieces, "</tool_call>"]))
    assert reply.calls == [("tide", {"berth": "<table><think>"})]


def test_a_call_that_the_vocabulary_cannot_spell_stays_text():
    tokenizer = of_words(templates.HERMES, ["Ahoy"], "added")
    assert reply_to(tokenizer, ids_of(tokenizer, ["<tool_call>", "Ahoy"])).text == "<tool_call>Ahoy"
    with pytest.raises(RequestError, match="tools cannot be enforced"):
        reply_to(tokenizer, [], Chat((ASKED,), tools=TOOLS, tool_choice=ToolChoice(required=True)))
