"""One matrix at a time, against slow and obvious versions."""

import logging

import pytest
import torch

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.kernels.ops import Buffer, Linear, Norm, Normalize, Projection
from halfbyte.loaders.rtn import round_to_nearest
from halfbyte.modules.quantize.fitting import LinearFit
from halfbyte.modules.quantize.rounding import gptq, grids
from halfbyte.modules.quantize.rounding.hessian import add_outer_products, damped_cholesky, mirrored
from halfbyte.modules.quantize.settings import Scheme
from tests.quantize.conftest import correlated

pytestmark = pytest.mark.usefixtures("seeded")


def quantize_matrix(weight, hessian, scheme, output_hessians=None, **settings):
    return gptq.quantize_parts([weight], hessian, [grids.GptqGrid(scheme)], [output_hessians], **settings)[0]


def output_error(quantized, weight, x):
    return (x @ (quantized.dequantize() - weight).T).square().sum()


def optimal_brain_levels(weight, hessian, grid, order):
    """Each code before rounding, if each input's error moves the rest by the inverse Hessian. In float64.

    It goes on from the grid's own codes, so that a near tie, which may fall either way, changes nothing else.
    """
    weight, inverse = weight.double().clone(), torch.linalg.inv(hessian.double())
    levels, codes, groups = torch.empty_like(weight.T), grid.unpack(), grid.input_groups()
    for i in order:
        scale, zero = grid.scales[groups[i]].double(), grid.zeros[groups[i]].double()
        levels[i] = (weight[:, i] / scale + zero).clamp(0, 2**grid.bits - 1)
        weight -= torch.outer(weight[:, i] - (codes[i] - zero) * scale, inverse[i] / inverse[i, i])
        inverse -= torch.outer(inverse[i], inverse[i] / inverse[i, i])
    return levels


@pytest.mark.parametrize(
    "scheme",
    [
        Scheme(group_size=32, act_order=False),
        Scheme(bits=3, group_size=64, act_order=False, symmetric=False),
        Scheme(bits=2, group_size=32, static_groups=True),
        Scheme(group_size=-1),
    ],
    ids=str,
)
def test_codes_match_the_papers_recurrence(scheme):
    weight, x = torch.randn(24, 150), correlated(600, 150)
    hessian = x.T @ x + 50 * torch.eye(150)
    result = quantize_matrix(weight, hessian, scheme, damping=0)
    order = hessian.diagonal().argsort(descending=True) if scheme.act_order else range(150)
    assert result.group_index is None
    levels = optimal_brain_levels(weight, hessian, result, order)
    assert (result.unpack() - levels).abs().max() - 0.5 < 1e-3  # the nearest code, to float32's precision


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
@pytest.mark.parametrize("symmetric", [False, True])
def test_it_beats_rounding_to_nearest_on_new_inputs(bits, symmetric):
    weight, (seen, new) = torch.randn(40, 144), correlated(2000, 144).chunk(2)
    result = quantize_matrix(weight, seen.T @ seen, Scheme(bits=bits, group_size=32, symmetric=symmetric))
    assert (
        output_error(result, weight, new) < output_error(round_to_nearest(weight, bits, 32), weight, new) / 2
    )
    assert result.input_groups().bincount().tolist() == [32, 32, 32, 32, 16]
    assert (result.zeros == 2 ** (bits - 1)).all() == symmetric


def test_act_order_and_the_clipping_search_each_help(monkeypatch):
    weight, x = torch.randn(64, 128), correlated(1000, 128) * torch.randn(128).exp()

    def error(**settings):
        return output_error(quantize_matrix(weight, x.T @ x, Scheme(bits=3, **settings)), weight, x)

    best = error(group_size=32)
    assert best < 0.8 * error(group_size=32, act_order=False)
    monkeypatch.setitem(grids.RANGE_SHARES, 3, (1.0, 1.0))
    assert best < 0.9 * error(group_size=32)


@pytest.mark.parametrize("static", [False, True])
def test_a_heads_outputs_make_up_for_one_another(static):
    weight, x, readers = torch.randn(2 * 40, 64), correlated(500, 64), torch.randn(2, 6, 40)
    scheme = Scheme(group_size=32, static_groups=static)

    def error_as_read(head_hessians):
        change = quantize_matrix(weight, x.T @ x, scheme, head_hessians).dequantize() - weight
        return (readers @ change.reshape(2, 40, 64) @ x.T).square().sum()

    assert error_as_read(readers.mT @ readers) < error_as_read(None) / 2


