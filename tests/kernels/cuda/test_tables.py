"""Weights with a table, in products and as embeddings."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.batch import Batch, Span
from halfbyte.kernels.cuda import CudaBackend, linear, matrices
from halfbyte.kernels.cuda.tables import repack_table
from halfbyte.kernels.ops import Buffer, Linear, Lookup, Projection
from halfbyte.kernels.reference import ReferenceBackend
from halfbyte.kernels.weight import TABLE_BITS, TABLE_SCALE_TYPES, counting_table
from tests.kernels.cases import linear_op, random_weight, relative_error, run_rows
from tests.kernels.cuda.test_linear import CUBLAS, FUSED, ROUNDING, error
from tests.kernels.table_weights import FORMS, FP4, random_table_weight, table_weight

KINDS = ("Q4_K", "IQ4_XS", "Q5_1", "Q6_K", "Q8_0")  # one for each loop over codes
FILE_BITS = {  # for each weight
    **{"Q4_0": 4.5, "Q4_1": 5, "Q5_0": 5.5, "Q5_1": 6, "Q8_0": 8.5, "Q4_K": 4.5, "Q5_K": 5.5, "Q6_K": 6.5625},
    **{"IQ4_NL": 4.5, "IQ4_XS": 4.25, "MXFP4": 4.25, "NVFP4": 4.5},
}


def in_registers(gpu, weight):
    """The weights as the products see them."""
    matrix = repack_table(gpu, [weight], gated=False)
    with gpu.active():
        halves = torch.cat(list(matrices.dequantized_pieces(gpu, matrix))).cpu()
    return halves[: weight.out_features, : weight.in_features].double() * matrix.gain


def looked_up(gpu, table, tokens, **options):
    op = Lookup(Buffer("out", table.shape[1]), table, **options)
    program = CudaBackend(gpu).compile([op], Limits(len(tokens), len(tokens), 0))
    program.buffer(op.out).fill_(1)
    program.run(Batch.of([Span(tokens, 0, [], len(tokens))]))
    return program.buffer(op.out).cpu()


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_every_form_in_a_fused_product(any_gpu, form):
    op = linear_op(random_table_weight(form, 136, 480), bias=True, accumulate=True)
    assert error(any_gpu, op, torch.randn(3, 480)) < ROUNDING


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 8, 9, 17, 33, 65])
@pytest.mark.parametrize("form", KINDS)
def test_every_size_of_block(any_gpu, form, rows):
    inputs = 960 if rows < 9 else 576
    op = linear_op(random_table_weight(form, 136, inputs))
    assert error(any_gpu, op, torch.randn(rows, inputs)) < ROUNDING


@pytest.mark.parametrize("form", FORMS)
def test_a_weight_loses_no_more_than_two_roundings(gpu, form):
    weight = random_table_weight(form, 136, 576)
    exact = weight.dequantize().double()
    lost, peaks = in_registers(gpu, weight) - exact, exact.abs().unflatten(1, (-1, weight.group_size)).amax(2)
    assert (lost.abs() <= 2.5 * 2**-11 * peaks.repeat_interleave(weight.group_size, 1)).all()
    assert lost.norm() <= 2 * (exact.half() - exact).norm()


def test_an_offset_that_cancels_the_codes_costs_no_more(gpu):
    """As in real files, each group's weights lie about zero."""
    weight = random_table_weight("Q4_K", 128, 512)
    weight = replace(weight, offsets=weight.scales * -7.5, suboffsets=weight.subscales)
    exact = weight.dequantize().double()
    assert (in_registers(gpu, weight) - exact).norm() <= 1.6 * (exact.half() - exact).norm()


