"""The CPU kernels on weights with a table."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.batch import Batch
from halfbyte.kernels.cpu import program as cpu_program
from halfbyte.kernels.ops import Buffer, Linear, Lookup, Projection
from halfbyte.kernels.packing import pack_bits
from halfbyte.kernels.reference import ReferenceBackend
from halfbyte.kernels.weight import TABLE_BITS, TABLE_SCALE_TYPES, counting_table
from tests.kernels.cases import linear_op, random_norm, random_weight, relative_error, run_rows
from tests.kernels.table_weights import FORMS, random_table_weight, table_weight

ROUNDING = 2e-2  # the largest error that 8-bit activations leave in any output
every_form = pytest.mark.parametrize("form", FORMS)


def error(backend, op, x):
    return relative_error(run_rows(backend, op, x), run_rows(ReferenceBackend(), op, x))


def tokens_batch(tokens):
    return replace(Batch.of_rows(len(tokens)), tokens=np.array(tokens, np.int32))


@every_form
def test_products_match_the_reference(backend, form):
    op = linear_op(random_table_weight(form, 40, 320), bias=True)
    for rows in (1, 7):
        assert error(backend, op, torch.randn(rows, 320)) < ROUNDING


@every_form
def test_each_weight_that_multiplies_is_the_stored_one(backend, form):
    weight = random_table_weight(form, 33, 288)
    # An input that is alone in its row is rounded to the row's unit, to within float error.
    result = run_rows(backend, linear_op(weight), torch.eye(288))
    torch.testing.assert_close(result.T, weight.dequantize(), rtol=1e-2, atol=1e-7)
    ratios = (result.T * weight.dequantize()).sum(0) / weight.dequantize().square().sum(0)
    assert relative_error(result.T / ratios, weight.dequantize()) < 1e-5


@st.composite
def any_table(draw):
    bits = draw(st.sampled_from(TABLE_BITS))
    if bits > 4 or draw(st.booleans()):
        return counting_table(bits, draw(st.integers(-128, 128 - 2**bits)))
    largest = draw(st.sampled_from([12, 31, 64, 127]))
    values = st.lists(st.integers(-largest - 1, largest), min_size=2**bits, max_size=2**bits)
    return tuple(draw(values.filter(any)))


@settings(max_examples=40)
@given(
    table=any_table(),
    rows=st.sampled_from([1, 2, 3, 9, 25]),
    outputs=st.integers(20, 70),
    blocks=st.integers(1, 18),
    group_size=st.sampled_from([16, 32]),
    block_groups=st.sampled_from([1, 2, 8]),
    sub=st.sampled_from([None, (-128, 128), (1, 16)]),
    offsets=st.booleans(),
    dtype=st.sampled_from(TABLE_SCALE_TYPES[:2]),
)
def test_any_table_and_levels_match_the_reference(backend, rows, outputs, blocks, **form):
    op = linear_op(table_weight(outputs, 32 * blocks, **form))
    assert error(backend, op, torch.randn(rows, 32 * blocks)) < 4 * ROUNDING


@every_form
def test_the_worst_weights_for_a_row_do_not_overflow(backend, form):
    """Each output's codes are the table's extremes, by the signs of one row."""
    weight = random_table_weight(form, 32, 64)
    signs = torch.randn(16, 64).sign()
    signs[0], signs[1], signs[2] = 1, -1, torch.tensor([1, 1, -1, -1]).repeat(16)
    x = signs * torch.cat([torch.ones(8, 64), torch.rand(8, 64)])
    highest, lowest = (weight.table.index(extreme(weight.table)) for extreme in (max, min))
    codes = torch.where(torch.cat([signs, -signs]).T > 0, highest, lowest)
    assert error(backend, linear_op(replace(weight, codes=pack_bits(codes, weight.bits))), x) < ROUNDING


def test_every_float8_scale_is_read(backend):
    scales = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num()
    weight = replace(
        random_table_weight("NVFP4", 128, 32), scales=scales.view(2, 128).to(torch.float8_e4m3fn)
    )
    program = backend.compile([Lookup(Buffer("x", 32), weight)], Limits(128, 0, 0))
    program.run(tokens_batch(range(128)))
    assert torch.equal(program.buffer(Buffer("x", 32)), weight.dequantize())


@pytest.mark.parametrize("form", ["Q4_0", "Q4_K", "Q6_K", "Q8_0"])
def test_a_zero_row_gives_zeros_and_a_nan_stays_in_its_row(backend, form):
    x = torch.zeros(3, 64)
    x[1, 5], x[2, 40] = torch.nan, torch.inf
    result = run_rows(backend, linear_op(random_table_weight(form, 32, 64)), x)
    assert not result[0].any()
    assert result[1:].isnan().all()


@pytest.mark.parametrize("form", ["Q4_K", "Q6_K", "Q8_0"])
def test_an_outlier_leaves_other_blocks_their_precision(backend, form):
    weight = random_table_weight(form, 32, 512)
    weight.scales[: 256 // (weight.group_size * weight.block_groups)] = 0
    weight = replace(weight, offsets=None, suboffsets=None)
    x = torch.randn(5, 512)
    x[:, 3] = 5e3
    assert error(backend, linear_op(weight), x) < 2 * ROUNDING


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(
    "forms", [("Q4_K", "Q4_K"), ("Q4_K", "Q6_K"), ("NVFP4", "NVFP4"), ("IQ4_NL", "Q4_0")]
)
def test_parts_may_differ_in_form(backend, forms, gated):
    first, second = (random_table_weight(form, 41, 288) for form in forms)
    for parts in (
        (first, second),
        (first, replace(second, gain=3 * second.gain)),
        (random_weight(41, 288), second),
    ):
        op = linear_op(*parts, bias=True, activation="silu", gated=gated, accumulate=not gated)
        x = torch.randn(5, 288)
        assert error(backend, op, x) < ROUNDING
        assert torch.equal(run_rows(backend, op, x[:1]), run_rows(backend, op, x)[:1])


@every_form
def test_a_row_is_bit_identical_in_any_company(make_backend, form):
    weights = [random_table_weight(form, 20, 288) for _ in range(2)]
    op = linear_op(*weights, bias=True, norm=random_norm("rms", 288), activation="silu", gated=True)
    x = torch.randn(110, 288)
    together, single = run_rows(make_backend(threads=3), op, x), make_backend(threads=1)
    for size in (1, 2, 3, 5, 17, 96):
        assert torch.equal(run_rows(single, op, x[5 : 5 + size]), together[5 : 5 + size])


@every_form
def test_rows_in_bands_give_what_they_give_alone(make_backend, form):
    """Nine panels leave one without a partner. The heights leave a last band of 1 to 3 rows."""
    backend, op = make_backend(threads=1), linear_op(random_table_weight(form, 9 * 32 - 5, 288), bias=True)
    x = torch.randn(98, 288) * torch.logspace(-30, 36, 98)[torch.randperm(98), None]
    alone = torch.cat([run_rows(backend, op, rows) for rows in (x[:1], *x[1:].split(20))])
    for size in (25, 26, 27, 98):
        torch.testing.assert_close(
            run_rows(backend, op, x[:size]), alone[:size], rtol=0, atol=0, equal_nan=True
        )


@every_form
def test_a_lookup_gives_the_stored_weights_exactly(backend, form):
    tokens, positions, out = (
        random_table_weight(form, 45, 288),
        random_table_weight(form, 4, 288),
        Buffer("x", 288),
    )
    program = backend.compile(
        [Lookup(out, tokens), Lookup(out, positions, by_position=True)], Limits(4, 0, 0)
    )
    batch = replace(tokens_batch([44, 0, 31, 9]), positions=np.arange(4, dtype=np.int32))
    program.run(batch)
    assert torch.equal(program.buffer(out), tokens.dequantize()[[44, 0, 31, 9]] + positions.dequantize())
    with pytest.raises(ValueError, match="not in the vocabulary"):
        program.run(tokens_batch([45]))


@pytest.mark.parametrize("kind", ["Q6_K", torch.float16, torch.bfloat16, torch.float32])
def test_a_tied_table_serves_the_lookup_and_the_head_from_one_matrix(backend, monkeypatch, kind):
    table = random_table_weight(kind, 45, 256) if kind in FORMS else torch.randn(45, 256).to(kind)
    x, logits = Buffer("x", 256), Buffer("logits", 45)
    ops = [Lookup(x, table, tied=True), Linear(x, logits, (Projection(table),))]
    packed, pack = [], cpu_program.pack_matrix
    monkeypatch.setattr(
        cpu_program, "pack_matrix", lambda *given, **named: packed.append(1) or pack(*given, **named)
    )
    ours, reference = (one.compile(ops, Limits(2, 0, 0)) for one in (backend, ReferenceBackend()))
    for program in (ours, reference):
        program.run(tokens_batch([44, 3]))
    assert len(packed) == 1
    assert torch.equal(ours.buffer(x), reference.buffer(x))
    assert relative_error(ours.buffer(logits), reference.buffer(logits)) < ROUNDING


def test_float32_weights_are_not_rounded(backend):
    weight = torch.randn(40, 70)
    assert torch.equal(run_rows(backend, linear_op(weight), torch.eye(70)), weight.T)


@pytest.mark.parametrize(("form", "bits"), [("Q2_K", 2.625), ("Q1_0", 2.125)])
def test_narrow_levels_share_bytes_and_single_bits_take_two(backend, form, bits):
    weight = random_table_weight(form, 64, 512)
    assert backend.compile([linear_op(weight)], Limits(1, 0, 0)).weight_bytes == 64 * 512 * bits / 8


@pytest.mark.parametrize("name", ["subscales", "suboffsets"])
@pytest.mark.parametrize("level", [16, -1])
def test_one_wide_level_in_the_last_part_is_kept(backend, name, level):
    parts = [random_table_weight("Q2_K", 32, 256) for _ in range(2)]
    getattr(parts[1], name)[-1, -1] = level
    assert error(backend, linear_op(*parts), torch.eye(256)[-16:]) < 1e-2


@pytest.mark.parametrize(
    "form", ["TQ2_0", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "Q8_0", "MXFP4", "NVFP4"]
)
def test_a_matrix_takes_the_bytes_of_its_weight(backend, form):
    weight = random_table_weight(form, 64, 512)
    assert backend.compile([linear_op(weight)], Limits(1, 0, 0)).weight_bytes == weight.nbytes
