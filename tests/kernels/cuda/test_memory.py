"""The bytes that a full-size model holds on a card, against what is planned for it."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from halfbyte.kernels import gpu_memory
from halfbyte.kernels.backend import Limits
from halfbyte.kernels.batch import PAGE_TOKENS, Batch, Span
from halfbyte.kernels.cuda import CudaBackend
from halfbyte.kernels.cuda.backend import HEADROOM_BYTES
from halfbyte.kernels.ops import KeepOutputRows, Projection
from halfbyte.kernels.reference import ReferenceBackend
from halfbyte.loaders.random_weights import shape_spec
from halfbyte.modules.model.lazy_model import RandomModel
from halfbyte.modules.model.memory import ENGINE_OUTPUTS, Capacity, fit_limits
from halfbyte.modules.model.options import LoadOptions
from halfbyte.modules.model.plan import plan_load
from halfbyte.modules.model.transformers_path.runner import KernelLinear
from tests.kernels.cases import linear_op, random_weight, relative_error, run_rows
from tests.kernels.cuda.counting import held_bytes, hollow_mixed_runner, hollow_runner, hollow_weight

pytestmark = pytest.mark.slow

GIB = 1 << 30
CUBLAS_BYTES = 64 << 20  # torch's workspaces on an H100: one for steps and one for graphs


def other_bytes(runner, before):
    """All that is held but the weights, the table of tokens and the KV pages."""
    spec = runner.spec
    pages = runner.limits.pages * PAGE_TOKENS * spec.kv_bytes_per_token
    return held_bytes() - before - runner.weight_bytes - 2 * spec.vocab_size * spec.hidden_size - pages


def test_a_7b_model_fits_the_card_that_it_was_planned_for(counting_gpu, monkeypatch):
    monkeypatch.setattr(gpu_memory, "free_gpu_bytes", lambda device: 8 * GIB)
    backend, before = CudaBackend(counting_gpu), held_bytes()
    model = RandomModel(plan_load(LoadOptions(model="llama-7b", model_dir=Path())).model)
    footprint = model.footprint(backend)
    limits = fit_limits(
        model.spec, Capacity(2048, None, 64), backend.profile, backend.free_bytes() - footprint.total
    )
    runner = hollow_runner(counting_gpu, model.spec, limits)
    for spans in (
        [Span([0] * 2048, 0, range(64), ENGINE_OUTPUTS)],
        [Span([0], 0, [page]) for page in range(32)],
    ):
        runner.forward(Batch.of(spans))

    assert 0 < other_bytes(runner, before) < GIB
    assert 1 <= (footprint.total - footprint.inputs) / runner.weight_bytes < 1.02
    assert backend.free_bytes() < held_bytes() - before < 8 * GIB - CUBLAS_BYTES


def test_a_7b_model_with_tables_takes_about_the_bytes_of_its_file(counting_gpu):
    spec, before = shape_spec("llama-7b"), held_bytes()
    runner = hollow_mixed_runner(counting_gpu, spec, Limits(2048, 2048, 64, ENGINE_OUTPUTS))
    runner.forward(Batch.of([Span([0] * 2048, 0, range(64), ENGINE_OUTPUTS)]))

    table, square, wide = 32000 * 4096, 4096 * 4096, 4096 * 11008
    six_bits = table + 16 * (square + wide)
    four_bits = 2 * table + 32 * (4 * square + 3 * wide) - six_bits
    weights = runner.weight_bytes + runner._program.lookups[0].table.nbytes
    assert 1 < weights / (four_bits * 144 / 256 + six_bits * 210 / 256) < 1.025
    others = held_bytes() - before - weights - 64 * PAGE_TOKENS * spec.kv_bytes_per_token
    assert 0 < others < GIB / 2


@pytest.mark.parametrize(("rows", "outputs"), [(512, None), (2048, ENGINE_OUTPUTS)])
def test_the_headroom_covers_a_70b_shape_with_the_largest_vocabulary(counting_gpu, rows, outputs):
    spec = shape_spec("llama-7b")
    attention, mlp = spec.layers[0]
    layer = type(spec.layers[0])(
        replace(attention, num_attention_heads=64, num_key_value_heads=8),
        replace(mlp, intermediate_size=28672),
    )
    spec, before = replace(spec, vocab_size=262144, hidden_size=8192, layers=(layer,) * 2), held_bytes()
    runner = hollow_runner(counting_gpu, spec, Limits(rows, 131072, 64, outputs))
    assert other_bytes(runner, before) + CUBLAS_BYTES < HEADROOM_BYTES


def test_logits_take_room_for_the_output_rows_alone(any_gpu):
    op = linear_op(random_weight(200, 128))
    x, ops = torch.randn(300, 128), [KeepOutputRows((op.x,)), op]
    program = CudaBackend(any_gpu).compile(ops, Limits(300, 0, 0, 70))
    assert [len(program.buffer(buffer)) for buffer in (op.x, op.out)] == [300, 70]
    program.buffer(op.x).copy_(x)
    program.run(Batch.of([Span([0] * 300, 0, [], 70)]))
    assert relative_error(program.buffer(op.out).cpu(), run_rows(ReferenceBackend(), op, x[-70:])) < 2e-3
    with pytest.raises(ValueError, match="too many output rows"):
        program.run(Batch.of([Span([0] * 300, 0, [], 71)]))


def test_a_program_for_each_linear_of_a_7b_model_shares_one_workspace(counting_gpu):
    shapes = ([(4096, 4096)] * 4 + [(11008, 4096)] * 2 + [(4096, 11008)]) * 32 + [(32000, 4096)]
    weights = {shape: hollow_weight(*shape) for shape in set(shapes)}
    backend, before = CudaBackend(counting_gpu), held_bytes()
    linears = [KernelLinear(Projection(weights[shape]), backend) for shape in shapes]
    assert 0 < held_bytes() - before - sum(linear.program.weight_bytes for linear in linears) < GIB / 2


def test_a_graph_is_not_replayed_on_a_workspace_that_a_later_program_outgrew(gpu):
    backend, op, x = CudaBackend(gpu), linear_op(random_weight(40, 512)), torch.randn(2, 512)
    expected, program = run_rows(ReferenceBackend(), op, x), backend.compile([op], Limits(2, 0, 0))
    program.buffer(op.x).copy_(x)
    program.run(Batch.of_rows(2))

    outgrown = backend._scratch.halves.tensor.zero_()
    run_rows(backend, linear_op(random_weight(300, 1024)), torch.randn(3, 1024))
    for _ in range(2):
        program.buffer(op.out).zero_()
        program.run(Batch.of_rows(2))
        assert relative_error(program.buffer(op.out).cpu(), expected) < 2e-3
    assert not outgrown.any()
