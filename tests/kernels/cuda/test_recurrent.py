import pytest
import torch

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.batch import Batch, Span
from halfbyte.kernels.cuda import CudaBackend
from halfbyte.kernels.errors import BackendError
from halfbyte.kernels.ops import Buffer, Convolve, DeltaRule
from halfbyte.kernels.reference import ReferenceBackend
from tests.kernels.cases import random_norm, relative_error

LIMITS = Limits(max_rows=80, max_positions=200, pages=0, slots=6)


def span(count, cached, slot, saves=None):
    return Span([0] * count, cached, [], count, slot=slot, saves=saves)


STEPS = [
    [span(67, 0, 0, {0: 4, 64: 3, 66: 0}), span(1, 0, 1), span(2, 0, 2)],
    # Padded steps, the second a replay. Slot 0 sits them out, and the padding must leave it alone.
    [span(1, 65, 3, {0: 5}), span(1, 1, 1), span(1, 1, 4)],
    [span(3, 66, 5, {0: 3, 1: 2, 2: 5})],
    # The old state is read twice and saved by neither, or saved before the span ends.
    [span(1, 67, 0, {}), span(2, 67, 0, {1: 1}), span(70, 68, 2, {65: 2})],
    # A slot in use starts again from zero.
    [span(1, 67, 0), span(1, 69, 1), span(1, 134, 2), span(1, 67, 3), span(2, 0, 4), span(1, 69, 5)],
]


def convolve_op(width=130, taps=4, extra=3, **options):
    return Convolve(Buffer("x", width + extra), Buffer("out", width), torch.randn(width, taps), **options)


def delta_op(key_heads=2, heads=4, key_dim=6, value_dim=5, extra=3, **options):
    values = heads * value_dim
    buffers = Buffer("qkv", 2 * key_heads * key_dim + values), Buffer("gates", extra + values + 2 * heads)
    weights = -torch.logspace(-2, 1, heads), torch.randn(heads), random_norm("rms", value_dim)
    return DeltaRule(
        *buffers, Buffer("out", values), key_heads, heads, key_dim, value_dim, *weights, **options
    )


def inputs_of(op, rows, size=1.0):
    buffers = [op.x] if isinstance(op, Convolve) else [op.qkv, op.gates]
    return {buffer: torch.randn(rows, buffer.width) * size for buffer in buffers}


def run(program, op, spans, inputs):
    for buffer, values in inputs.items():
        program.buffer(buffer)[: len(values)] = values
    program.run(Batch.of(spans))
    return program.buffer(op.out)[: len(values)].to("cpu", copy=True)


def check(gpu, op, steps, size=1.0):
    programs = [backend.compile([op], LIMITS) for backend in (CudaBackend(gpu), ReferenceBackend())]
    for spans in steps:
        inputs = inputs_of(op, sum(len(one.tokens) for one in spans), size)
        assert relative_error(*(run(program, op, spans, inputs) for program in programs)) < 1e-4


@pytest.mark.parametrize(
    "options",
    [{"activation": "silu"}, {"taps": 1, "extra": 0}, {"taps": 66, "width": 3, "bias": torch.randn(3)}],
)
def test_a_convolution_reads_and_saves_any_slot(any_gpu, options):
    check(any_gpu, convolve_op(**options), STEPS)


@pytest.mark.parametrize(
    "options",
    [{}, {"cycled": True}, {"key_heads": 1, "heads": 1, "key_dim": 128, "value_dim": 35, "extra": 0}],
)
@pytest.mark.slow
def test_the_delta_rule_reads_and_saves_any_slot(any_gpu, options):
    check(any_gpu, delta_op(**options), STEPS)


@pytest.mark.parametrize("size", [1e-4, 1e5])
def test_the_delta_rule_far_from_unit_size(gpu, size):
    check(gpu, delta_op(), [[span(5, 0, 0)], [span(1, 5, 0)]], size)


@pytest.mark.parametrize("make", [convolve_op, delta_op])
def test_the_chunks_of_a_sequence_change_no_bit(gpu, make):
    op = make()
    program, inputs = CudaBackend(gpu).compile([op], LIMITS), inputs_of(op, 21)
    chunks = [
        run(
            program, op, [span(end - first, first, 1)], {key: rows[first:end] for key, rows in inputs.items()}
        )
        for first, end in ((0, 1), (1, 3), (3, 20), (20, 21))
    ]
    assert torch.equal(torch.cat(chunks), run(program, op, [span(21, 0, 0)], inputs))


@pytest.mark.parametrize(
    ("spans", "message"),
    [
        ([span(1, 1, 6, {})], "no such slot"),
        ([span(1, 1, -1, {})], "no such slot"),
        ([span(2, 0, 0, {0: 6})], "no such slot"),
        ([span(2, 0, 0, {0: -2})], "no such slot"),
        ([span(1, 0, 0), span(1, 0, 0)], "written twice"),
        ([span(1, 5, 0, {}), span(1, 5, 1, {0: 0})], "that another writes"),
        ([span(1, 200, 0)], "past the context"),
    ],
)
def test_a_batch_outside_the_limits_never_reaches_the_card(gpu, spans, message):
    with pytest.raises(ValueError, match=message):
        CudaBackend(gpu).compile([convolve_op()], LIMITS).run(Batch.of(spans))


def test_keys_that_are_too_wide_are_refused(gpu):
    with pytest.raises(BackendError, match=r"keys of up to 128 dimensions, not 132.*--kernels reference"):
        CudaBackend(gpu).compile([delta_op(key_dim=132)], LIMITS)
