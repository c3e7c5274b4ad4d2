"""What must hold for every chat template."""

import json

import jsonschema

from halfbyte.modules.engine.request import Chat, Message, ToolChoice
from tests.engine.reply.chats import (
    ASKED,
    CONVERSATION,
    FACTS,
    TOOLS,
    as_the_template_writes,
    call,
    prompt_of,
    reply_to,
)

CALLS = (
    call("tide", days=3, berth="12", spring=True, unit="feet"),
    call(
        "load_ship",
        crates=[{"goods": "wool, raw", "tons": 1.5}, {"goods": "tin"}],
        note="if a < b:\n    sail()",
    ),
    call("ship_time"),
)


def check_history(tokenizer):
    text = prompt_of(tokenizer, *CONVERSATION, tools=TOOLS).text
    assert [fact for fact in FACTS if fact not in text] == []
    assert (
        text.index("Cork") < text.index("High at noon") < text.index("on the ebb") < text.index("Summercove")
    )
    assert text.index("wool") < text.index("Stowed below")
    without_tools = prompt_of(tokenizer, *CONVERSATION).text
    assert [fact for fact in FACTS if fact not in without_tools] in ([], ["ship_time"])


def check_literal(tokenizer):
    controls = {token: tokenizer.decode([token]) for token in tokenizer.special_ids}

    def controls_with(text):
        messages = [
            Message("user", text),
            Message("assistant", "", (call("tide", berth=text),)),
            Message("tool", text),
        ]
        return [token for token in prompt_of(tokenizer, *messages, tools=TOOLS).tokens if token in controls]

    assert controls_with(" ".join(controls.values())) == controls_with("plain")


def check_text(tokenizer):
    script, chat = as_the_template_writes(
        tokenizer, Message("assistant", "At noon.", reasoning="The moon is full.")
    )
    reply = reply_to(tokenizer, script, chat)
    assert (reply.reasoning, reply.text.strip()) == (
        "The moon is full." if "moon" in script else "",
        "At noon.",
    )


def check_calls(tokenizer, calls):
    script, chat = as_the_template_writes(
        tokenizer, Message("assistant", "", calls, reasoning="The moon is full.")
    )
    tokens = tokenizer.encode(script)
    end = next((place for place, token in enumerate(tokens) if token in tokenizer.eos_ids), len(tokens))
    first_turn = tokenizer.decode(tokens[:end])  # some templates take one call a turn
    expected = [(each.name, json.loads(each.arguments)) for each in calls if each.name in first_turn]
    reply = reply_to(tokenizer, script, chat)
    assert (reply.calls, reply.text.strip(), reply.reason) == (expected, "", "tool_calls")
    assert reply.reasoning == ("The moon is full." if "moon" in script else "")


def check_noise(tokenizer, required):
    """A model that writes noise, once a call has begun or must, still writes a valid one."""
    tools = ({"type": "function", "function": {"name": "tide", "parameters": STRICT}},)
    script = ""
    if not required:
        script = as_the_template_writes(tokenizer, Message("assistant", "", CALLS[:1]))[0]
        script = script[: script.index("days" if script.index("days") < script.index("berth") else "berth")]
    chat = Chat((ASKED,), tools=tools, tool_choice=ToolChoice(required), enable_thinking=True)
    reply = reply_to(tokenizer, script, chat)
    assert reply.reason == "tool_calls", reply
    for _, arguments in reply.calls:
        jsonschema.validate(arguments, STRICT)


STRICT = {
    "type": "object",
    "properties": {
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
        "unit": {"enum": ["feet", "metres"]},
    },
    "required": ["days", "unit"],
    "additionalProperties": False,
}
