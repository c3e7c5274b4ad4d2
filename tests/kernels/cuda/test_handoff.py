"""In a decode step each launch prepares the next one's input: fewer launches, and the same results."""

from collections import Counter
from dataclasses import replace

import pytest
import torch

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.batch import Batch, Span
from halfbyte.kernels.cuda import CudaBackend
from halfbyte.kernels.ops import Buffer, Callback, Convolve, Linear, Multiply, Normalize, Projection, Scale
from halfbyte.kernels.reference import ReferenceBackend
from halfbyte.kernels.weight import QuantizedWeight
from halfbyte.loaders.random_weights import shape_spec
from tests.kernels.cases import random_norm, random_weight
from tests.kernels.cuda.counting import hollow_mixed_runner, hollow_runner
from tests.kernels.cuda.emulator import EmulatedGpu
from tests.kernels.cuda.test_experts import experts_op
from tests.kernels.table_weights import random_table_weight
from tests.kernels.test_cpu_attention import attention_op

ROUNDING = 3e-3  # of three linears in a row
HIDDEN, EXPANDED, OUT = Buffer("hidden", 203), Buffer("expanded", 150), Buffer("out", 40)


@pytest.mark.parametrize(
    ("shape", "act_order", "others"),
    [
        ("llama-7b", False, {"look_up": 1, "prepare": 1}),
        ("llama-7b", True, {"look_up": 1, "prepare": 1}),
        ("opt-6.7b", True, {"look_up": 2, "prepare": 1}),
        ("gptj-6b", False, {"look_up": 1, "prepare": 1 + 28}),  # both branches of a layer read the same rows
    ],
)
@pytest.mark.slow
def test_a_layer_takes_five_launches_or_with_parallel_branches_six(counting_gpu, shape, act_order, others):
    spec = shape_spec(shape)
    runner, layers = hollow_runner(counting_gpu, spec, Limits(64, 64, 32), act_order), len(spec.layers)
    for streams, tokens in ((1, 1), (32, 1), (12, 5)):
        counting_gpu.launches.clear()
        runner.forward(Batch.of([Span([0] * tokens, 9, [page], tokens) for page in range(streams)]))
        assert Counter(counting_gpu.launches) == {"product": 4 * layers + 1, "attend": layers, **others}


@pytest.mark.slow
def test_values_of_another_type_cost_a_layer_one_more_launch(counting_gpu):
    spec = shape_spec("llama-7b")
    runner = hollow_mixed_runner(counting_gpu, replace(spec, layers=spec.layers[:4]), Limits(64, 64, 32))
    for streams in (1, 32):
        counting_gpu.launches.clear()
        runner.forward(Batch.of([Span([0], 9, [page]) for page in range(streams)]))
        others = {"attend": 4, "table_look_up": 1, "prepare": 1}
        assert Counter(counting_gpu.launches) == {"table_product": 2 * 4 + 2 * 5 + 1, **others}


def linear(x, out, norm=None, size=1.0, bias=1.0, layout=(), **options):
    """`size` multiplies the weights."""
    weights = [random_weight(out.width, x.width, *layout) for _ in range(1 + options.get("gated", False))]
    if isinstance(weights[0], QuantizedWeight):
        order = weights[0].group_index
        weights = [replace(one, scales=one.scales.float() * size, group_index=order) for one in weights]
    parts = tuple(Projection(weight, torch.randn(out.width) * bias if bias else None) for weight in weights)
    return Linear(x, out, parts, norm and random_norm(norm, x.width), **options)


def mlp(norm, layout=(), gated=True, size=1.0, bias=1.0):
    """A residual branch, and a linear that reads its result."""
    return [
        linear(
            HIDDEN, EXPANDED, norm, size, bias, layout, activation="silu" if gated else "relu", gated=gated
        ),
        linear(EXPANDED, HIDDEN, None, size, bias, layout, accumulate=True),
        linear(HIDDEN, OUT, norm, 1.0, bias, layout),
    ]


def results(backend, ops, x):
    program = backend.compile(ops, Limits(len(x), 64, 1))
    program.buffer(ops[0].x).copy_(x)
    program.run(Batch.of([Span([0] * len(x), 0, [0], len(x))]))
    return program.buffer(ops[-1].out).cpu()


def check(gpu, ops, x, prepares=1):
    """Each row matches the reference on its own scale, and only so many linears prepared their own input."""
    actual, expected = results(CudaBackend(gpu, graphs=False), ops, x), results(ReferenceBackend(), ops, x)
    assert ((actual - expected).abs().amax(1) <= ROUNDING * expected.abs().amax(1)).all()
    if isinstance(gpu, EmulatedGpu):
        assert sum(launch.kernel == "prepare" for launch in gpu.launches) == prepares
        gpu.launches.clear()


