"""Counts the tokens that windowed and recurrent models compute again, and the memory of their caches.

The counts come from the real engine, over a runner that computes nothing. With --resident, real kernels
read a long prompt with and without giving window pages back, and the process's growth is measured.
"""

import argparse
import random
import string
from collections.abc import Mapping, Sequence
from dataclasses import replace

import psutil
import torch
from tokenizers import Tokenizer as Vocabulary
from tokenizers.models import BPE

from halfbyte.kernels.batch import PAGE_TOKENS, Batch
from halfbyte.kernels.cpu.backend import CpuBackend
from halfbyte.kernels.step_profile import CPU_STEPS
from halfbyte.loaders.blocks import SelfAttention
from halfbyte.loaders.random_weights import RandomWeights, shape_spec
from halfbyte.loaders.spec import DecoderSpec
from halfbyte.loaders.tokenizer.tokenizer import Tokenizer
from halfbyte.modules.engine.core import Engine
from halfbyte.modules.engine.events import Delta
from halfbyte.modules.engine.request import Chat, Message, Request, Sampling
from halfbyte.modules.model.device_runner import DeviceRunner
from halfbyte.modules.model.graph import DecoderGraph
from halfbyte.modules.model.memory import Capacity, fit_limits

MIB = 1 << 20
CHAT_TOKENS, LONG_TOKENS, MESSAGE_TOKENS, REPLY_TOKENS = 8000, 32000, 100, 300
TURN_TOKENS = MESSAGE_TOKENS + REPLY_TOKENS + 12  # with the template's
RESIDENT_TOKENS = 2000, 8000, 16000, 32000
SERVER = Capacity(32768, None, 16)
ALPHABET = string.ascii_lowercase + "<>/"
TEMPLATE = "{% for each in messages %}<{{ each.role[0] }}>{{ each.content }}</>{% endfor %}<a>"


class IdleRunner:
    """Has a shape's cache and limits, counts its rows, and finds every letter as likely as any other."""

    profile, kernels, weight_bytes = CPU_STEPS, "none", 1

    def __init__(self, spec: DecoderSpec) -> None:
        self.spec = replace(spec, vocab_size=len(ALPHABET))
        self.limits = fit_limits(spec, SERVER, CPU_STEPS, 1 << 40)
        self.rows = 0

    def forward(self, batch: Batch) -> torch.Tensor:
        self.rows += len(batch.tokens)
        return torch.zeros(len(batch.output_rows), len(ALPHABET))


class Talk:
    """A chat in which a letter is a token."""

    def __init__(self, spec: DecoderSpec, tokens: int) -> None:
        letters = Vocabulary(BPE({letter: index for index, letter in enumerate(ALPHABET)}, []))
        tokenizer = Tokenizer(letters, named_tokens={}, adds_bos=False, eos_ids=(), chat_template=TEMPLATE)
        self._runner = IdleRunner(spec)
        self.engine = Engine(self._runner, tokenizer)
        self._random = random.Random(0)
        turns = tokens // TURN_TOKENS
        self.texts = [self.words(length) for length in (MESSAGE_TOKENS, REPLY_TOKENS) * turns]

    def words(self, tokens: int) -> str:
        return "".join(self._random.choices(string.ascii_lowercase, k=tokens))

    def say(self, text: str) -> int:
        """Adds a message and its reply, and gives the count of prompt tokens that were computed."""
        self.texts.append(text)
        messages = (Message(("user", "assistant")[index % 2], each) for index, each in enumerate(self.texts))
        sampling = Sampling(seed=self._random.getrandbits(31))
        self._runner.rows = 0
        self.texts.append(generate(self.engine, Request(Chat(tuple(messages)), REPLY_TOKENS, sampling)))
        return self._runner.rows - (REPLY_TOKENS - 1)

    def take_back(self) -> str:
        """Removes the last turn, and gives its message."""
        self.texts.pop()
        return self.texts.pop()


def generate(engine: Engine, request: Request) -> str:
    engine.submit(0, request)
    events = []
    while engine.busy:
        events += [event for _, event in engine.step()]
    return "".join(event.text for event in events if isinstance(event, Delta))


