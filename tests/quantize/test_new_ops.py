"""The quantizer's forms of the recurrent ops and of experts, against the reference backend's arithmetic."""

import pytest
import torch

from halfbyte.kernels.ops import Buffer, Convolve, DeltaRule, Expert, Experts, Norm, Projection, Routing
from halfbyte.kernels.reference import functions, recurrent
from halfbyte.loaders.rtn import round_to_nearest
from halfbyte.modules.quantize.experts import quantize_experts
from halfbyte.modules.quantize.recurrent import convolve, delta_rule
from halfbyte.modules.quantize.rounding.grids import GptqGrid
from halfbyte.modules.quantize.settings import Scheme

WIDTH, INNER, COUNT = 64, 32, 4
HIDDEN, LOGITS = Buffer("hidden", WIDTH), Buffer("logits", COUNT)
pytestmark = pytest.mark.usefixtures("seeded")


def token_by_token(step, op, *inputs):
    state, outputs = torch.zeros(len(inputs[0]), *recurrent.state_shape(op)), []
    for token in zip(*(one.unbind(1) for one in inputs), strict=True):
        output, state = step(*token, state, op)
        outputs.append(output)
    return torch.stack(outputs, 1)


@pytest.mark.parametrize("tokens", [1, 2, 9])
def test_a_window_is_convolved_as_its_tokens_are(tokens):
    op = Convolve(Buffer("x", 8), Buffer("out", 6), torch.randn(6, 4), torch.randn(6), "silu")
    x = torch.randn(2, tokens, 8)
    torch.testing.assert_close(convolve(x, op), token_by_token(recurrent.convolve, op, x))


@pytest.mark.parametrize(("tokens", "cycled"), [(1, False), (64, True), (150, False), (150, True)])
def test_the_delta_rule_in_chunks_is_the_rule_by_tokens(tokens, cycled):
    buffers = Buffer("qkv", 2 * 2 * 8 + 24), Buffer("gates", 40), Buffer("out", 24)
    decay = torch.tensor([-0.001, -0.1, -2, -500])  # from a long memory to none
    op = DeltaRule(
        *buffers, 2, 4, 8, 6, decay, torch.randn(4), Norm("rms", torch.randn(6), None, 1e-6), cycled
    )
    qkv, gates = torch.randn(2, tokens, 56), torch.randn(2, tokens, 40)
    expected = token_by_token(recurrent.delta_rule, op, qkv, gates)
    torch.testing.assert_close(delta_rule(qkv, gates, op), expected, atol=2e-4, rtol=1e-3)


def as_expert(matrices):
    return Expert(*map(Projection, matrices))


@pytest.mark.parametrize("static", [False, True])
def test_every_expert_beats_rounding_to_nearest_however_seldom_it_is_chosen(static):
    scheme = Scheme(group_size=32, symmetric=False, static_groups=static)
    mixing = torch.randn(WIDTH, WIDTH) * torch.logspace(0, -1.5, WIDTH)[:, None] / 3
    x, unseen = torch.randn(2, 2, 600, WIDTH) @ mixing
    logits = torch.randn(2, 600, COUNT) - torch.tensor([0, 0, 50, 99])
    logits[0, :2, 2] = 0.5  # so the third expert gets two rows, and the fourth none
    shapes = [(INNER, WIDTH), (INNER, WIDTH), (WIDTH, INNER)]
    experts = tuple(as_expert(torch.randn(shape).half() / 6 for shape in shapes) for _ in range(COUNT))
    op = Experts(HIDDEN, LOGITS, HIDDEN, experts, Routing(2), accumulate=True)
    exact, rounded = ([{HIDDEN: x[[i]], LOGITS: logits[[i]]} for i in range(2)] for _ in range(2))

    found = quantize_experts(op, exact, rounded, [GptqGrid(scheme)] * 3, torch.device("cpu"), lambda _: None)

    def outputs(expert):
        return functions.project(functions.expand(unseen, expert, op), expert.down)

    ours = tuple(map(as_expert, found))
    for original, new in zip(experts, ours, strict=True):
        nearest = as_expert(round_to_nearest(part.weight, 4, 32) for part in original)
        errors = [(outputs(one) - outputs(original)).norm() for one in (new, nearest)]
        assert errors[0] < errors[1]
    assert all(torch.equal(up.input_groups(), found[0][0].input_groups()) for _, up, _ in found)
    for states, own in ((exact, experts), (rounded, ours)):
        expected = x + functions.mix_experts(x, logits, Experts(HIDDEN, LOGITS, HIDDEN, own, op.routing))
        torch.testing.assert_close(torch.cat([state[HIDDEN] for state in states]), expected)


def test_a_few_huge_outputs_do_not_spoil_an_experts_other_rows():
    x = torch.randn(1, 800, WIDTH)
    x[..., 0], x[0, :40, 0] = 0, 8  # it wakes one neuron, as a first token does in Granite
    gate, up, down = (
        torch.randn(INNER, WIDTH) / 8,
        torch.randn(INNER, WIDTH) / 8,
        torch.randn(WIDTH, INNER) / 8,
    )
    gate[0, 0] = up[0, 0] = 25
    logits = Buffer("logits", 1)
    op = Experts(HIDDEN, logits, HIDDEN, (as_expert([gate, up, down]),), Routing(1), accumulate=True)
    exact, rounded = (
        [{HIDDEN: one, logits: torch.zeros(1, 800, 1)}] for one in (x, x + torch.randn_like(x) / 100)
    )
    grids = [GptqGrid(Scheme(bits=8, group_size=32))] * 3
    ((_, _, ours),) = quantize_experts(op, exact, rounded, grids, torch.device("cpu"), lambda _: None)
    assert (ours.dequantize() - down).norm() < down.norm() / 10
