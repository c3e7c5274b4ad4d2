"""What the self-check runs: small programs that between them take every path of a real model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from halfbyte.kernels.batch import Span
from halfbyte.kernels.ops import (
    Attention,
    Buffer,
    KeepOutputRows,
    Linear,
    Lookup,
    Norm,
    Normalize,
    NormKind,
    Op,
    Projection,
    Rotary,
)
from halfbyte.kernels.packing import packed_length
from halfbyte.kernels.weight import QuantizedWeight, counting_table

INPUTS, OUTPUTS = 1024, 72  # enough inputs to be split between blocks, and outputs that need padding
WIDE = 4096, 1664  # enough for every multiprocessor of an H100
HIDDEN, EXPANDED = 256, 320
ENTRIES = 128  # in each table, and so the most positions
PAGES = 20
SHORT = 16  # the longest span that counts as decoding
# The new tokens of three sequences in each step: prompts of one more than a tile, with and without a cached
# prefix; a prompt beside short spans; and decode steps, of which the second may be a replay.
ATTENTION_STEPS = ((17, 33, 65), (65, 17, 33), (17, 1, 3), (1, 1, 1), (1, 1, 1))
RAGGED = 736, 136  # inputs and outputs of a weight with a table: neither fills its last tile
UNEVEN = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@dataclass(frozen=True, slots=True)
class TableForm:
    table: tuple[int, ...]
    group_size: int = 32
    block_groups: int = 1  # above 1, there are subscales
    offsets: bool = False
    scale_type: torch.dtype = torch.float16
    gain: float = 1.0


# Between them they have each kind of code, and each way to hold scales.
TABLE_FORMS = {
    "4-bit table": TableForm(counting_table(4, 0), 32, 8, offsets=True),
    "5-bit table": TableForm(counting_table(5, 0), offsets=True),
    "6-bit table": TableForm(counting_table(6, -32), 16, 16),
    "8-bit table": TableForm(counting_table(8, -128)),
    "uneven table": TableForm(UNEVEN, 16, scale_type=torch.float8_e4m3fn, gain=1e-4),
}


@dataclass(frozen=True, slots=True)
class Case:
    name: str
    ops: Sequence[Op]
    out: Buffer
    steps: Sequence[Sequence[Span]]


def cases(row_counts: Sequence[int]) -> Iterator[Case]:
    random = _Random()
    yield from _row_cases(random, row_counts)

    def attention(name: str, op: Attention) -> Case:
        ops: list[Op] = [Lookup(op.qkv, random.normal(ENTRIES, op.qkv.width)), op]
        return Case(name, ops, op.out, random.conversation(ATTENTION_STEPS))

    # Between them, the heads have each width that attention is compiled for.
    query_norm, key_norm = random.norm("rms", 128), random.norm("rms", 128)
    yield attention("attention", _attention(2, 2, 64))
    yield attention(
        "grouped attention", replace(_attention(6, 2, 128), query_norm=query_norm, key_norm=key_norm)
    )
    yield attention("windowed attention", replace(_attention(2, 1, 512), window=40))
    yield attention("capped attention", replace(_attention(2, 1, 200), softcap=2.0))
    yield attention("attention with sinks", replace(_attention(5, 1, 64), sinks=2 + random.normal(5)))

    # Any count of rows is a decode step if its spans are short.
    decoding = [
        random.conversation([[min(SHORT, rows - first) for first in range(0, rows, SHORT)]])[0]
        for rows in row_counts
    ]
    reply = random.conversation([(17,), (1,), (1,)])
    yield _layer_case("LLaMA layer", random, "rms", decoding + reply)
    yield _layer_case("OPT layer", random, "layer", decoding[:2] + reply)
    yield from _table_cases(random, row_counts)
    yield _mixed_layer_case(random, decoding[:2] + reply)


def replay_case() -> Case:
    """Each graph is replayed on other tokens, lengths and sequences than it was captured with."""
    random = _Random()
    steps = random.conversation([(62, 0, 0), (1, 0, 0), (1, 1, 1), (1, 2, 1), (1, 0, 0), (0, 0, 1)])
    return _layer_case("replayed graph", random, "rms", steps)


class _Random:
    """The same on every machine."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self._generator)

    def tokens(self, count: int) -> list[int]:
        return self.integers(0, ENTRIES, count).tolist()

    def norm(self, kind: NormKind, width: int) -> Norm:
        return Norm(
            kind, 1 + self.normal(width) / 4, self.normal(width) / 4 if kind == "layer" else None, 1e-5
        )

    def projection(self, inputs: int, outputs: int, bits: int, act_order: bool) -> Projection:
        bias = self.normal(outputs) / 2
        if bits == 16:
            return Projection((self.normal(outputs, inputs) / inputs**0.5).half(), bias)
        group_size = 128 if inputs % 128 == 0 else 32
        groups = (inputs // group_size, outputs)
        weight = QuantizedWeight(
            self.integers(-(2**31), 2**31, packed_length(inputs, bits), outputs).int(),
            (self.integers(100, 300, *groups) / 100 / 2**bits / inputs**0.5).half(),
            self.integers(0, 2**bits, *groups).byte(),
            bits,
            inputs,
            group_size,
            torch.arange(inputs) * 37 % inputs // group_size if act_order else None,
        )
        return Projection(weight, bias)

    def table_weight(self, inputs: int, outputs: int, form: TableForm) -> QuantizedWeight:
        bits, groups = len(form.table).bit_length() - 1, inputs // form.group_size
        largest, two_levels = max(map(abs, form.table)), form.block_groups > 1
        size = 1 / (form.gain * largest * (32 if two_levels else 1) * inputs**0.5)
        scales = self.integers(100, 300, -(-groups // form.block_groups), outputs) / 400 * size
        subscales = self.integers(0 if form.offsets else -64, 64, groups, outputs).char()
        return QuantizedWeight(
            self.integers(-(2**31), 2**31, packed_length(inputs, bits), outputs).int(),
            scales.to(form.scale_type),
            None,
            bits,
            inputs,
            form.group_size,
            table=form.table,
            block_groups=form.block_groups,
            subscales=subscales if two_levels else None,
            offsets=(-scales * largest / 2).to(form.scale_type) if form.offsets else None,
            suboffsets=subscales.flip(0) if two_levels and form.offsets else None,
            gain=form.gain,
        )

    def steps(self, *row_counts: int) -> list[list[Span]]:
        return [[Span(self.tokens(rows), 0, [], rows)] for rows in row_counts]

    def conversation(self, steps: Sequence[Sequence[int]]) -> list[list[Span]]:
        """Sequences that start empty and grow by these counts of tokens, on scattered pages."""
        pages = torch.randperm(PAGES, generator=self._generator).view(-1, 4).tolist()
        return [
            [
                Span(self.tokens(count), sum(step[index] for step in steps[:done]), pages[index], count)
                for index, count in enumerate(counts)
                if count
            ]
            for done, counts in enumerate(steps)
        ]


def _row_cases(random: _Random, row_counts: Sequence[int]) -> Iterator[Case]:
    x, out = Buffer("x", INPUTS), Buffer("out", OUTPUTS)
    lookup, norm = Lookup(x, random.normal(ENTRIES, INPUTS).half()), random.norm("layer", INPUTS)
    positions = Lookup(x, random.normal(ENTRIES, INPUTS), True)
    spans = [Span(random.tokens(5), 2, [], 2), Span(random.tokens(2), 0, [])]
    yield Case(
        "lookup and norm", [lookup, positions, Normalize(x, x, norm), KeepOutputRows((x,))], x, [spans]
    )

    for bits in (4, 8, 16):
        parts = tuple(random.projection(INPUTS, OUTPUTS, bits, act_order=True) for _ in range(2))
        ops: list[Op] = [lookup, Linear(x, out, parts, norm, "silu", gated=True)]
        # The first count comes twice, because a backend may replay a step that it has seen.
        yield Case(f"{bits}-bit linear", ops, out, random.steps(*row_counts, row_counts[0]))

    x, out = Buffer("x", WIDE[0]), Buffer("out", WIDE[1])
    ops = [Lookup(x, random.normal(ENTRIES, x.width)), Linear(x, out, (random.projection(*WIDE, 4, False),))]
    yield Case("wide linear", ops, out, random.steps(row_counts[0]))


def _table_cases(random: _Random, row_counts: Sequence[int]) -> Iterator[Case]:
    x, out = Buffer("x", RAGGED[0]), Buffer("out", RAGGED[1])
    lookup = Lookup(x, random.normal(ENTRIES, x.width))
    for name, form in TABLE_FORMS.items():
        weight = random.table_weight(x.width, out.width, form)
        linear = Linear(x, out, (Projection(weight),))
        yield Case(f"{name} linear", [lookup, linear], out, random.steps(*row_counts))
        yield Case(f"{name} lookup", [Lookup(x, weight)], x, random.steps(9))

    x, out = Buffer("x", 99), Buffer("out", ENTRIES)
    table = random.normal(ENTRIES, x.width).bfloat16()
    ops: list[Op] = [Lookup(x, table, tied=True), Linear(x, out, (Projection(table),))]
    yield Case("tied floats", ops, out, random.steps(3))


def _mixed_layer_case(random: _Random, steps: Sequence[Sequence[Span]]) -> Case:
    """The parts of a linear differ in form, and the head is the embeddings."""
    hidden, expanded, out = Buffer("hidden", HIDDEN), Buffer("expanded", EXPANDED), Buffer("out", ENTRIES)
    attention = _attention(4, 2, 64)
    four, five, six, eight, uneven = TABLE_FORMS.values()

    def parts(x: Buffer, *kinds: tuple[int, TableForm]) -> tuple[Projection, ...]:
        return tuple(Projection(random.table_weight(x.width, *kind)) for kind in kinds)

    norms, head = [random.norm("rms", HIDDEN) for _ in range(3)], parts(hidden, (ENTRIES, six))
    ops: list[Op] = [
        Lookup(hidden, head[0].weight, tied=True),
        Linear(hidden, attention.qkv, parts(hidden, (256, four), (128, four), (128, six)), norms[0]),
        attention,
        Linear(attention.out, hidden, parts(attention.out, (HIDDEN, five)), accumulate=True),
        Linear(hidden, expanded, parts(hidden, (EXPANDED, uneven), (EXPANDED, four)), norms[1], "silu", True),
        Linear(expanded, hidden, parts(expanded, (HIDDEN, eight)), accumulate=True),
        Linear(hidden, out, head, norms[2]),
    ]
    return Case("layer of mixed tables", ops, out, steps)


def _attention(heads: int, kv_heads: int, head_dim: int) -> Attention:
    qkv, out = Buffer("qkv", (heads + 2 * kv_heads) * head_dim), Buffer("attended", heads * head_dim)
    rotary = Rotary(tuple(0.75**pair for pair in range(32)))
    return Attention(qkv, out, heads, kv_heads, head_dim, head_dim**-0.5, rotary)


def _layer_case(name: str, random: _Random, kind: NormKind, steps: Sequence[Sequence[Span]]) -> Case:
    """A whole layer and a head, where a backend may fuse neighbours. LLaMA's is gated and in act-order."""
    llama = kind == "rms"
    hidden, expanded, out = Buffer("hidden", HIDDEN), Buffer("expanded", EXPANDED), Buffer("out", OUTPUTS)
    attention = _attention(4, 2 if llama else 4, 64)

    def parts(x: Buffer, to: Buffer, count: int = 1, bits: int = 4) -> tuple[Projection, ...]:
        return tuple(random.projection(x.width, to.width, bits, act_order=llama) for _ in range(count))

    norms = [random.norm(kind, HIDDEN) for _ in range(3)]
    ops: list[Op] = [
        Lookup(hidden, random.normal(ENTRIES, HIDDEN) + (0 if llama else 3)),
        Linear(hidden, attention.qkv, parts(hidden, attention.qkv), norms[0]),
        attention,
        Linear(attention.out, hidden, parts(attention.out, hidden), accumulate=True),
        Linear(
            hidden, expanded, parts(hidden, expanded, 1 + llama), norms[1], "silu" if llama else "relu", llama
        ),
        Linear(expanded, hidden, parts(expanded, hidden), accumulate=True),
        Linear(hidden, out, parts(hidden, out, bits=8), norms[2]),
    ]
    return Case(name, ops, out, steps)
