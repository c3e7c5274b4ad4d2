from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.batch import Batch
from halfbyte.kernels.cuda import CudaBackend, linear, matrices
from halfbyte.kernels.ops import Buffer, Multiply, Normalize, Scale
from halfbyte.kernels.reference import ReferenceBackend
from halfbyte.kernels.weight import QuantizedWeight
from tests.kernels.cases import linear_op, random_norm, random_weight, relative_error, run_rows

ROUNDING = 2e-3  # inputs and weights are each rounded to float16 once
FUSED, CUBLAS = 1 << 20, 1  # values of most_fused_rows


def error(gpu, op, x, most_fused_rows=FUSED):
    actual = run_rows(CudaBackend(gpu, most_fused_rows), op, x)
    return relative_error(actual, run_rows(ReferenceBackend(), op, x))


@pytest.mark.parametrize("rows", [1, 2, 8, 9, 15, 16, 17, 33, 64, 65])
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.slow
def test_fused_products_match_the_reference(any_gpu, rows, bits):
    op = linear_op(random_weight(136, 1152, bits, 128), bias=True, accumulate=True)
    assert error(any_gpu, op, torch.randn(rows, 1152)) < ROUNDING


@pytest.mark.parametrize("rows", [1, 16, 64])
@pytest.mark.slow
def test_a_long_input_is_split_many_ways_and_repeats_exactly(any_gpu, rows):
    op, x = linear_op(random_weight(40, 8704, group_size=128)), torch.randn(rows, 8704)
    first, second = (run_rows(CudaBackend(any_gpu, FUSED), op, x) for _ in range(2))
    assert relative_error(first, run_rows(ReferenceBackend(), op, x)) < ROUNDING
    assert torch.equal(first, second)


@pytest.mark.parametrize("most_fused_rows", [FUSED, CUBLAS])
@pytest.mark.parametrize("act_order", [False, True])
@pytest.mark.parametrize("group_size", [32, 64, 128, 576])
@pytest.mark.slow
def test_every_group_size_with_and_without_act_order(any_gpu, group_size, act_order, most_fused_rows):
    op = linear_op(random_weight(200, 576, 4, group_size, act_order))
    assert error(any_gpu, op, torch.randn(3, 576), most_fused_rows) < ROUNDING


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    rows=st.integers(1, 20),
    outputs=st.integers(5, 270),
    inputs=st.integers(8, 300),
    bits=st.sampled_from([2, 3, 4, 8, 16]),
    group_size=st.sampled_from([8, 24, 32, 64, 128, 1000]),
    act_order=st.booleans(),
    most_fused_rows=st.sampled_from([FUSED, CUBLAS]),
)
@pytest.mark.slow
def test_any_shape(any_gpu, rows, outputs, inputs, bits, group_size, act_order, most_fused_rows):
    op = linear_op(random_weight(outputs, inputs, bits, group_size, act_order), bias=True, accumulate=True)
    assert error(any_gpu, op, torch.randn(rows, inputs), most_fused_rows) < ROUNDING


@pytest.mark.parametrize("bits", [4, 16])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (1, 300), (301, 1)])
def test_one_input_or_one_output(gpu, outputs, inputs, bits):
    op = linear_op(random_weight(outputs, inputs, bits), accumulate=True)
    assert error(gpu, op, torch.randn(9, inputs)) < ROUNDING


@pytest.mark.parametrize("bits", [4, 8, 16])
def test_a_wide_matrix_is_repacked_and_multiplied_in_pieces(gpu, monkeypatch, bits):
    monkeypatch.setattr(linear, "DENSE_COLUMNS", 256)
    monkeypatch.setattr(matrices, "UNPACKED_BYTES", 128 * 256)
    weights = [random_weight(301, 96, bits) for _ in range(2)]
    op = linear_op(*weights, bias=True, activation="gelu", gated=True)
    assert error(gpu, op, torch.randn(70, 96), CUBLAS) < ROUNDING


@pytest.mark.parametrize("most_fused_rows", [FUSED, CUBLAS])
@pytest.mark.parametrize(("bits", "code", "zero"), [(4, 15, 0), (4, 0, 16), (8, 255, 0), (8, 0, 255)])
def test_extreme_codes_and_zero_points_are_exact(any_gpu, bits, code, zero, most_fused_rows):
    scales = torch.full((1, 32), 65504.0).half() / 2047 * 1024
    weight = QuantizedWeight.from_codes(
        torch.full((256, 32), code), scales, torch.full((1, 32), zero), bits, 256
    )
    assert error(any_gpu, linear_op(weight), torch.ones(2, 256), most_fused_rows) < 1e-6


def test_groups_may_be_uneven_or_empty(gpu):
    weight = replace(random_weight(40, 128), group_index=torch.tensor([3] * 70 + [0] * 57 + [2]))
    assert error(gpu, linear_op(weight), torch.randn(3, 128)) < ROUNDING


