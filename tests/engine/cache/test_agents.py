"""An agent's conversation of 20 turns, on the caches of real models and with side requests between turns."""

import random
import string
from itertools import takewhile
from types import SimpleNamespace

import pytest
import torch
from tokenizers import Tokenizer as Vocabulary
from tokenizers.models import BPE

from halfbyte.kernels.batch import PAGE_TOKENS
from halfbyte.kernels.host import GIB
from halfbyte.kernels.step_profile import CPU_STEPS
from halfbyte.loaders.tokenizer.tokenizer import Tokenizer
from halfbyte.modules.engine.core import Engine
from halfbyte.modules.engine.request import Chat, Message, Request, Sampling
from halfbyte.modules.model.context import Memory, fit_context, plan_capacity
from tests.engine.fakes import run, text_of
from tests.model.test_context import GEMMA_4B, LLAMA_8B, QWEN_4B

pytestmark = pytest.mark.slow

ALPHABET = string.printable
SYSTEM_TOKENS, RESULT_TOKENS, REPLY_TOKENS, SUBAGENT_TOKENS = 16000, 70, 8, 9000
CACHES = {"dense": LLAMA_8B, "windows": GEMMA_4B, "hybrid": QWEN_4B}
# Each is how a template shows a message's `text`. `asked.at` is the index of the user's last.
TURNS = {
    "appends": "text",
    "drops old thoughts": "text.split('|')[-1] if loop.index0 < asked.at else text",
    "drops every thought": "text.split('|')[-1]",
    "moves its tools": "'TOOLS' * 30 * (loop.index0 == asked.at) ~ text",
    "rewrites the last turn": "text | upper if loop.last else text",
}
TEMPLATE = """{# tools and tool_calls #}{% set asked = namespace(at=0) %}
{%- for each in messages %}{% if each.role == 'user' %}{% set asked.at = loop.index0 %}{% endif %}{% endfor %}
{%- for each in messages %}{% set text = each.content %}<{{ each.role }}>{{ TURN }}</>{% endfor %}
{%- if add_generation_prompt %}<assistant>{% endif %}"""


class LetterRunner:
    """Has the limits that a server would give this cache, and writes random letters."""

    profile, weight_bytes = CPU_STEPS, 1

    def __init__(self, cache, free_bytes):
        self.spec = SimpleNamespace(cache=cache, vocab_size=len(ALPHABET), max_position_embeddings=131072)
        capacity = plan_capacity(self.spec, None, None, None, 16)
        self.limits = fit_context(self.spec, capacity, CPU_STEPS, [Memory(cache, free_bytes, on_gpu=True)])
        self._logits = torch.tensor([0.0 if each.islower() else -1e9 for each in ALPHABET])

    def forward(self, batch):
        return self._logits.repeat(len(batch.output_rows), 1)


def converse(cache, turn, free_bytes=12 * GIB):
    """For each turn after the first: its tokens, those that it shares with the last, and those reused."""
    letters = Vocabulary(BPE({letter: index for index, letter in enumerate(ALPHABET)}, []))
    template = TEMPLATE.replace("TURN", turn)
    tokenizer = Tokenizer(letters, named_tokens={}, adds_bos=False, eos_ids=(), chat_template=template)
    engine, chance = Engine(LetterRunner(cache, free_bytes), tokenizer), random.Random(0)

    def words(tokens):
        return "".join(chance.choices(string.ascii_lowercase, k=tokens))

    def ask(*messages):
        request = Request(Chat(messages), REPLY_TOKENS, Sampling(seed=len(messages)))
        events = run(engine, request)
        return engine.render(request).text, text_of(events), events[-1].timings.cache_n

    messages, earlier, counts = [Message("system", words(SYSTEM_TOKENS)), Message("user", words(200))], "", []
    for index in range(1, 21):
        prompt, reply, reused = ask(*messages)
        shared = sum(takewhile(bool, map(str.__eq__, prompt, earlier)))
        counts.append((len(prompt), shared, reused))
        earlier = prompt
        messages.append(Message("assistant", f"{reply}|{words(20)}"))
        # What the user says comes up again in later results.
        result = Message("tool", f"{words(RESULT_TOKENS + index)} go on")
        messages.append(result if index % 4 else Message("user", "go on"))
        ask(Message("user", words(SUBAGENT_TOKENS if index == 10 else 300)))
    return counts[1:]


@pytest.mark.parametrize("turn", TURNS)
@pytest.mark.parametrize("cache", CACHES)
def test_each_turn_reuses_all_that_the_template_leaves_in_place(cache, turn):
    counts = converse(CACHES[cache], TURNS[turn])
    assert max(shared - reused for _, shared, reused in counts) <= 2 * PAGE_TOKENS
    assert min(reused / tokens for tokens, _, reused in counts) >= 0.95


@pytest.mark.parametrize("cache", ["windows", "hybrid"])
def test_so_it_does_with_memory_for_little_more_than_the_agent_and_its_subagent(cache):
    counts = converse(CACHES[cache], TURNS["drops old thoughts"], free_bytes=4 * GIB)
    assert min(reused / tokens for tokens, _, reused in counts) >= 0.95
