"""The CPU kernels on the ops with a recurrent state."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.batch import Batch, Span
from halfbyte.kernels.ops import Buffer, Convolve, DeltaRule
from halfbyte.kernels.reference import ReferenceBackend
from tests.kernels.cases import random_norm, relative_error

LIMITS = Limits(max_rows=120, max_positions=120, pages=0, slots=6)


def convolution(width=37, taps=4, bias=True, activation="silu"):
    x, out = Buffer("x", width + 3), Buffer("out", width)
    return Convolve(x, out, torch.randn(width, taps), torch.randn(width) if bias else None, activation)


def delta_rule(key_heads=2, heads=4, key_dim=10, value_dim=40, cycled=False):
    values = heads * value_dim
    qkv, gates = Buffer("qkv", 2 * key_heads * key_dim + values), Buffer("gates", 5 + values + 2 * heads)
    sizes = key_heads, heads, key_dim, value_dim
    weights = -torch.logspace(-2, 1, heads), torch.randn(heads), random_norm("rms", value_dim)
    return DeltaRule(qkv, gates, Buffer("out", values), *sizes, *weights, cycled)


each_op = pytest.mark.parametrize("make_op", [convolution, delta_rule])


def inputs_of(op):
    return (op.x,) if isinstance(op, Convolve) else (op.qkv, op.gates)


def random_tokens(op, count):
    """Each row has the op's inputs side by side."""
    return torch.randn(count, sum(buffer.width for buffer in inputs_of(op)))


def step(program, op, *sequences):
    """Each sequence is (its tokens, the first to run, the end, its slot, its saves). Gives their outputs."""
    rows = torch.cat([tokens[first:end] for tokens, first, end, *_ in sequences])
    for buffer, values in zip(
        inputs_of(op), rows.split([one.width for one in inputs_of(op)], 1), strict=True
    ):
        program.buffer(buffer)[: len(rows)] = values
    spans = [
        Span([0] * (end - first), first, [], slot=slot, saves=saves)
        for _, first, end, slot, saves in sequences
    ]
    program.run(Batch.of(spans))
    return program.buffer(op.out)[: len(rows)].clone().split([len(span.tokens) for span in spans])


@pytest.mark.parametrize(
    ("make_op", "options"),
    [
        (convolution, {}),
        (convolution, {"width": 1040, "taps": 3, "bias": False, "activation": None}),
        (convolution, {"taps": 1}),
        (convolution, {"taps": 7, "activation": "gelu"}),
        (delta_rule, {}),
        (delta_rule, {"cycled": True, "value_dim": 7}),
        (delta_rule, {"key_heads": 1, "heads": 2, "key_dim": 128, "value_dim": 128}),
    ],
)
def test_steps_match_the_reference(backend, make_op, options):
    op = make_op(**options)
    one, two = random_tokens(op, 24), random_tokens(op, 6)

    def outputs(program):
        first = step(program, op, (one, 0, 19, 3, {1: 0, 18: 3}), (two, 0, 1, 5, None))
        second = step(program, op, (two, 1, 6, 5, None), (one, 19, 24, 3, {}), (one, 2, 4, 0, {0: 1}))
        return torch.cat([*first, *second, *step(program, op, (one, 19, 20, 3, None), (one, 3, 5, 1, None))])

    assert (
        relative_error(*(outputs(one.compile([op], LIMITS)) for one in (backend, ReferenceBackend()))) < 2e-5
    )


@pytest.mark.slow
@each_op
def test_a_row_is_bit_identical_in_any_chunk_company_and_team_and_from_any_saved_state(make_backend, make_op):
    op = make_op()
    tokens, other = random_tokens(op, 60), random_tokens(op, 60)
    programs = [make_backend(threads=threads).compile([op], LIMITS) for threads in (1, 2, 5)]
    [whole] = step(programs[0], op, (tokens, 0, 60, 0, None))

    @settings(max_examples=20)
    @given(st.sampled_from(programs), st.data())
    def check(program, data):
        first = slot = 0
        while first < 60:
            end = data.draw(st.integers(first + 1, 60))
            kept, next_slot = data.draw(st.integers(first + 1, end)), data.draw(st.integers(0, 3))
            own = tokens, first, end, slot, {kept - first - 1: next_slot}
            result = step(program, op, (other, 0, 1 + end % 7, 4, None), own)[1]
            assert torch.equal(result, whole[first:end])
            first, slot = kept, next_slot

    check()


@each_op
def test_a_sequence_starts_from_zero_whatever_its_slot_holds(backend, make_op):
    op = make_op()
    program, tokens = backend.compile([op], LIMITS), random_tokens(op, 5)
    [fresh] = step(program, op, (tokens, 0, 5, 2, None))
    step(program, op, (tokens * torch.nan, 0, 5, 2, None))
    assert torch.equal(step(program, op, (tokens, 0, 5, 2, None))[0], fresh)


def test_each_op_of_a_program_has_its_own_state(backend):
    rule = delta_rule()
    first = replace(convolution(rule.qkv.width), out=rule.qkv)
    second = replace(convolution(rule.out.width), x=rule.out, out=Buffer("last", rule.out.width))
    x, gates = torch.randn(3, 4, first.x.width), torch.randn(3, 4, rule.gates.width)

    def last_output(program):
        for index in range(3):
            program.buffer(first.x)[:4], program.buffer(rule.gates)[:4] = x[index], gates[index]
            program.run(Batch.of([Span([0, 0], 2 * index, [], slot=slot) for slot in (5, 4)]))
        return program.buffer(second.out)[:4]

    programs = (one.compile([first, rule, second], LIMITS) for one in (backend, ReferenceBackend()))
    assert relative_error(*map(last_output, programs)) < 2e-5


@each_op
@pytest.mark.parametrize(
    ("slot", "saves", "message"),
    [
        (6, {}, "no such slot"),
        (-1, {}, "no such slot"),
        (1, {0: 6}, "no such slot"),
        (1, {0: -2}, "no such slot"),
        (1, {0: 2, 1: 2}, "written twice"),
        (1, {0: 0}, "written twice"),
        (0, {}, "that another writes"),
    ],
)
def test_wrong_slots_are_refused_before_any_is_written(backend, make_op, slot, saves, message):
    op = make_op()
    program, tokens = backend.compile([op], LIMITS), random_tokens(op, 4)
    [whole] = step(program, op, (tokens, 0, 4, 0, {1: 0}))
    with pytest.raises(ValueError, match=message):
        step(program, op, (tokens, 2, 4, 0, None), (tokens, 2, 4, slot, saves))
    assert torch.equal(step(program, op, (tokens, 2, 4, 0, None))[0], whole[2:])
