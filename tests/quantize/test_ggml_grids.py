"""Rounding on each GGML type's grid, with the gguf package as the judge of what the blocks hold."""

import gguf
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from halfbyte.loaders.formats.ggml.encoder import encoder_of
from halfbyte.loaders.ggml_types import TYPES_BY_NAME
from halfbyte.modules.quantize.rounding.ggml_grids import GGML_GRIDS
from halfbyte.modules.quantize.rounding.gptq import quantize_parts, round_plainly
from tests.quantize.conftest import correlated

pytestmark = pytest.mark.usefixtures("seeded")


def as_read(weight, name):
    blocks = encoder_of(TYPES_BY_NAME[name]).encode(weight)
    return torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType[name]))


@pytest.mark.parametrize("name", GGML_GRIDS)
def test_feedback_works_on_what_the_file_will_hold(name):
    weight, (seen, new) = torch.randn(8, 512), correlated(3000, 512).chunk(2)
    (ours,), plain = (
        quantize_parts([weight], seen.T @ seen, [GGML_GRIDS[name]]),
        round_plainly(weight, GGML_GRIDS[name]),
    )
    errors = [(new @ (as_read(one, name) - weight).T).square().sum() for one in (ours, plain)]
    assert errors[0] < errors[1] / 10
    torch.testing.assert_close(as_read(ours, name), ours.dequantize())
    # An even grid of 2**bits steps over four deviations has an error of 4**-bits * 16 / 12.
    assert (as_read(plain, name) - weight).square().mean() < 2 * 4.0**-plain.bits * 16 / 12


@pytest.mark.parametrize("name", ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"])
def test_the_search_beats_the_gguf_packages_rounding(name):
    weight, kind = torch.randn(64, 256), gguf.GGMLQuantizationType[name]
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
    assert (as_read(round_plainly(weight, GGML_GRIDS[name]), name) - weight).norm() < (theirs - weight).norm()


@settings(max_examples=40, deadline=None, derandomize=True)
@given(name=st.sampled_from(list(GGML_GRIDS)), power=st.integers(-3, 2), shift=st.sampled_from([0, 5, -5]))
def test_odd_rows_keep_their_values(name, power, shift):
    weight = (torch.randn(4, 256, generator=torch.Generator().manual_seed(power + 9)) + shift) * 10.0**power
    weight[0], weight[1], weight[2, 32:] = 0, weight[1, 0], 0
    found = as_read(round_plainly(weight, GGML_GRIDS[name]), name)
    assert not found[0].any()
    assert ((found - weight).norm(dim=1) <= 0.5 * weight.norm(dim=1)).all()


def test_q8_0_keeps_to_the_codes_that_llama_cpp_writes():
    weight, x, grid = torch.randn(64, 256), correlated(500, 256), GGML_GRIDS["Q8_0"]
    for rounded in (round_plainly(weight, grid), *quantize_parts([weight], x.T @ x, [grid])):
        blocks = encoder_of(TYPES_BY_NAME["Q8_0"]).encode(rounded).view("int8").reshape(-1, 34)
        assert -128 < blocks[:, 2:].min() < -120
