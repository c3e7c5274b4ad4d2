"""Adapters on the CPU kernels, against the reference and against merged weights."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch

from halfbyte.kernels.ops import Projection
from halfbyte.kernels.reference import ReferenceBackend
from tests.kernels.adapter_cases import FORMS, adapted_rows, compiled, random_adapter, sited_linear
from tests.kernels.cases import linear_op, relative_error, run_rows
from tests.kernels.table_weights import random_table_weight


def test_the_reference_matches_merged_weights():
    op, x = sited_linear("gated"), torch.randn(3, 100)
    adapter = random_adapter(op, (3, 5))
    merged = [
        part.weight.dequantize() + scale * b @ a
        for part, (a, b, scale) in zip(op.parts, adapter.updates.values(), strict=True)
    ]
    expected = run_rows(ReferenceBackend(), replace(op, parts=tuple(map(Projection, merged))), x)
    assert (
        relative_error(adapted_rows(compiled(ReferenceBackend(), op, 3), op, x, [adapter] * 3), expected)
        < 1e-5
    )


@pytest.mark.parametrize("form", FORMS)
def test_rows_of_several_adapters_have_the_results_that_they_have_alone(make_backend, form):
    op, x = sited_linear(form), torch.randn(70, 100)
    choices = [None, *(random_adapter(op, ranks) for ranks in ((16, 16, 16), (1, 0, 35), (0, 3, 0)))]
    adapters = [choices[index] for index in torch.randint(4, (70,))]
    together = adapted_rows(compiled(make_backend(threads=3), op, 70), op, x, adapters)
    expected = adapted_rows(compiled(ReferenceBackend(), op, 70), op, x, adapters)
    assert relative_error(together, expected) < (1e-3 if form == "floats" else 0.02)
    single = compiled(make_backend(threads=1), op, 1)
    for row in range(12):
        assert torch.equal(adapted_rows(single, op, x[row : row + 1], [adapters[row]])[0], together[row])


def test_a_tall_tile_by_a_table_takes_each_panels_own_update(make_backend):
    op, x = linear_op(random_table_weight("Q4_K", 150, 256)), torch.randn(30, 256)
    op = replace(op, parts=(replace(op.parts[0], site="0"),))
    adapters = [random_adapter(op, (8,)), None] * 15
    program = compiled(make_backend(threads=1), op, 30)
    alone = [adapted_rows(program, op, x[row : row + 1], [adapters[row]]) for row in range(30)]
    assert torch.equal(adapted_rows(program, op, x, adapters), torch.cat(alone))


@pytest.mark.slow
def test_a_program_does_not_keep_an_adapter_alive(backend):
    op = sited_linear("floats")
    program, adapter = compiled(backend, op, 1), random_adapter(op, (2,))
    adapted_rows(program, op, torch.randn(1, 100), [adapter])
    dropped = weakref.ref(adapter)
    del adapter
    gc.collect()
    assert dropped() is None