@pytest.mark.parametrize("size", [2**-24, 2**-15, 65504])
@pytest.mark.parametrize("form", ["Q4_K", "Q6_K", "IQ4_XS", "Q8_0"])
def test_scales_at_the_ends_of_float16(gpu, form, size):
    weight = random_table_weight(form, 8, 256)
    floats = {name: one.sign() * size for name, one in weight.tensors().items() if one.is_floating_point()}
    weight = weight.with_tensors(floats)
    assert relative_error(in_registers(gpu, weight), weight.dequantize()) < 2**-10


def test_a_tiny_block_beside_a_large_one_keeps_its_precision(gpu):
    weight = random_table_weight("Q6_K", 2, 256)
    weight = replace(weight, scales=torch.tensor([[1, 3 * 2**-24]]).half())
    torch.testing.assert_close(in_registers(gpu, weight).float(), weight.dequantize(), rtol=2**-10, atol=0)


@pytest.mark.parametrize("first", [0, 128], ids=["positive", "negative"])
def test_every_float8_scale_is_exact(gpu, first):
    scales = torch.arange(first, first + 127, dtype=torch.uint8).view(torch.float8_e4m3fn).expand(2, -1)
    weight = replace(random_table_weight("NVFP4", 127, 32), scales=scales, gain=1.0)
    assert torch.equal(in_registers(gpu, weight).float(), weight.dequantize())


@pytest.mark.parametrize("lowest", [-100, -20, 60])
def test_powers_of_two_far_outside_float16_are_exact(gpu, lowest):
    scales = 2.0 ** torch.arange(lowest, lowest + 32)[None]
    weight = replace(table_weight(32, 32, FP4), scales=scales.bfloat16())
    assert torch.equal(in_registers(gpu, weight).float(), weight.dequantize())