@pytest.mark.parametrize("most_fused_rows", [FUSED, CUBLAS])
def test_rows_far_outside_float16_keep_their_precision(gpu, most_fused_rows):
    op, sizes = linear_op(random_weight(32, 256)), torch.tensor([1e-20, 1e-7, 1, 1e6, 1e20])[:, None]
    x = torch.randn(5, 256)
    actual = run_rows(CudaBackend(gpu, most_fused_rows), op, x * sizes) / sizes
    assert relative_error(actual, run_rows(ReferenceBackend(), op, x)) < ROUNDING


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("size", [1e-9, 1e9])
def test_scales_and_weights_outside_float16(gpu, size, dtype):
    quantized = random_weight(32, 64)
    quantized = replace(quantized, scales=(quantized.scales.float() * size).to(dtype))
    assert error(gpu, linear_op(quantized), torch.randn(2, 64)) < ROUNDING
    assert error(gpu, linear_op((torch.randn(32, 64) * size).to(dtype)), torch.randn(2, 64)) < ROUNDING


@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "silu"])
def test_activations_hold_over_their_whole_range(gpu, activation):
    x = torch.cat([torch.arange(-8, 8, 1 / 16), torch.tensor([-1e4, -200, -70, -20, 20, 70, 200, 1e4] * 4)])
    op, x = linear_op(torch.eye(32).half(), activation=activation), x.view(-1, 32)
    expected = run_rows(ReferenceBackend(), op, x)
    torch.testing.assert_close(run_rows(CudaBackend(gpu), op, x), expected, rtol=1e-5, atol=2e-6)


@pytest.mark.parametrize("width", [41, 44])
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(
    "layouts",
    [
        [{}, {}],
        [{"bits": 16}, {"bits": 16}],
        [{"act_order": True}, {"act_order": True}],
        [{"bits": 8}, {"bits": 3}],
        [{"bits": 16}, {"group_size": 64}],
    ],
)
def test_parts_may_differ_in_layout(gpu, layouts, gated, width):
    weights = [random_weight(width, 96, **layout) for layout in layouts]
    op = linear_op(*weights, bias=True, activation="silu", gated=gated, accumulate=not gated)
    assert error(gpu, op, torch.randn(5, 96)) < ROUNDING


@pytest.mark.parametrize("kind", ["rms", "layer"])
@pytest.mark.parametrize("width", [75, 4200])
@pytest.mark.slow
def test_norms_alone_and_before_a_linear(any_gpu, kind, width):
    norm, x, buffer = random_norm(kind, width), torch.randn(3, width) * 1e5 + 2e5, Buffer("x", width)
    assert error(any_gpu, Normalize(buffer, buffer, norm), x) < 1e-5
    for scaled in (
        norm,
        replace(norm, weight=norm.weight * 1e6),
        replace(norm, bias=torch.randn(width) * 1e6),
    ):
        assert error(any_gpu, linear_op(random_weight(32, width, act_order=True), norm=scaled), x) < ROUNDING


X, SAME, WIDER, ONE = Buffer("x", 300), Buffer("same", 300), Buffer("wider", 307), Buffer("one", 1)


@pytest.mark.parametrize(
    "op",
    [
        Scale(X, -3e4),
        Scale(X, 0.5, cap=30.0),
        Multiply(X, SAME),
        Multiply(X, WIDER, first_column=7, sigmoid=True),
        Multiply(X, ONE, sigmoid=True),
        Normalize(SAME, X, random_norm("rms", 300), accumulate=True),
        Normalize(X, X, random_norm("layer", 75), accumulate=True),
        Normalize(SAME, X, random_norm("rms", 4)),
    ],
)
def test_scales_gates_and_norms_by_runs(any_gpu, op):
    sizes = torch.tensor([1e-3, 1, 1e6])[:, None]
    inputs = {buffer: torch.randn(3, buffer.width) * sizes for buffer in (X, SAME, WIDER, ONE)}
    programs = [one.compile([op], Limits(3, 0, 0)) for one in (CudaBackend(any_gpu), ReferenceBackend())]
    for program in programs:
        for buffer, values in inputs.items():
            program.buffer(buffer).copy_(values)
        program.run(Batch.of_rows(3))
    torch.testing.assert_close(*(program.buffer(X).cpu() for program in programs), rtol=1e-5, atol=1e-5)


def test_a_zero_row_gives_zeros_and_a_nan_stays_in_its_row(any_gpu):
    x = torch.zeros(2, 64)
    x[1, 5] = torch.nan
    result = run_rows(CudaBackend(any_gpu), linear_op(random_weight(32, 64)), x)
    assert not result[0].any()
    assert result[1].isnan().all()
