"""Pages and slots that leave one program as bytes let another go on, from other places."""

from dataclasses import replace

import pytest
import torch

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.batch import Batch, Span
from halfbyte.kernels.ops import Buffer, Convolve
from halfbyte.kernels.reference import ReferenceBackend
from halfbyte.kernels.transfer import Kept
from tests.kernels.test_cpu_attention import attention_op, rotary

LIMITS = Limits(max_rows=64, max_positions=128, pages=300, window_pages=5, slots=3)
VARIANTS = [LIMITS, replace(LIMITS, window_pages=None), replace(LIMITS, kv_bits=8)]


def mixers():
    full = attention_op(heads=2, kv_heads=1, head_dim=20, rotary=rotary(4))
    windowed = replace(full, out=Buffer("windowed", full.out.width), window=40)
    return [full, windowed, Convolve(full.qkv, Buffer("convolved", 32), torch.randn(32, 3))]


def check_transfer(backend, limits):
    """The second program's first page lies past those that a growing cache starts with."""
    ops, inputs = mixers(), torch.randn(67, 80)
    first, second = (backend.compile(ops, limits) for _ in range(2))

    def step(program, start, end, pages, window_pages, slot):
        program.buffer(ops[0].qkv)[: end - start] = inputs[start:end]
        window_pages = window_pages if limits.window_pages else None
        program.run(Batch.of([Span([0] * (end - start), start, pages, 1, window_pages, slot)]))
        return torch.cat([program.buffer(op.out)[: end - start].cpu() for op in ops], 1)

    step(first, 0, 64, [0, 1], [1, 0], 0)
    source, target = first.transfer(), second.transfer()
    assert bool(source.size(Kept.WINDOW_PAGE)) == bool(limits.window_pages)
    moves = {Kept.PAGE: {0: 299, 1: 7}, Kept.WINDOW_PAGE: {1: 2, 0: 4}, Kept.SLOT: {0: 2}}
    for kind, places in moves.items():
        for old, new in places.items():
            target.write(kind, new, data := source.read(kind, old))
            assert len(data) == target.size(kind)
    expected = step(first, 64, 67, [0, 1, 2], [1, 0, 3], 0)
    assert torch.equal(step(second, 64, 67, [299, 7, 0], [2, 4, 0], 2), expected)

    page = source.read(Kept.PAGE, 0)
    for index, data in ((300, page), (-1, page), (0, page[1:]), (0, page + b"\0")):
        with pytest.raises(ValueError, match=r"no such page|bytes, not"):
            target.write(Kept.PAGE, index, data)
    with pytest.raises(ValueError, match="no such page or slot"):
        source.read(Kept.SLOT, 3)


@pytest.mark.parametrize("limits", VARIANTS)
def test_a_native_program_goes_on_from_another(backend, limits):
    check_transfer(backend, limits)


@pytest.mark.parametrize("limits", VARIANTS)
def test_a_reference_program_goes_on_from_another(limits):
    check_transfer(ReferenceBackend(), limits)
