"""The CPU kernels on routed experts."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.batch import Batch
from halfbyte.kernels.ops import Buffer, Expert, Experts, Projection, Routing
from halfbyte.kernels.reference import ReferenceBackend
from tests.kernels.cases import random_norm, random_weight, relative_error
from tests.kernels.table_weights import FORMS, random_table_weight

ROUNDING = 3e-2  # the largest error that 8-bit activations leave, after two linears
MAKERS = {
    "float": partial(random_weight, bits=16),
    "4 bits": random_weight,
    "8 bits": partial(random_weight, bits=8, group_size=24),
    "act-order": partial(random_weight, act_order=True),
    **{form: partial(random_table_weight, form) for form in FORMS},
}
# Each is the forms of a gate, an up and a down, for the experts in turn.
MIXTURES = [
    [("float",) * 3],
    [("4 bits",) * 3],
    [("act-order",) * 3],
    [("Q4_K", "Q4_K", "Q6_K")],
    [("Q4_K", "Q8_0", "MXFP4")],
    [("Q4_0",) * 3, ("Q4_1",) * 3, ("IQ4_NL",) * 3],
    [("float", "float", "Q5_K"), ("8 bits", "Q4_K", "float"), ("4 bits", "4 bits", "act-order")],
]


def experts_op(mixture, routing, count=6, width=64, inner=96, bias=True, **options):
    def expert(forms):
        shapes = (inner, width), (inner, width), (width, inner)
        return Expert(
            *(
                Projection(MAKERS[form](*shape), torch.randn(shape[0]) if bias else None)
                for form, shape in zip(forms, shapes, strict=True)
            )
        )

    experts = tuple(expert(mixture[index % len(mixture)]) for index in range(count))
    buffers = Buffer("x", width), Buffer("logits", count), Buffer("out", width)
    return Experts(*buffers, experts, routing, **options)


def mix(program, op, x, logits):
    """The output buffer is full of ones beforehand, unless it is x."""
    program.buffer(op.out).fill_(1)
    program.buffer(op.x)[: len(x)] = x
    program.buffer(op.logits)[: len(x)] = logits
    program.run(Batch.of_rows(len(x)))
    return program.buffer(op.out)[: len(x)].clone()


def error(backend, op, rows, logits=None):
    x = torch.randn(rows, op.x.width)
    logits = torch.randn(rows, op.logits.width) if logits is None else logits
    programs = (one.compile([op], Limits(rows, 0, 0)) for one in (backend, ReferenceBackend()))
    return relative_error(*(mix(program, op, x, logits) for program in programs))


@pytest.mark.parametrize("mixture", MIXTURES)
def test_every_form_of_weight_matches_the_reference(backend, mixture):
    op = experts_op(mixture, Routing(2), norm=random_norm("rms", 64))
    assert error(backend, op, 1) < ROUNDING
    assert error(backend, replace(op, out=op.x, accumulate=True), 150) < ROUNDING
    assert error(backend, replace(op, out=op.x, norm=None, limit=0.8), 150) < 2 * ROUNDING


@pytest.mark.parametrize("options", [{"activation": "gelu_tanh"}, {"limit": 0.5}, {"bias": False}])
@pytest.mark.parametrize("form", ["float", "4 bits", "act-order"])
def test_widths_need_not_be_whole_panels(backend, form, options):
    op = experts_op([(form,) * 3], Routing(3), width=41, inner=21, **options)
    assert error(backend, op, 9) < (1e-5 if form == "float" else ROUNDING)


@st.composite
def any_routing(draw):
    groups = draw(st.sampled_from([1, 1, 2, 4]))
    size, chosen_groups = draw(st.integers(1 + (groups > 1), 20 // groups)), draw(st.integers(1, groups))
    count = groups * size
    return count, Routing(
        draw(st.integers(1, size * chosen_groups)),
        draw(st.sampled_from(["softmax", "sigmoid"])),
        draw(st.booleans()),
        draw(st.sampled_from([1.0, 2.5])),
        torch.randn(count) / 4 if draw(st.booleans()) else None,
        groups,
        chosen_groups,
        torch.rand(count) + 0.5 if draw(st.booleans()) else None,
    )


@settings(max_examples=30)
@given(choice=any_routing(), tied=st.booleans())
def test_any_routing_chooses_and_weighs_as_the_reference(backend, choice, tied):
    count, routing = choice
    op = experts_op(MIXTURES[0], routing, count, width=8, inner=8)
    logits = torch.randint(2, (5, count)).float() if tied else 3 * torch.randn(5, count)
    assert error(backend, op, 5, logits) < 1e-5


def test_logits_that_are_not_finite_spoil_their_own_row_alone(backend):
    op = experts_op(MIXTURES[3], Routing(2, groups=2))
    program, x, logits = backend.compile([op], Limits(4, 0, 0)), torch.randn(4, 64), torch.randn(4, 6)
    expected = mix(program, op, x, logits)
    logits[0], logits[1, 3], logits[2] = torch.nan, torch.inf, -torch.inf
    result = mix(program, op, x, logits)
    assert result[0].isnan().all()
    assert torch.equal(result[3], expected[3])


@pytest.mark.slow
@pytest.mark.parametrize("mixture", MIXTURES)
def test_a_row_is_bit_identical_in_any_company(make_backend, mixture):
    op = experts_op(mixture, Routing(3), norm=random_norm("rms", 64), accumulate=True)
    x, logits = torch.randn(230, 64), torch.randn(230, 6) + torch.arange(6) / 2
    programs = [make_backend(threads=threads).compile([op], Limits(230, 0, 0)) for threads in (1, 2, 5)]
    together = mix(programs[0], op, x, logits)

    @settings(max_examples=12)
    @given(st.sampled_from(programs), st.sampled_from([1, 2, 3, 7, 40, 97, 230]), st.integers(0, 2**16))
    def check(program, count, seed):
        rows = torch.randperm(230, generator=torch.Generator().manual_seed(seed))[:count]
        assert torch.equal(mix(program, op, x[rows], logits[rows]), together[rows])

    check()


def test_only_the_chosen_experts_count_as_read(backend):
    op = experts_op([("Q4_K", "Q4_K", "Q6_K")], Routing(2), count=4, width=256, inner=256)
    one = sum(part.weight.nbytes for part in op.experts[0])
    assert backend.compile([op], Limits(1, 0, 0)).weight_bytes == 2 * one
