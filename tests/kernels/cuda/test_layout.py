"""Marlin's files are in mma's fragment order too, so they check ours against hardware-proven code."""

from dataclasses import replace

import pytest
import torch

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.cuda import CudaBackend
from halfbyte.kernels.cuda.matrices import arrange_inputs, tile_codes
from tests.kernels.cases import linear_op, random_weight


def marlin_words(codes):
    """Marlin's B, [inputs / 16, 2 * outputs], for codes [inputs, outputs]."""
    t, c = torch.arange(len(codes) // 16)[:, None], torch.arange(2 * codes.shape[1])
    u, i, j = c // 128, c % 128 // 4, c % 4
    words = torch.zeros(len(t), len(c), dtype=torch.int32)
    for v, (dk, dn) in enumerate(zip((0, 8, 0, 8, 1, 9, 1, 9), (0, 0, 8, 8, 0, 0, 8, 8), strict=True)):
        words |= codes[16 * t + 2 * (i % 4) + dk, 64 * u + 16 * j + i // 4 + dn].int() << 4 * v
    return words


def as_tiles(words):
    """Moves whole runs of 128 words, each a warp's load, to where our kernels look for them."""
    runs = words.view(len(words) // 8, 8, -1, 2, 128)  # stage, step, tile, panel
    return runs.permute(2, 0, 3, 1, 4).contiguous().view(torch.uint8).flatten(2)


def test_the_repacked_words_are_marlins():
    codes = torch.randint(16, (256, 384), dtype=torch.uint8)
    assert torch.equal(tile_codes(codes, 4), as_tiles(marlin_words(codes)))


@pytest.mark.parametrize(("group_size", "span"), [(32, 32), (64, 64), (128, 128), (96, 32), (1536, 128)])
@pytest.mark.parametrize("act_order", [False, True])
def test_whole_groups_take_no_padding(group_size, span, act_order):
    order, span_groups = arrange_inputs(random_weight(1, 1536, 4, group_size, act_order))
    assert (len(order), len(span_groups)) == (1536, 1536 // span)


def test_an_index_that_is_in_order_costs_no_gather(gpu):
    weight = replace(random_weight(8, 576, group_size=128), group_index=torch.arange(576) // 128)
    assert CudaBackend(gpu).compile([linear_op(weight)], Limits(1, 0, 0)).products[0].matrix.order is None
