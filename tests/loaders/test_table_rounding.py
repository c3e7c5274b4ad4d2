import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from halfbyte.loaders import table_rounding
from halfbyte.loaders.rtn import round_to_nearest
from halfbyte.loaders.table_rounding import TABLES, round_to_table, table_bytes


def normal(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


def error(rounded, weight, importance=1):
    return ((rounded.dequantize() - weight).square() * importance).sum()


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    bits=st.sampled_from(sorted(TABLES)),
    outputs=st.integers(1, 9),
    inputs=st.sampled_from([32, 96, 256, 288, 576]),
    offset=st.sampled_from([0, 5, -5]),
    size=st.sampled_from([1e-4, 1, 1e4]),
)
def test_each_weight_gets_the_nearest_value_of_its_stored_grid(bits, outputs, inputs, offset, size):
    weight = (normal(outputs, inputs) + offset) * size
    rounded = round_to_table(weight, bits, normal(inputs).exp())
    scales = rounded.scales.float().repeat_interleave(8, 0)[: inputs // 32] * rounded.subscales
    levels = scales.repeat_interleave(32, 0).T[..., None] * torch.tensor(TABLES[bits])
    least = (levels - weight[..., None]).abs().amin(2)
    assert torch.allclose((rounded.dequantize() - weight).abs(), least, atol=size * 1e-5)
    assert bits == 3 or rounded.nbytes == table_bytes(outputs, inputs, bits, narrow=True)


@pytest.mark.parametrize("bits", [2, 3, 4])
def test_it_loses_less_than_zero_points_of_the_same_size(bits):
    weight = normal(64, 512)
    assert error(round_to_table(weight, bits), weight) < 0.8 * error(
        round_to_nearest(weight, bits, 64), weight
    )


def test_the_search_is_as_good_as_trying_every_scale():
    weight, importance = normal(8, 32), normal(32).exp()
    table, best = torch.tensor(TABLES[4]), 0
    for row in weight:
        levels = torch.linspace(-0.2, 0.2, 2001)[:, None, None] * table
        best += ((levels - row[:, None]).square().amin(2) @ importance).min()
    assert best <= error(round_to_table(weight, 4, importance), weight, importance) < 1.1 * best


def test_an_important_input_is_rounded_more_closely():
    weight, importance = normal(64, 256), torch.ones(256)
    importance[::32] = 1000
    plain, weighed = (round_to_table(weight, 4, one).dequantize() - weight for one in (None, importance))
    assert weighed[:, ::32].norm() < plain[:, ::32].norm() / 3


def test_zeros_stay_and_a_huge_group_does_not_silence_its_neighbours():
    weight = normal(2, 256)
    weight[0], weight[1, ::2], weight[1, 1] = 0, 0, 600
    rounded = round_to_table(weight, 4).dequantize()
    assert not rounded[weight == 0].any()
    assert (rounded - weight)[1, 32:].norm() < 0.3 * weight[1, 32:].norm()


def test_neither_chunks_nor_strides_matter_and_the_weight_is_left_alone(monkeypatch):
    weight = normal(20, 128)
    whole = round_to_table(weight, 4).dequantize()
    monkeypatch.setattr(table_rounding, "CHUNK_WEIGHTS", 7 * 128)
    assert torch.equal(round_to_table(weight.T.contiguous().T, 4).dequantize(), whole)
    assert torch.equal(weight, normal(20, 128))


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 1e30])
def test_weights_that_are_not_finite_are_refused(value):
    weight = normal(4, 64)
    weight[2, 40] = value
    with pytest.raises(ValueError, match="not finite"):
        round_to_table(weight, 4)