@pytest.mark.parametrize("layout", [(), (4, 128, True), (8, 24), (3, 16, True)])
@pytest.mark.parametrize(("norm", "gated"), [("rms", True), ("layer", False), (None, True)])
def test_every_norm_and_order_of_inputs(any_gpu, norm, gated, layout):
    check(any_gpu, mlp(norm, layout, gated), torch.randn(3, HIDDEN.width))


@pytest.mark.parametrize("rows", [1, 9, 31, 64])
@pytest.mark.slow
def test_every_size_of_block_in_either_order(compiler, rows):
    ops, x = mlp("layer", (4, 64, True)), torch.randn(rows, HIDDEN.width)
    check(EmulatedGpu(compiler, reverse=rows % 2), ops, x * torch.logspace(-2, 2, rows)[:, None])


@pytest.mark.parametrize("norm", ["rms", "layer"])
@pytest.mark.parametrize("size", [1e-4, 1, 1e4])
def test_rows_and_weights_far_outside_float16(gpu, norm, size):
    x = torch.randn(4, HIDDEN.width) * torch.tensor([1e-12, 1e-3, 1e6, 1e12])[:, None]
    check(gpu, mlp(norm, size=size, bias=0), x)


def test_rows_with_no_norm_keep_their_precision_at_any_size(gpu):
    x = torch.randn(5, HIDDEN.width) * torch.tensor([0, 1e-22, 1, 1e6, 1e22])[:, None]
    check(gpu, mlp(None, gated=False, bias=0), x)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("norm", [None, "rms"])
def test_rows_that_reach_the_bound_do_not_overflow(gpu, norm, gated):
    """The row is parallel to each row of weights. The sizes spread the bound over a power of two."""
    ones = torch.ones(1, EXPANDED.width)
    weight = QuantizedWeight.from_codes(torch.full((203, 150), 15), 37 * ones, 0 * ones, 4, 203)
    for size in (1, 1.3, 1.7):
        first = linear(HIDDEN, EXPANDED, norm, activation="relu", gated=gated)
        first = replace(first, parts=(Projection(weight),) * (1 + gated))
        if norm:
            first = replace(first, norm=replace(first.norm, weight=torch.full((203,), 1000.0 * size)))
        check(gpu, [first, linear(EXPANDED, OUT)], torch.full((1, 203), 1000.0 * size))


def test_outliers_in_rows_and_norms_cost_the_other_values_no_precision(gpu):
    ops, x = mlp("rms"), torch.randn(2, HIDDEN.width)
    x[0, 7] = 3e4
    for op in (ops[0], ops[2]):
        op.norm.weight[7], op.norm.weight[100] = 0, 300
    check(gpu, ops, x)


def test_a_layer_norm_loses_nothing_to_a_large_mean_in_the_rows_or_the_bias(gpu):
    ops = [*mlp("layer")[:2], *mlp("layer")]
    ops[1].parts[0].bias.add_(500)
    check(gpu, ops, torch.randn(3, HIDDEN.width) + torch.tensor([0, 300, -1000])[:, None])


def test_a_nan_stays_in_its_row(any_gpu):
    x = torch.randn(3, HIDDEN.width)
    x[1, 5] = torch.nan
    assert results(CudaBackend(any_gpu), mlp("layer"), x).isnan().sum(1).tolist() == [0, OUT.width, 0]


def test_linears_with_different_padding_do_not_share_their_input(gpu):
    check(
        gpu, [*mlp("rms", (4, 128))[:2], *mlp("rms", (4, 24))[:2], *mlp("rms", (4, 30))], torch.randn(2, 203)
    )


@pytest.mark.parametrize(("norm", "prepares"), [(None, 1), ("layer", 2)])
@pytest.mark.parametrize(("heads", "head_dim"), [(10, 6), (2, 300)])
@pytest.mark.slow
def test_attention_hands_on_to_a_linear_with_no_norm(any_gpu, heads, head_dim, norm, prepares):
    op, layout = attention_op(heads, 2, head_dim), (4, 32, True)
    ops = [linear(HIDDEN, op.qkv), op, linear(op.out, HIDDEN, norm, layout=layout, accumulate=True)]
    check(any_gpu, [*ops, linear(HIDDEN, OUT, "rms")], torch.randn(3, HIDDEN.width), prepares)


