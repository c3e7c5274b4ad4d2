from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.ops import Buffer, Normalize
from halfbyte.kernels.reference import ReferenceBackend
from halfbyte.kernels.weight import QuantizedWeight
from tests.kernels.cases import linear_op, random_norm, random_weight, relative_error, run_rows

ROUNDING = 2e-2  # the largest error that 8-bit activations leave in any output


def error(backend, op, x):
    return relative_error(run_rows(backend, op, x), run_rows(ReferenceBackend(), op, x))


def exact_inputs(rows, width):
    """Values that 8-bit quantization keeps whole in any block, so that only float rounding is left."""
    return torch.randint(-1, 2, (rows, width)).float()


@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 17, 70])
@pytest.mark.parametrize("bits", [4, 8, 16])
def test_linear_matches_the_reference(backend, rows, bits):
    op = linear_op(random_weight(80, 192, bits, 64), bias=True)
    assert error(backend, op, torch.randn(rows, 192)) < (1e-5 if bits == 16 else ROUNDING)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    rows=st.integers(1, 20),
    outputs=st.integers(2, 70),
    inputs=st.integers(8, 200),
    bits=st.sampled_from([2, 3, 4, 8, 16]),
    group_size=st.sampled_from([8, 16, 24, 32, 64, 128, 1000]),
    act_order=st.booleans(),
)
def test_any_shape_is_exact_on_exact_inputs(backend, rows, outputs, inputs, bits, group_size, act_order):
    op = linear_op(random_weight(outputs, inputs, bits, group_size, act_order), bias=True)
    assert error(backend, op, exact_inputs(rows, inputs)) < 1e-5


@pytest.mark.parametrize("rows", [1, 20])
@pytest.mark.parametrize(("bits", "code"), [(4, 15), (8, 255), (8, 0)])
@pytest.mark.parametrize("sign", [1, -1])
def test_extreme_products_do_not_saturate(backend, rows, bits, code, sign):
    zeros = torch.full((1, 32), 3)
    weight = QuantizedWeight.from_codes(torch.full((256, 32), code), torch.ones(1, 32), zeros, bits, 256)
    result = run_rows(backend, linear_op(weight), torch.full((rows, 256), float(sign)))
    assert relative_error(result, torch.tensor(sign * 256.0 * (code - 3))) < 1e-5


@pytest.mark.parametrize("bits", [4, 8])
def test_inputs_of_one_sign_do_not_saturate_the_largest_codes(backend, bits):
    codes, zeros = torch.full((256, 32), 2**bits - 1), torch.zeros(1, 32, dtype=torch.int64)
    op = linear_op(QuantizedWeight.from_codes(codes, torch.ones(1, 32), zeros, bits, 256))
    assert error(backend, op, torch.rand(9, 256) ** 0.3) < 2e-3


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("outlier", [1e2, 1e4])
def test_an_outlier_leaves_other_blocks_their_precision(backend, bits, outlier):
    codes, zeros = torch.randint(2**bits, (256, 32)), torch.zeros(2, 32, dtype=torch.int64)
    codes[:32] = 0  # so the outlier's block adds nothing that could hide the others' errors
    op = linear_op(QuantizedWeight.from_codes(codes, torch.ones(2, 32), zeros, bits, 128))
    x = torch.randn(5, 256)
    x[:, 3] = outlier
    assert error(backend, op, x) < ROUNDING


@pytest.mark.parametrize("rows", [63, 64, 65, 129, 200])
@pytest.mark.parametrize("outputs", [32, 512])
def test_rows_past_one_tile_are_exact_on_exact_inputs(backend, rows, outputs):
    op = linear_op(random_weight(outputs, 96), bias=True)
    assert error(backend, op, exact_inputs(rows, 96)) < 1e-5


def test_groups_may_be_uneven_or_empty(backend):
    weight = replace(random_weight(40, 128), group_index=torch.tensor([3] * 70 + [0] * 57 + [2]))
    assert error(backend, linear_op(weight), exact_inputs(3, 128)) < 1e-5


