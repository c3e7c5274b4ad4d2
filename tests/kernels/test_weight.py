from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.ops import Buffer, Linear, Lookup, Projection
from halfbyte.kernels.packing import pack_bits, unpack_bits
from halfbyte.kernels.reference.on_gpu import GpuReferenceBackend
from tests.kernels.cases import random_weight
from tests.kernels.table_weights import FORMS, random_table_weight


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.sampled_from([2, 3, 4, 8]), st.lists(st.integers(0, 255), min_size=1, max_size=100))
def test_packing_is_one_little_endian_bit_stream(bits, numbers):
    values = [number % 2**bits for number in numbers]
    words = pack_bits(torch.tensor(values)[:, None], bits)
    stream = sum(value << (bits * index) for index, value in enumerate(values))
    assert words.numpy().tobytes() == stream.to_bytes(-(-len(values) * bits // 32) * 4, "little")
    assert unpack_bits(words, bits, len(values))[:, 0].tolist() == values


def test_dequantize_follows_the_group_of_each_input():
    weight = random_weight(3, 10, bits=3, group_size=4, act_order=True)
    codes, dense = weight.unpack(), weight.dequantize()
    for k, group in enumerate(weight.group_index):
        expected = weight.scales[group].float() * (codes[k].float() - weight.zeros[group].float())
        assert torch.equal(dense[:, k], expected)


def test_selected_outputs_are_rows_of_the_matrix():
    weight, outputs = random_weight(8, 64), torch.tensor([5, 0, 7])
    assert torch.equal(weight.select_outputs(outputs).dequantize(), weight.dequantize()[outputs])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"bits": 5}, "5-bit"),
        ({"bits": 8}, "codes"),
        ({"group_size": 16}, "not 2 groups of 16"),
        ({"zeros": torch.zeros(1, 8, dtype=torch.uint8)}, "zero-points"),
        ({"scales": torch.full((2, 8), torch.nan)}, "finite"),
        ({"group_index": torch.zeros(63, dtype=torch.int32)}, "64 integers"),
        ({"group_index": torch.full((64,), 2)}, "outside 0 to 1"),
        ({"group_index": torch.full((64,), -1)}, "outside 0 to 1"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        replace(random_weight(8, 64), **change)


@pytest.mark.parametrize("form", FORMS)
def test_a_weight_with_a_table_is_scale_times_table_plus_offset(form):
    weight = random_table_weight(form, 3, 288)
    codes, values = weight.unpack(), weight.dequantize()

    def level(floats, integers, group, n):
        small = 1 if integers is None else int(integers[group, n])
        return 0 if floats is None else float(floats[group // weight.block_groups, n]) * small

    for n, k in [(0, 0), (1, 17), (2, 255), (2, 256), (1, 287)]:
        group = k // weight.group_size
        scale = level(weight.scales, weight.subscales, group, n)
        offset = level(weight.offsets, weight.suboffsets, group, n)
        expected = weight.gain * (scale * weight.table[codes[k, n]] + offset)
        assert float(values[n, k]) == pytest.approx(expected, rel=1e-6)
    assert torch.equal(weight.select_outputs(torch.tensor([2, 0])).dequantize(), values[[2, 0]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"table": (0, 1)}, "32 values"),
        ({"table": tuple(range(0, 64, 2))}, "count up"),
        ({"group_size": 64}, "groups of 16 or 32"),
        ({"block_groups": 3}, "does not divide"),
        ({"block_groups": 4}, "the scales are"),
        ({"subscales": torch.zeros(8, 3, dtype=torch.uint8)}, "the subscales are"),
        ({"offsets": torch.full((1, 3), torch.nan).half()}, "offsets are not all finite"),
        ({"offsets": None}, "need offsets"),
    ],
)
def test_levels_that_do_not_fit_are_refused(change, message):
    with pytest.raises(ValueError, match=message):
        replace(random_table_weight("Q5_K", 3, 256), **change)


def test_the_reference_on_a_gpu_copies_a_tied_table_once():
    table, x = random_table_weight("Q6_K", 4, 32), Buffer("x", 32)
    ops = [Lookup(x, table, tied=True), Linear(x, Buffer("logits", 4), (Projection(table),))]
    lookup, head = GpuReferenceBackend("cpu").compile(ops, Limits(1, 0, 0))._ops
    assert lookup.table is head.parts[0].weight is not table