@pytest.mark.parametrize(
    ("between", "prepares"),
    [
        (lambda: Callback(HIDDEN, lambda rows: rows.mul_(1e6)), 2),
        (lambda: Normalize(HIDDEN, HIDDEN, random_norm("layer", 203)), 2),
        (lambda: linear(EXPANDED, HIDDEN, layout=(16,), accumulate=True), 3),
        (lambda: linear(EXPANDED, HIDDEN, size=1e6, accumulate=True), 2),
        (lambda: linear(HIDDEN, EXPANDED, "layer"), 2),
        (
            lambda: Linear(
                EXPANDED,
                HIDDEN,
                tuple(Projection(random_weight(*shape)) for shape in ((3, 150), (200, 150, 8))),
            ),
            4,
        ),
    ],
    ids=["callback", "norm", "float linear", "second branch", "first reader", "two layouts"],
)
def test_whatever_comes_between_a_maker_and_its_reader(gpu, between, prepares):
    *branch, reader = mlp("rms")
    check(gpu, [*branch, between(), reader], torch.randn(3, HIDDEN.width), prepares)


def routed_branch():
    op = replace(experts_op(width=203, accumulate=True), x=HIDDEN, out=HIDDEN)
    return [linear(HIDDEN, op.logits, "rms", size=30), op]


@pytest.mark.parametrize(
    ("between", "prepares"),
    [
        (lambda: [Scale(HIDDEN, 1e7)], 2),
        (lambda: [linear(HIDDEN, Buffer("gate", 1), size=1e6), Multiply(HIDDEN, Buffer("gate", 1))], 2),
        (lambda: [Normalize(HIDDEN, HIDDEN, random_norm("rms", 29), accumulate=True)], 2),
        (
            lambda: [
                linear(HIDDEN, Buffer("x", 203)),
                Convolve(Buffer("x", 203), HIDDEN, torch.randn(203, 3)),
            ],
            2,
        ),
        (lambda: [Scale(HIDDEN, 1e7), linear(EXPANDED, HIDDEN, accumulate=True)], 3),
        (lambda: [Scale(EXPANDED, 1e7)], 1),
        (routed_branch, 3),
    ],
    ids=["scale", "gate", "added norm", "convolution", "sum on a scaled row", "another buffer", "experts"],
)
def test_other_ops_between_a_maker_and_its_reader(gpu, between, prepares):
    *branch, reader = mlp("rms", gated=False)
    check(gpu, [*branch, *between(), reader], torch.randn(3, HIDDEN.width), prepares)


def test_a_gate_with_no_activation_hands_on_products_far_outside_float16(any_gpu):
    ops = [linear(HIDDEN, EXPANDED, "rms", size=3e3, gated=True), linear(EXPANDED, OUT)]
    check(any_gpu, ops, torch.randn(3, HIDDEN.width) * 1e6)


def table_linear(x, out, forms, norm=None, gain=1.0, **options):
    """It has a part for each form."""
    outputs = out.width if options.get("gated") else out.width // len(forms)
    weights = [random_table_weight(form, outputs, x.width) for form in forms]
    parts = tuple(Projection(replace(one, gain=one.gain * gain), torch.randn(outputs)) for one in weights)
    return Linear(x, out, parts, norm and random_norm(norm, x.width), **options)


@pytest.mark.parametrize("gates", [["Q4_K", "Q4_K"], ["IQ4_XS", "Q5_0"]], ids=["alike", "different"])
@pytest.mark.parametrize(("norm", "gain"), [("rms", 1.0), ("layer", -300.0), (None, 1e-3)])
def test_parts_with_different_tables_share_their_input_and_hand_on(any_gpu, norm, gain, gates):
    hidden, expanded = Buffer("hidden", 160), Buffer("expanded", 96)
    branch = [
        table_linear(hidden, expanded, gates, norm, gain, activation="silu", gated=True),
        table_linear(expanded, hidden, ["Q6_K"], gain=gain, accumulate=True),
    ]
    reader = table_linear(hidden, Buffer("out", 45), ["Q4_K", "Q8_0", "NVFP4"], norm)
    check(any_gpu, [*branch, *branch, reader], torch.randn(3, hidden.width))


@pytest.mark.parametrize("gain", [37.0, -37.0])
def test_a_gate_and_values_with_different_tables_do_not_overflow_at_the_bound(gpu, gain):
    """Every weight is the same, and the row is parallel to them."""
    x, expanded = Buffer("x", 256), Buffer("expanded", 32)
    first = table_linear(x, expanded, ["Q4_0", "Q8_0"], activation="relu", gated=True)
    flat = [
        replace(one, codes=one.codes * 0, scales=torch.full_like(one.scales, -size / gain), gain=gain)
        for one, size in zip((part.weight for part in first.parts), (5000, 3), strict=True)
    ]
    ops = [replace(first, parts=tuple(map(Projection, flat))), table_linear(expanded, OUT, ["Q5_K"])]
    for size in (1, 1.3, 1.7):
        check(gpu, ops, torch.full((1, 256), 1000.0 * size))