def test_a_singular_hessian_gets_more_damping(caplog):
    weight, x = torch.randn(8, 64), torch.randn(3, 64)
    with caplog.at_level(logging.DEBUG, "halfbyte"):
        result = quantize_matrix(weight, x.T @ x, Scheme(group_size=32), damping=0)
    assert "singular" in caplog.text
    assert output_error(result, weight, x) < output_error(round_to_nearest(weight, 4, 32), weight, x) / 4


@pytest.mark.parametrize("dead", [slice(5, 9), slice(None)])
def test_dead_inputs_keep_their_weights(dead):
    weight, x = torch.randn(8, 64), correlated(300, 64)
    x[:, dead] = 0
    result = quantize_matrix(weight, x.T @ x, Scheme(bits=8, group_size=32))
    assert (result.dequantize() - weight)[:, dead].abs().max() < 0.06


def test_no_zero_point_is_0_and_empty_rows_stay_empty():
    weight, x = torch.rand(8, 64) + 1, correlated(300, 64)
    weight[0] = 0
    result = quantize_matrix(weight, x.T @ x, Scheme(group_size=32, symmetric=False))
    assert result.zeros.min() >= 1
    assert not result.dequantize()[0].any()
    assert (result.dequantize() - weight).abs().max() < 0.3


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30])
def test_damaged_numbers_are_an_error(value):
    weight = torch.randn(8, 64)
    weight[3, 3] = value
    with pytest.raises(HalfbyteError, match="not finite"):
        quantize_matrix(weight, torch.eye(64), Scheme(group_size=32))
    with pytest.raises(HalfbyteError, match="not finite"):
        damped_cholesky(weight.T @ weight, 0.01)


def test_the_hessian_is_summed_by_panels():
    x, upper = torch.randn(50, 400), torch.zeros(400, 400)
    for batch in x.split(20):
        add_outer_products(upper, batch)
    torch.testing.assert_close(mirrored(upper), x.T @ x, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("accumulate", [False, True])
def test_the_fit_undoes_earlier_error(accumulate):
    source, out = Buffer("x", 16), Buffer("out", 12)
    weight, bias, x = torch.randn(12, 16), torch.randn(12), torch.randn(4, 2000, 16) + 1
    stream = torch.randn(4, 2000, 12) * accumulate
    wanted = stream + x @ weight.T + bias
    rounded = {source: x + x @ torch.randn(16, 16) / 20, out: stream + x[..., :12] * accumulate / 4}
    fit = LinearFit(Linear(source, out, (Projection(weight, bias),), accumulate=accumulate))
    fit.add({source: x, out: wanted}, rounded)
    before, after = (rounded[out] + rounded[source] @ w.T + bias - wanted for w in (weight, fit.solve()[0]))
    assert after.norm() < before.norm() / 10


@pytest.mark.parametrize("static", [False, True])
def test_every_tensor_is_made_on_the_weights_device(static, monkeypatch):
    monkeypatch.setattr(gptq, "_search", lambda device: gptq.search_grids)  # as on a GPU
    weight, x, heads = torch.randn(16, 64), correlated(100, 64), torch.eye(8).expand(2, 8, 8)
    arguments = (weight, x.T @ x, Scheme(group_size=32, symmetric=static, static_groups=static), heads)
    with torch.device("meta"):  # where a tensor that names no device goes, and then mixes with no other
        result = quantize_matrix(*arguments)
    assert torch.equal(result.codes, quantize_matrix(*arguments).codes)


@pytest.mark.parametrize("accumulate", [False, True])
def test_a_few_huge_tokens_do_not_decide_a_fit_whose_outputs_are_normed(accumulate):
    source, out = Buffer("x", 64), Buffer("out", 12)
    weight, x = torch.randn(12, 64), torch.randn(40, 20, 64)
    x[:, 0, 0] = 3000
    rounded = {source: x * (1 + torch.randn_like(x) / 50), out: torch.zeros(40, 20, 12)}
    norm = Normalize(out, out, Norm("rms", torch.ones(12), None, 1e-6))
    fit = LinearFit(Linear(source, out, (Projection(weight),), accumulate=accumulate), [norm])
    fit.add({source: x, out: x @ weight.T}, rounded)
    assert (fit.solve()[0] - weight).norm() < weight.norm() / 50