def recomputed(spec: DecoderSpec) -> list[int]:
    """The most tokens beyond the new text: next turn, regenerated, edited, thinking dropped.

    Each chat is one token longer than the last, so that its messages end at every place in a page. The
    template's own tokens do not count as new text.
    """
    counts, length = [], MESSAGE_TOKENS
    for shift in range(PAGE_TOKENS):
        talk = Talk(spec, CHAT_TOKENS)
        talk.say(talk.words(length + shift))
        following = talk.say(talk.words(length)) - length
        regenerated = talk.say(talk.take_back())
        talk.take_back()
        edited = talk.say(talk.words(length)) - length
        talk.texts[-1] = talk.texts[-1][-length:]
        counts.append((following, regenerated, edited, talk.say(talk.words(length)) - 2 * length))
    return [max(column) for column in zip(*counts, strict=True)]


def touched_bytes(engine: Engine, spec: DecoderSpec) -> int:
    """All that the cache has ever written to, which is what it costs on the CPU."""
    pools = engine.state.window_pages, engine.state.slots
    full = engine.pool.touched_pages * PAGE_TOKENS * spec.cache.full_bytes
    return full + sum(pool.touched * pool.item_bytes for pool in pools)


def memory(spec: DecoderSpec) -> list[int]:
    """At 32,000 tokens: what the layers need, what one prompt takes, and what a chat grows to by turns."""
    cache, engine, talk = spec.cache, Engine(IdleRunner(spec)), Talk(spec, 0)
    generate(engine, Request((1,) * (LONG_TOKENS - REPLY_TOKENS), REPLY_TOKENS, Sampling(seed=0)))
    turns, rest = divmod(LONG_TOKENS, TURN_TOKENS)
    for turn in range(turns):
        talk.say(talk.words(MESSAGE_TOKENS + (0 if turn else rest)))
    needed = LONG_TOKENS * cache.full_bytes + cache.window * cache.window_bytes + cache.state_bytes
    return [needed, touched_bytes(engine, spec), touched_bytes(talk.engine, spec)]


def resident_growth(gives_back: bool) -> list[int]:
    """How far the process has grown along a prompt, on a small model with wide, windowed heads."""
    tiny = shape_spec("llama-tiny")
    heads = SelfAttention(num_attention_heads=4, num_key_value_heads=4, head_dim=256, sliding_window=128)
    spec = replace(tiny, layers=tuple(replace(layer, mixer=heads) for layer in tiny.layers))
    limits = fit_limits(spec, SERVER, CPU_STEPS, 1 << 30)
    limits = (
        limits if gives_back else replace(limits, pages=SERVER.context_size // PAGE_TOKENS, window_pages=None)
    )
    engine = Engine(DeviceRunner(DecoderGraph(spec), RandomWeights(spec), CpuBackend(), limits))
    process, sizes = psutil.Process(), []
    before = process.memory_info().rss
    engine.submit(0, Request((1,) * LONG_TOKENS, 1))
    while engine.busy:
        engine.step()
        sizes.append(process.memory_info().rss - before)
    return [sizes[tokens // limits.max_rows] for tokens in RESIDENT_TOKENS]


def print_table(columns: Sequence[str], rows: Mapping[str, Sequence[object]]) -> None:
    print(f"| {' | '.join(columns)} |\n|---|{'--:|' * (len(columns) - 1)}")
    for name, values in rows.items():
        print(f"| {name} | {' | '.join(map(str, values))} |")
    print(flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", default=["qwen3.5-4b", "gemma3-4b"], help="as for bench --shape")
    parser.add_argument("--resident", action="store_true", help="measure with real kernels instead")
    args = parser.parse_args()
    if args.resident:
        ways = {"Given back": True, "Kept": False}
        growth = {name: [size // MIB for size in resident_growth(way)] for name, way in ways.items()}
        print_table(["Window pages; MiB at", *(f"{tokens:,}" for tokens in RESIDENT_TOKENS)], growth)
        return
    specs = {name: shape_spec(name) for name in args.shapes}
    print_table(
        ["Tokens computed beyond the new text", "Next turn", "Regenerated", "Edited", "Thinking dropped"],
        {name: recomputed(spec) for name, spec in specs.items()},
    )
    print_table(
        ["MiB at 32,000 tokens", "The layers need", "One prompt and its reply", "A chat, turn by turn"],
        {name: [round(size / MIB) for size in memory(spec)] for name, spec in specs.items()},
    )


if __name__ == "__main__":
    main()