@st.composite
def any_weight(draw):
    bits, group_size = draw(st.sampled_from(TABLE_BITS)), draw(st.sampled_from([16, 32]))
    table = counting_table(bits, draw(st.integers(-128, 128 - 2**bits)))
    if bits <= 4 and draw(st.booleans()):
        table = tuple(draw(st.lists(st.integers(-128, 127), min_size=2**bits, max_size=2**bits, unique=True)))
    dtype, inputs = draw(st.sampled_from(TABLE_SCALE_TYPES)), 32 * draw(st.integers(1, 17))
    weight = table_weight(
        draw(st.integers(5, 140)),
        inputs,
        table,
        group_size,
        max(1, draw(st.sampled_from([16, 32, 64, 128, 256])) // group_size),
        draw(st.sampled_from([None, (-128, 128)])),
        draw(st.booleans()),
        dtype,
        gain=draw(st.sampled_from([1e-4, -3e-5])),
    )
    return replace(weight, **{name: None for name in ("subscales", "suboffsets") if draw(st.booleans())})


@pytest.mark.slow
@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(weight=any_weight(), rows=st.integers(2, 10), most_fused_rows=st.sampled_from([FUSED, CUBLAS]))
def test_any_form_and_shape(any_gpu, weight, rows, most_fused_rows):
    x, tokens = torch.randn(rows, weight.in_features), [0, weight.out_features - 1]
    assert error(any_gpu, linear_op(weight), x, most_fused_rows) < ROUNDING
    exact = weight.dequantize()
    assert (looked_up(any_gpu, weight, tokens) - exact[tokens]).abs().max() <= 1e-5 * exact.abs().max()


@pytest.mark.slow
def test_the_largest_stage_fits_beside_the_most_rows(gpu):
    weight = table_weight(8, 1024, counting_table(8, -128), 16, sub=(1, 9), offsets=True)
    assert error(gpu, linear_op(weight), torch.randn(64, 1024)) < ROUNDING


@pytest.mark.parametrize("form", ["Q5_K", "NVFP4"])
def test_a_wide_matrix_is_repacked_and_multiplied_in_pieces(gpu, monkeypatch, form):
    monkeypatch.setattr(linear, "DENSE_COLUMNS", 256)
    monkeypatch.setattr(matrices, "UNPACKED_BYTES", 128 * 256)
    weights = [random_table_weight(form, 301, 256) for _ in range(2)]
    op = linear_op(*weights, bias=True, activation="gelu", gated=True)
    assert error(gpu, op, torch.randn(5, 256), CUBLAS) < ROUNDING


@pytest.mark.parametrize("most_fused_rows", [FUSED, CUBLAS])
def test_parts_with_tables_zero_points_and_floats_side_by_side(gpu, most_fused_rows):
    first, second, third, last = (random_table_weight(form, 41, 96) for form in KINDS[:4])
    weights = first, second, random_weight(9, 96, act_order=True), third, random_weight(9, 96, 16), last
    assert error(gpu, linear_op(*weights, bias=True), torch.randn(3, 96), most_fused_rows) < ROUNDING


@pytest.mark.parametrize(("form", "bits"), FILE_BITS.items())
def test_a_matrix_takes_about_the_bytes_of_its_file(counting_gpu, form, bits):
    matrix = repack_table(counting_gpu, [random_table_weight(form, 128, 512)], gated=False)
    assert 1 <= matrix.nbytes * 8 / (128 * 512 * bits) < (1.06 if form == "MXFP4" else 1.03)


@pytest.mark.parametrize("form", FORMS)
def test_embeddings_are_not_rounded(gpu, form):
    table, tokens = random_table_weight(form, 203, 416), [0, 202, 77, 128, 63, 45]
    assert relative_error(looked_up(gpu, table, tokens), table.dequantize()[tokens]) < 3e-7


def test_embeddings_of_positions_are_added(gpu):
    table = random_table_weight("Q8_0", 3, 32)
    torch.testing.assert_close(looked_up(gpu, table, [0, 0, 0], by_position=True), 1 + table.dequantize())


def test_embeddings_with_zero_points_are_refused(gpu):
    with pytest.raises(ValueError, match="cannot have zero-points"):
        looked_up(gpu, random_weight(4, 32), [0])


def tied_ops(kind):
    table = random_table_weight(kind, 131, 96) if kind in FORMS else (torch.randn(131, 99) / 9).to(kind)
    x = Buffer("x", table.shape[1])
    return Lookup(x, table, tied=True), Linear(x, Buffer("out", 131), (Projection(table, torch.randn(131)),))


@pytest.mark.parametrize("kind", ["Q6_K", torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.slow
def test_tied_embeddings_are_held_once_and_their_source_is_let_go(gpu, kind):
    ops, batch, limits = tied_ops(kind), Batch.of([Span([130, 0, 7], 0, [], 3)]), Limits(3, 0, 0)
    program, reference = CudaBackend(gpu).compile(ops, limits), ReferenceBackend().compile(ops, limits)
    program.run(batch)
    reference.run(batch)
    for buffer, most in ((ops[1].x, 3e-7), (ops[1].out, ROUNDING)):
        assert relative_error(program.buffer(buffer).cpu(), reference.buffer(buffer)) < most
    # A product would round float32.
    assert (program.lookups[0].table is program.products[0].matrix) == (kind != torch.float32)

    source = weakref.ref(ops[0].table.codes if kind in FORMS else ops[0].table)
    del ops, reference
    gc.collect()
    assert source() is None


@pytest.mark.parametrize("kind", ["Q6_K", torch.bfloat16], ids=str)
def test_a_tied_table_serves_no_other_weight(gpu, kind):
    (lookup, head), (_, other) = tied_ops(kind), tied_ops(kind)
    x = torch.randn(2, head.x.width)
    for op in (other, linear_op(lookup.table, other.parts[0].weight)):
        program = CudaBackend(gpu).compile(
            [replace(lookup, out=Buffer("apart", x.shape[1])), op], Limits(2, 0, 0)
        )
        program.buffer(op.x).copy_(x)
        program.run(Batch.of([Span([1, 2], 0, [], 2)]))
        assert relative_error(program.buffer(op.out).cpu(), run_rows(ReferenceBackend(), op, x)) < ROUNDING
