"""An agent's tools and conversation, and an engine whose model writes what it is told to."""

import json
from dataclasses import replace
from itertools import takewhile
from types import SimpleNamespace

import numpy as np

from halfbyte.modules.engine.core import Engine
from halfbyte.modules.engine.events import Delta
from halfbyte.modules.engine.prompt.prepare import render
from halfbyte.modules.engine.reply.form import Place
from halfbyte.modules.engine.reply.marks import spelled
from halfbyte.modules.engine.request import Chat, Message, Request, Sampling, ToolCall
from tests.engine.fakes import PagedRunner, drain

TIDE = {
    "type": "object",
    "properties": {
        "berth": {"type": "string", "description": "Where."},
        "days": {"type": "integer", "minimum": 0, "maximum": 99, "description": "How long."},
        "unit": {"type": "string", "enum": ["feet", "metres"]},
        "spring": {"type": "boolean"},
    },
    "required": ["berth"],
    "additionalProperties": False,
}
LOAD = {
    "type": "object",
    "properties": {
        "crates": {"type": "array", "items": {"$ref": "#/$defs/crate"}},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    },
    "required": ["crates"],
    "$defs": {
        "crate": {
            "type": "object",
            "properties": {"goods": {"type": "string"}, "tons": {"type": "number"}},
            "required": ["goods"],
            "additionalProperties": False,
        }
    },
}
TOOLS = (
    {"type": "function", "function": {"name": "tide", "description": "The tide.", "parameters": TIDE}},
    {"type": "function", "function": {"name": "load_ship", "description": "Loads it.", "parameters": LOAD}},
    {"type": "function", "function": {"name": "ship_time"}},
)
ASKED = Message("user", "When does the ship sail?")


def call(name, call_id="", **arguments):
    return ToolCall(call_id, name, json.dumps(arguments))


CONVERSATION = (
    Message("system", "You are the harbour master."),
    ASKED,
    Message(
        "assistant",
        "",
        (
            call("tide", "call_a_long_id", berth="Cork"),
            call("load_ship", "toolu_2", crates=[{"goods": "wool"}]),
        ),
        reasoning="Two things are needed.",
    ),
    Message("tool", "High at noon", tool_call_id="call_a_long_id"),
    Message("tool", "Stowed below", tool_call_id="toolu_2"),
    Message("assistant", "It sails on the ebb."),
    Message("system", "The wind has turned."),
    Message("user", "And from Kinsale?"),
    Message("assistant", "Let me look.", (call("tide", berth="Summercove"),), reasoning="Another port."),
    Message("tool", "Low at dusk"),
)
FACTS = (
    *(
        "harbour master",
        "ship_time",
        "ship sail",
        "Cork",
        "wool",
        "High at noon",
        "Stowed below",
        "on the ebb",
    ),
    *("wind has turned", "from Kinsale", "Let me look", "Summercove", "Low at dusk"),
)


class Writer(PagedRunner):
    """Favours the script's next token, and after the script an end token. Otherwise its logits are noise."""

    def __init__(self, tokenizer, script, seed):
        super().__init__(max_rows=2**15, max_positions=2**15, pages=2**11, vocab_size=tokenizer.vocab_size)
        self._script, self._random = iter(script), np.random.default_rng(seed)
        self._end = tokenizer.backend.token_to_id("</s>")
        closers = [tokenizer.encode(each)[0] for each in '"]}']
        self._eager = [*closers, *tokenizer.backend.get_added_tokens_decoder()]

    def forward(self, batch):
        logits = self._random.standard_normal((len(batch.output_rows), self.spec.vocab_size), np.float32)
        logits[:, self._eager] += 1.5
        if len(logits):
            logits[0, next(self._script, self._end)] = 100
        return SimpleNamespace(numpy=lambda force: logits)


def prompt_of(tokenizer, *messages, **fields):
    return render(Request(Chat(messages, **fields)), tokenizer, 2**20)


def reply_to(tokenizer, script, chat=None, seed=0, **request):
    engine = Engine(
        Writer(tokenizer, tokenizer.encode(script) if isinstance(script, str) else script, seed), tokenizer
    )
    chat = chat or Chat((ASKED,), tools=TOOLS)
    started = engine.submit(
        0, Request(chat, **{"max_tokens": 3000, "sampling": Sampling(temperature=0), **request})
    )
    *events, finished = drain(engine)[0]
    deltas = [each for each in events if isinstance(each, Delta)]
    return SimpleNamespace(
        reasoning="".join(each.reasoning for each in deltas),
        text="".join(each.text for each in deltas),
        calls=[
            (each.name, json.loads(each.arguments))
            for each in finished.calls
            if finished.reason == "tool_calls"
        ],
        reason=finished.reason,
        finished=finished,
        warnings=started.warnings,
    )


def as_the_template_writes(tokenizer, message):
    """What a model writes for this message, after the generation prompt."""
    chat = Chat((ASKED,), tools=TOOLS, enable_thinking=True)
    prompt = render(Request(chat), tokenizer, 2**20)
    whole = render(
        Request(replace(chat, messages=(ASKED, message), add_generation_prompt=False)), tokenizer, 2**20
    )
    opening, written = (each.text.rpartition(ASKED.content)[2] for each in (prompt, whole))
    shared = "".join(
        one for one, _ in takewhile(lambda two: two[0] == two[1], zip(opening, written, strict=False))
    )
    if shared != opening and shared.rfind("<") > shared.rfind(">"):
        shared = shared[: shared.rfind("<")]
    script = written.removeprefix(shared)
    if (
        prompt.place is Place.THOUGHT
        and (closes := spelled(prompt.form.thought.closes)).strip() not in script
    ):
        script = closes + script
    return script, chat
