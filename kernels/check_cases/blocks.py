"""The cases of experts, of recurrent state, and of the settings that come with them."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from halfbyte.kernels.batch import Span
from halfbyte.kernels.check_cases.inputs import ENTRIES, PAGES, TABLE_FORMS, Case, Random, attention_op
from halfbyte.kernels.ops import (
    Buffer,
    Convolve,
    DeltaRule,
    Expert,
    Experts,
    Lookup,
    Multiply,
    Normalize,
    Op,
    Projection,
    QueryGrowth,
    Routing,
    Scale,
)

EXPERTS, INNER = 6, 64
# Few rows for each expert; a padded step and its replay; and more than a block of rows for a favourite.
EXPERT_STEPS = 10, 3, 3, 66


def block_cases() -> Iterator[Case]:
    random = Random()
    yield _elementwise_case(random)
    yield _shared_attention_case(random)
    convolve, rule = _recurrent_ops(random)
    lookup, steps = _lookup(random, convolve.x), _recurrent_steps(random)
    yield Case("convolution", [lookup, convolve], convolve.out, steps)
    yield Case("delta rule", [lookup, convolve, rule], rule.out, steps)
    yield from _expert_cases(random)


def replayed_blocks() -> Case:
    """Rows take their places in an expert's list in any order, which must change no bit."""
    random = Random()
    convolve, rule = _recurrent_ops(random)
    experts = _experts(random, rule.out, _four_bits(random))
    ops: list[Op] = [_lookup(random, convolve.x), _lookup(random, experts.logits), convolve, rule, experts]
    steps = random.conversation([(1, 1, 1), (2, 0, 1), (1, 1, 2), (0, 3, 0)])
    return Case("replayed experts and state", ops, experts.out, steps)


def _lookup(random: Random, out: Buffer) -> Lookup:
    return Lookup(out, random.normal(ENTRIES, out.width))


def _elementwise_case(random: Random) -> Case:
    x, by, gate = Buffer("x", 300), Buffer("by", 310), Buffer("gate", 1)
    ops: list[Op] = [
        *(_lookup(random, buffer) for buffer in (x, by, gate)),
        Multiply(x, by, first_column=7),
        Normalize(x, x, random.norm("rms", 60), accumulate=True),
        Multiply(x, gate, sigmoid=True),
        Scale(x, 1.5, cap=4.0),
    ]
    return Case("scales, gates and norms by runs", ops, x, random.steps(3))


def _shared_attention_case(random: Random) -> Case:
    """Full attention beside a window with pages of its own, which a later op borrows."""
    full, window = attention_op(2, 1, 64), replace(attention_op(2, 1, 64), window=9)
    lender = replace(window, out=Buffer("lent", 128), value_norm=random.norm("rms", 64), lends="window")
    borrower = replace(window, qkv=full.out, out=Buffer("borrowed", 128), borrows="window")
    borrower = replace(borrower, query_norm=random.norm("rms", 64), query_growth=QueryGrowth(0.5, 8))
    ops: list[Op] = [_lookup(random, full.qkv), full, _lookup(random, lender.qkv), lender, borrower]
    steps = [
        [replace(span, window_pages=[PAGES - 1 - page for page in span.pages]) for span in spans]
        for spans in random.conversation([(33, 2), (1, 17), (1, 1)])
    ]
    return Case("shared attention", ops, borrower.out, steps)


def _recurrent_ops(random: Random) -> tuple[Convolve, DeltaRule]:
    key_heads, heads, key_dim, value_dim = 2, 4, 128, 8
    values = heads * value_dim
    qkv, out = Buffer("qkv", 2 * key_heads * key_dim + values), Buffer("mixed", values)
    x = Buffer("projected", qkv.width + values + 2 * heads)
    convolve = Convolve(x, qkv, random.normal(qkv.width, 4), random.normal(qkv.width), "silu")
    decay, norm = -torch.logspace(-2, 0, heads), random.norm("rms", value_dim)
    rule = DeltaRule(
        qkv, x, out, key_heads, heads, key_dim, value_dim, decay, random.normal(heads), norm, True
    )
    return convolve, rule


def _recurrent_steps(random: Random) -> list[list[Span]]:
    """A prompt leaves a snapshot, from which a sequence starts in a padded step. The last is a replay."""

    def span(count: int, cached: int, slot: int, saves: dict[int, int] | None = None) -> Span:
        return Span(random.tokens(count), cached, [], count, slot=slot, saves=saves)

    return [
        [span(66, 0, 0, {20: 3, 65: 0}), span(2, 0, 1)],
        [span(1, 66, 0), span(1, 21, 3, {0: 2}), span(1, 2, 1)],
        [span(2, 22, 2), span(1, 0, 0)],
    ]


def _four_bits(random: Random) -> Callable[[int, str, int, int], Projection]:
    return lambda _, __, inputs, outputs: random.projection(inputs, outputs, 4, act_order=False)


def _experts(random: Random, x: Buffer, make: Callable[[int, str, int, int], Projection]) -> Experts:
    """`make` takes an expert's number, a role, and the inputs and outputs."""
    shapes = {"gate": (x.width, INNER), "up": (x.width, INNER), "down": (INNER, x.width)}
    experts = tuple(
        Expert(**{role: make(index, role, *shape) for role, shape in shapes.items()})
        for index in range(EXPERTS)
    )
    return Experts(x, Buffer("logits", EXPERTS), Buffer("out", x.width), experts, Routing(2))


def _expert_cases(random: Random) -> Iterator[Case]:
    forms = [*TABLE_FORMS.values()]

    def with_zero_points(expert: int, role: str, inputs: int, outputs: int) -> Projection:
        part = random.projection(inputs, outputs, 8 if role == "down" else 4, act_order=True)
        assert not isinstance(part.weight, torch.Tensor)
        return replace(part, weight=replace(part.weight, group_index=part.weight.input_groups().roll(expert)))

    def mixed(expert: int, role: str, inputs: int, outputs: int) -> Projection:
        if role == "up":
            return random.projection(inputs, outputs, 16, act_order=False)
        return Projection(random.table_weight(inputs, outputs, forms[expert % len(forms)]))

    def case(name: str, op: Experts, *row_counts: int) -> Case:
        ops: list[Op] = [_lookup(random, op.x), _lookup(random, op.logits), op]
        return Case(name, ops, op.out, random.steps(*row_counts))

    op = _experts(random, Buffer("x", 128), with_zero_points)
    routing = Routing(2, bias=torch.eye(EXPERTS)[1], expert_scales=1 + random.normal(EXPERTS) / 4)
    op = replace(op, out=op.x, routing=routing, norm=random.norm("rms", 128), accumulate=True)
    yield case("experts", op, *EXPERT_STEPS)

    op = _experts(random, Buffer("x", 96), mixed)
    routing = Routing(2, "sigmoid", normalize=False, scale=2.5, groups=3, chosen_groups=2)
    yield case("mixed experts", replace(op, routing=routing, limit=1.0), 10, 25)

    op = _experts(random, Buffer("x", 640), _four_bits(random))
    yield case("wide experts", op, 1)  # whose inputs are split between blocks
