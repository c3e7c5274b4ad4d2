"""Linears whose parts have sites, random adapters for them, and steps that mix those."""

from dataclasses import replace

import torch

from halfbyte.kernels.adapter import Adapter, LowRank
from halfbyte.kernels.backend import Limits
from halfbyte.kernels.batch import Batch, Span
from tests.kernels.cases import linear_op, random_norm, random_weight

# Each part's outputs and bits, then the Linear's options. The parts end inside panels, or differ in layout.
FORMS = {
    "side by side": ([(40, 4), (24, 4), (7, 4)], {"bias": True}),
    "gated": ([(41, 4), (41, 4)], {"gated": True, "activation": "silu"}),
    "gated apart": ([(48, 4), (48, 8)], {"gated": True, "activation": "gelu"}),
    "floats": ([(33, 16)], {"accumulate": True, "bias": True}),
}


def sited_linear(form, inputs=100):
    parts, options = FORMS[form]
    weights = [random_weight(outputs, inputs, bits, act_order=True) for outputs, bits in parts]
    op = linear_op(*weights, norm=None if form == "floats" else random_norm("layer", inputs), **options)
    return replace(op, parts=tuple(replace(part, site=str(place)) for place, part in enumerate(op.parts)))


def random_adapter(op, ranks):
    """A rank of 0 leaves a part alone."""
    updates = {
        part.site: LowRank(torch.randn(rank, op.x.width), torch.randn(part.weight.shape[0], rank), scale)
        for part, rank in zip(op.parts, ranks, strict=False)
        if rank and (scale := (rank * op.x.width) ** -0.5)
    }
    return Adapter(bytes(ranks), updates)


def adapted_rows(program, op, x, adapters):
    """The op's output for rows that each have an adapter or None, added to ones."""
    program.buffer(op.out).fill_(1)
    program.buffer(op.x)[: len(x)] = x
    program.run(Batch.of([Span([0], 0, [], adapter=adapter) for adapter in adapters]))
    return program.buffer(op.out)[: len(x)].to("cpu", copy=True)


def compiled(backend, op, rows):
    return backend.compile([op], Limits(rows, 1, 1))
