"""What pictures ask of the kernels: pasted rows, three rotary positions, and attention that looks ahead."""

import numpy as np
import pytest
import torch

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.batch import Batch, PictureRows, Span
from halfbyte.kernels.ops import Buffer, Paste
from halfbyte.kernels.reference import ReferenceBackend
from tests.kernels.cases import relative_error
from tests.kernels.test_cpu_attention import attention_op, rotary

LIMITS = Limits(max_rows=200, max_positions=400, pages=26)
PAGES = range(13), range(25, 12, -1)
# For each step, each sequence's count of rows and the runs of them that are pictures. One lies across two of
# the CPU's segments, one is in a short span, and the last steps decode.
STEPS = [
    [(190, [(3, 70), (72, 190)]), (5, [])],
    [(100, [(20, 90)]), (9, [(1, 7)])],
    [(1, []), (1, [])],
    [(1, []), (1, [])],
]
OPTIONS = [
    {"both_ways": True},
    {"both_ways": True, "window": 40, "rotary": rotary(16)},
    {"rotary": rotary(12, grid_pairs=(4, 2))},
]
WRONG = [
    PictureRows(np.array([4], np.int32), np.zeros((1, 1, 192), np.float32)),
    PictureRows(np.array([1], np.int32), np.zeros((1, 1, 100), np.float32)),
    PictureRows(rotary_positions=np.full((4, 3), 3, np.int32)),
    PictureRows(last_seen=np.array([4, 4, 4, 4], np.int32)),
    PictureRows(last_seen=np.array([3, 1, 2, 3], np.int32)),
]


def attended(backend, op):
    program, cached, outputs = backend.compile([op], LIMITS), [0, 0], []
    random, has_axes = np.random.default_rng(0), op.rotary and any(op.rotary.grid_pairs)
    for step in STEPS:
        spans = []
        for index, (count, runs) in enumerate(step):
            positions = np.arange(cached[index], cached[index] + count, dtype=np.int32)
            turns = random.integers(0, positions[:, None] + 1, (count, 3), np.int32)
            last_seen = positions.copy()
            for first, end in runs:
                last_seen[first:end] = positions[end - 1]
            pictures = PictureRows(None, None, turns if has_axes else None, last_seen if runs else None)
            spans.append(Span([0] * count, cached[index], PAGES[index], count, pictures=pictures))
            cached[index] += count
        rows = sum(count for count, _ in step)
        program.buffer(op.qkv)[:rows] = torch.from_numpy(random.standard_normal((rows, op.qkv.width), "f"))
        program.run(Batch.of(spans))
        outputs.append(program.buffer(op.out)[:rows].to("cpu", copy=True))
    return outputs


def attention_error(backend, options):
    op = attention_op(**options)
    return max(map(relative_error, attended(backend, op), attended(ReferenceBackend(), op)))


def check_pasting(backend):
    out, values = Buffer("out", 5), torch.randn(2, 3, 5)
    program = backend.compile([Paste(out, level) for level in range(3)], LIMITS)
    program.buffer(out)[:7] = expected = torch.randn(7, 5)
    first = PictureRows(np.array([1, 2], np.int32), values[:, :2].numpy())
    last = PictureRows(np.array([0], np.int32), values[:, 2:].numpy())
    program.run(
        Batch.of(
            [Span([0] * 3, 0, [], pictures=first), Span([0] * 2, 0, []), Span([0] * 2, 0, [], pictures=last)]
        )
    )
    expected[[1, 2, 5]] = values.sum(0)
    assert torch.equal(program.buffer(out)[:7].cpu(), expected)


def check_refusals(backend):
    op = attention_op(both_ways=True, rotary=rotary(12, grid_pairs=(4, 2)))
    program = backend.compile([Paste(op.out), op], LIMITS)
    for pictures in WRONG:
        with pytest.raises(ValueError, match=r"do not suit the batch|past its"):
            program.run(Batch.of([Span([0] * 4, 0, [0], pictures=pictures)]))


@pytest.mark.parametrize("options", OPTIONS)
def test_attention_over_pictures_matches_the_reference(backend, options):
    assert attention_error(backend, options) < 2e-3


def test_the_first_level_replaces_rows_and_later_ones_are_added(backend):
    check_pasting(backend)
    check_pasting(ReferenceBackend())


def test_rows_outside_the_batch_are_refused(backend):
    check_refusals(backend)
