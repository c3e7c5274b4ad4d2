"""The cases of dense models: lookups, linears, attention and whole layers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from halfbyte.kernels.adapter import Adapter, LowRank
from halfbyte.kernels.batch import Span
from halfbyte.kernels.check_cases.inputs import ENTRIES, TABLE_FORMS, Case, Random, TableForm, attention_op
from halfbyte.kernels.ops import (
    Attention,
    Buffer,
    EncoderAttention,
    KeepOutputRows,
    Linear,
    Lookup,
    Normalize,
    NormKind,
    Op,
    Projection,
)

INPUTS, OUTPUTS = 1024, 72  # enough inputs to be split between blocks, and outputs that need padding
WIDE = 4096, 1664  # enough for every multiprocessor of an H100
HIDDEN, EXPANDED = 256, 320
SHORT = 16  # the longest span that counts as decoding
# The new tokens of three sequences in each step: prompts of one more than a tile, with and without a cached
# prefix; a prompt beside short spans; and decode steps, of which the second may be a replay.
ATTENTION_STEPS = ((17, 33, 65), (65, 17, 33), (17, 1, 3), (1, 1, 1), (1, 1, 1))
RAGGED = 736, 136  # inputs and outputs of a weight with a table: neither fills its last tile


def dense_cases(row_counts: Sequence[int]) -> Iterator[Case]:
    random = Random()
    yield from _row_cases(random, row_counts)

    def attention(name: str, op: Attention) -> Case:
        ops: list[Op] = [Lookup(op.qkv, random.normal(ENTRIES, op.qkv.width)), op]
        return Case(name, ops, op.out, random.conversation(ATTENTION_STEPS))

    # Between them, the heads have each width that attention is compiled for.
    query_norm, key_norm = random.norm("rms", 128), random.norm("rms", 128)
    yield attention("attention", attention_op(2, 2, 64))
    yield attention(
        "grouped attention", replace(attention_op(6, 2, 128), query_norm=query_norm, key_norm=key_norm)
    )
    yield attention("windowed attention", replace(attention_op(2, 1, 512), window=40))
    yield attention("capped attention", replace(attention_op(2, 1, 200), softcap=2.0))
    yield attention("attention with sinks", replace(attention_op(5, 1, 64), sinks=2 + random.normal(5)))

    qkv, out = Buffer("qkv", 3 * 64), Buffer("out", 64)
    ops: list[Op] = [Lookup(qkv, random.normal(ENTRIES, qkv.width)), EncoderAttention(qkv, out, 2, 32**-0.5)]
    texts = [Span(random.tokens(count), 0, [], count) for count in (3, 65, 1, 17)]
    yield Case("attention both ways", ops, out, [texts])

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
    yield _adapted_layer_case(random)
    yield from _narrow_cache_cases(random)


def replayed_layer() -> Case:
    """Each graph is replayed on other tokens, lengths and sequences than it was captured with."""
    random = Random()
    steps = random.conversation([(62, 0, 0), (1, 0, 0), (1, 1, 1), (1, 2, 1), (1, 0, 0), (0, 0, 1)])
    return _layer_case("replayed graph", random, "rms", steps)


def _narrow_cache_cases(random: Random) -> Iterator[Case]:
    """Each compiled width, mixed in blocks of 8 to 512. Values have no norm, so backends round them alike."""
    shapes = {
        "attention": attention_op(2, 2, 64),
        "grouped attention": replace(attention_op(4, 2, 128), key_norm=random.norm("rms", 128)),
        "capped attention": replace(attention_op(2, 1, 200), softcap=2.0),
        "windowed attention": replace(attention_op(1, 1, 512), window=20),
    }
    for name, op in shapes.items():
        ops: list[Op] = [Lookup(op.qkv, random.normal(ENTRIES, op.qkv.width)), op]
        yield Case(f"8-bit {name}", ops, op.out, random.conversation([(17, 2), (17, 0), (1, 1)]), kv_bits=8)


def _row_cases(random: Random, row_counts: Sequence[int]) -> Iterator[Case]:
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


def _table_cases(random: Random, row_counts: Sequence[int]) -> Iterator[Case]:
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


def _mixed_layer_case(random: Random, steps: Sequence[Sequence[Span]]) -> Case:
    """The parts of a linear differ in form, and the head is the embeddings."""
    hidden, expanded, out = Buffer("hidden", HIDDEN), Buffer("expanded", EXPANDED), Buffer("out", ENTRIES)
    attention = attention_op(4, 2, 64)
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


def _adapted_layer_case(random: Random) -> Case:
    """Two adapters and none, in a prompt's step and in decode steps, whose rows change adapters."""
    steps = random.conversation([(3, 2, 4), (1, 1, 1), (0, 1, 1)])
    layer = _layer_case("layer with adapters", random, "rms", steps)
    ops = [
        replace(
            op, parts=tuple(replace(part, site=f"{number}.{place}") for place, part in enumerate(op.parts))
        )
        if isinstance(op, Linear)
        else op
        for number, op in enumerate(layer.ops)
    ]
    shapes = {str(part.site): part.weight.shape for op in ops if isinstance(op, Linear) for part in op.parts}

    def adapter(rank: int) -> Adapter:
        updates = {
            site: LowRank(
                random.normal(rank, inputs), random.normal(outputs, rank), 0.5 / (rank * inputs) ** 0.5
            )
            for site, (outputs, inputs) in shapes.items()
        }
        return Adapter(bytes([rank]), updates)

    adapters = None, adapter(2), adapter(5)
    adapted = [[replace(span, adapter=adapters[span.slot]) for span in spans] for spans in steps]
    return replace(layer, ops=ops, steps=adapted)


def _layer_case(name: str, random: Random, kind: NormKind, steps: Sequence[Sequence[Span]]) -> Case:
    """A whole layer and a head, where a backend may fuse neighbours. LLaMA's is gated and in act-order."""
    llama = kind == "rms"
    hidden, expanded, out = Buffer("hidden", HIDDEN), Buffer("expanded", EXPANDED), Buffer("out", OUTPUTS)
    attention = attention_op(4, 2 if llama else 4, 64)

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