@pytest.mark.parametrize("size", [1e-9, 1e9])
def test_values_outside_float16_keep_their_precision(backend, size):
    quantized = random_weight(32, 64)
    quantized = replace(quantized, scales=quantized.scales.float() * size)
    assert error(backend, linear_op(quantized), exact_inputs(2, 64) / size) < 1e-3
    assert error(backend, linear_op((torch.randn(32, 64) * size).bfloat16()), torch.randn(2, 64)) < 1e-5


@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "silu"])
def test_activations_hold_over_their_whole_range(backend, activation):
    x = torch.cat([torch.linspace(-8, 8, 1016), torch.tensor([-1e4, -200, -70, -20, 20, 70, 200, 1e4])])
    op, x = linear_op(torch.eye(32).half(), activation=activation), x.view(-1, 32)
    expected = run_rows(ReferenceBackend(), op, x)
    torch.testing.assert_close(run_rows(backend, op, x), expected, rtol=1e-5, atol=2e-6)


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
def test_parts_may_differ_in_layout(backend, layouts, gated):
    weights = [random_weight(41, 96, **layout) for layout in layouts]
    op = linear_op(*weights, bias=True, activation="silu", gated=gated, accumulate=not gated)
    assert error(backend, op, exact_inputs(5, 96)) < 1e-5


@pytest.mark.parametrize("kind", ["rms", "layer"])
@pytest.mark.parametrize("width", [64, 75])
def test_norms_alone_and_before_a_linear(backend, kind, width):
    norm, x, buffer = random_norm(kind, width), torch.randn(3, width) + 2, Buffer("x", width)
    assert error(backend, Normalize(buffer, buffer, norm), x) < 1e-5
    assert error(backend, linear_op(random_weight(32, width, 16), norm=norm), x) < 1e-5
    assert error(backend, linear_op(random_weight(32, width), norm=norm), x) < ROUNDING


@pytest.mark.parametrize("accumulate", [False, True])
@pytest.mark.parametrize("out", ["x", "out"])
def test_a_narrow_norm_takes_each_run_apart(backend, out, accumulate):
    op = Normalize(Buffer("x", 63), Buffer(out, 63), random_norm("layer", 21), accumulate)
    assert error(backend, op, torch.randn(3, 63) * torch.arange(63)) < 1e-5


@pytest.mark.parametrize("second_bits", [4, 8])
def test_a_gate_may_have_no_activation(backend, second_bits):
    op = linear_op(random_weight(41, 96), random_weight(41, 96, second_bits), gated=True)
    assert error(backend, op, exact_inputs(5, 96)) < 1e-5


def test_a_zero_row_gives_zeros_and_a_nan_stays_in_its_row(backend):
    x = torch.zeros(2, 64)
    x[1, 5] = torch.nan
    result = run_rows(backend, linear_op(random_weight(32, 64)), x)
    assert not result[0].any()
    assert result[1].isnan().all()


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_codes_keep_their_width(backend, bits):
    program = backend.compile([linear_op(random_weight(64, 512, bits, 128))], Limits(1, 0, 0))
    assert program.weight_bytes == 64 * (512 * bits // 8 + 4 * 3)


def test_a_lone_row_may_be_overwritten_by_its_product(make_backend):
    op, x, backend = linear_op(random_weight(256, 256)), torch.randn(2, 256), make_backend(threads=3)
    op = replace(op, out=op.x)
    assert torch.equal(run_rows(backend, op, x[:1]), run_rows(backend, op, x)[:1])


@pytest.mark.parametrize("bits", [2, 3, 4, 8, 16])
def test_a_row_is_bit_identical_in_any_company(make_backend, bits):
    weights = [random_weight(50, 160, bits, 64) for _ in range(2)]
    op = linear_op(*weights, bias=True, norm=random_norm("layer", 160), activation="gelu", gated=True)
    x = torch.randn(150, 160)
    together, single = run_rows(make_backend(threads=3), op, x), make_backend(threads=1)
    for size in (1, 2, 3, 4, 7, 11, 30):
        assert torch.equal(run_rows(single, op, x[5 : 5 + size]), together[5 : 5 + size])
