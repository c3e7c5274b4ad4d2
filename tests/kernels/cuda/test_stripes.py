"""Products are divided evenly over a card's multiprocessors, and give the same results however divided."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from halfbyte.kernels.cuda import CudaBackend
from halfbyte.kernels.cuda.gpu import Card
from halfbyte.kernels.cuda.stripes import divide, resident_blocks
from halfbyte.kernels.cuda.variants import fused_kernel
from halfbyte.kernels.cuda.workspace import MOST_SPLIT_BLOCKS
from halfbyte.kernels.reference import ReferenceBackend
from tests.kernels.cases import linear_op, random_weight, relative_error, run_rows
from tests.kernels.cuda.emulator import H100, TURING, EmulatedGpu

CARDS = [H100, Card("A100", 80, 108, 164 << 10), Card("RTX 4090", 89, 128, 100 << 10), TURING]
# Bits, outputs and inputs: the linears of LLaMA 7B and 70B, OPT-6.7B and Qwen2.5 7B, and two heads.
MATRICES = [
    *((4, outputs, 4096) for outputs in (4096, 12288, 16384, 22016)),
    *((4, 4096, inputs) for inputs in (11008, 16384)),
    (4, 28672, 8192),
    (4, 8192, 28672),
    (4, 4608, 3584),
    (4, 3584, 18944),
    (8, 32000, 4096),
    (8, 152064, 3584),
]


def loads_of(card, division, all_stages):
    """The stages that each multiprocessor works through, if blocks are dealt out in turn."""
    stripes = [len(stripe) for stripe in np.array_split(np.arange(all_stages), division.stripes)]
    blocks = np.repeat(stripes, division.row_blocks)
    return np.bincount(np.arange(len(blocks)) % card.processors, blocks, card.processors)


@pytest.mark.parametrize("card", CARDS, ids=lambda card: card.name)
@pytest.mark.parametrize(("bits", "outputs", "inputs"), MATRICES)
def test_every_multiprocessor_gets_its_share(card, bits, outputs, inputs):
    tiles, stages = outputs // 128, inputs // 128
    for rows in (1, 4, 16, 32, 64, 128, 300, 512, 1700, 2048):
        division = divide(card, partial(fused_kernel, bits), tiles, stages, rows)
        loads = loads_of(card, division, tiles * stages)
        if division.row_blocks == 1:  # one wave
            blocks, left = divmod(division.stripes, card.processors)
            assert not left
            assert 1 <= blocks <= resident_blocks(card, division.kernel)
            assert loads.max() - loads.min() <= 1
        assert loads.mean() > 0.9 * loads.max(), rows
        assert (
            division.stripes == 1
            or division.stripes * division.row_blocks <= MOST_SPLIT_BLOCKS * card.processors
        )


@pytest.mark.parametrize("card", [H100, TURING], ids=["mma", "gemv"])
@pytest.mark.parametrize(
    ("processors", "outputs", "inputs", "rows"),
    [
        (1, 1400, 128, 3),  # stripes of several whole tiles, each of one stage
        (1, 1100, 600, 2),  # a part of a tile, a whole one, and a part again
        (3, 600, 900, 9),  # stripes of two lengths
        (7, 130, 3400, 1),  # many stripes in a tile, and one in both
        (2, 300, 600, 70),  # two blocks of rows
    ],
)
@pytest.mark.slow
def test_any_division_gives_the_same_bits_in_any_order_of_blocks(
    compiler, card, processors, outputs, inputs, rows
):
    op, x = linear_op(random_weight(outputs, inputs), bias=True, accumulate=True), torch.randn(rows, inputs)
    card = replace(card, processors=processors)
    forward, backward = (
        run_rows(CudaBackend(EmulatedGpu(compiler, card, reverse), rows, graphs=False), op, x)
        for reverse in (False, True)
    )
    assert relative_error(forward, run_rows(ReferenceBackend(), op, x)) < 2e-3
    assert torch.equal(forward, backward)
