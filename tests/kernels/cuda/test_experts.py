from collections import Counter
from dataclasses import replace

import pytest
import torch

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.batch import Batch, Span
from halfbyte.kernels.cuda import CudaBackend, experts, matrices
from halfbyte.kernels.cuda.stacks import stacks_of
from halfbyte.kernels.errors import BackendError
from halfbyte.kernels.ops import Buffer, Expert, Experts, KeepOutputRows, Projection, Routing
from halfbyte.kernels.reference import ReferenceBackend
from halfbyte.kernels.reference.on_gpu import GpuReferenceBackend
from tests.kernels.cases import random_norm, random_weight
from tests.kernels.cuda.counting import held_bytes, hollow_table_weight, hollow_weight
from tests.kernels.table_weights import random_table_weight

ROUNDING = 3e-3  # of two linears in a row


def weight_of(form, outputs, inputs):
    """A form is a GGUF type, or the layout that `random_weight` takes."""
    if isinstance(form, str):
        return random_table_weight(form, outputs, inputs)
    return random_weight(outputs, inputs, *form)


def experts_op(forms=((4,),) * 3, count=4, width=64, inner=32, routing=None, bias=False, **options):
    """`forms` are those of gate, up and down, or a function from an expert's number to them."""

    def expert(index):
        shapes = (inner, width), (inner, width), (width, inner)
        own = zip(forms(index) if callable(forms) else forms, shapes, strict=True)
        return Expert(
            *(
                Projection(weight_of(form, *shape), torch.randn(shape[0]) if bias else None)
                for form, shape in own
            )
        )

    buffers = Buffer("x", width), Buffer("logits", count), Buffer("out", width)
    return Experts(*buffers, tuple(map(expert, range(count))), routing or Routing(2), **options)


def with_weights(op, change):
    """`change` takes an expert's number and a weight."""
    changed = (
        Expert(*(replace(part, weight=change(index, part.weight)) for part in expert))
        for index, expert in enumerate(op.experts)
    )
    return replace(op, experts=tuple(changed))


def run(program, op, x, logits):
    program.buffer(op.out).fill_(1)
    program.buffer(op.x)[: len(x)], program.buffer(op.logits)[: len(x)] = x, logits
    program.run(Batch.of_rows(len(x)))
    return program.buffer(op.out)[: len(x)].to("cpu", copy=True)


def check(gpu, op, *steps):
    """A step is a count of rows, or x and the logits. Each row must match the reference on its own scale."""
    steps = [
        (torch.randn(step, op.x.width), torch.randn(step, op.logits.width)) if isinstance(step, int) else step
        for step in steps
    ]
    limits = Limits(max(len(x) for x, _ in steps), 0, 0)
    programs = [backend.compile([op], limits) for backend in (CudaBackend(gpu), ReferenceBackend())]
    for step in steps:
        actual, expected = (run(program, op, *step) for program in programs)
        assert ((actual - expected).abs().amax(1) <= ROUNDING * expected.abs().amax(1)).all()
    return programs[0]


@pytest.mark.parametrize(
    ("forms", "width", "inner"),
    [
        ([(4, 128)] * 3, 640, 130),
        ([(3, 24), (3, 24), (8, 16, True)], 75, 45),
        ([(4, 32, True), (2, 64, True), (16,)], 131, 70),
        ([(16,)] * 3, 515, 3),
        (["Q4_K", "Q4_K", "Q6_K"], 512, 96),
        (["MXFP4", "Q5_K", "Q8_0"], 160, 288),
    ],
)
@pytest.mark.slow
def test_every_form_in_small_and_large_blocks(any_gpu, forms, width, inner):
    op = experts_op(forms, 3, width, inner, bias=True, norm=random_norm("layer", width), accumulate=True)
    check(any_gpu, op, 1, 13)


@pytest.mark.slow
def test_experts_of_one_layer_may_differ_in_form(gpu):
    forms = ["Q4_K", (4, 32), (4, 16), (16,), "NVFP4", (4, 32, True), (8,)]
    op = experts_op(
        lambda index: [forms[(index + role // 2) % 7] for role in range(3)], 8, routing=Routing(7)
    )
    check(gpu, op, 2)


@pytest.mark.parametrize("form", ["NVFP4", (4, 16, True), (16,)])
@pytest.mark.slow
def test_experts_are_repacked_in_pieces_into_one_stack_for_each_product(gpu, monkeypatch, form):
    """Each has its own gain or its own act-order."""
    monkeypatch.setattr(matrices, "UNPACKED_BYTES", 2 * 128 * 128)

    def own(index, weight):
        if isinstance(weight, torch.Tensor):
            return weight.bfloat16() * 300**index
        if weight.table:
            return replace(weight, gain=weight.gain * (index + 1))
        return replace(weight, group_index=(torch.arange(weight.in_features) // 16).roll(index + 1))

    program = check(gpu, with_weights(experts_op([form] * 3, 5), own), 8)
    assert len(program.experts[0].stacks) == 2


@pytest.mark.parametrize(
    ("count", "routing"),
    [
        (1, Routing(1)),
        (7, Routing(3, normalize=False, expert_scales=torch.linspace(0.5, 2, 7))),
        (9, Routing(3, "sigmoid", True, 2.5, torch.linspace(-0.3, 0.3, 9), groups=3, chosen_groups=2)),
        (40, Routing(2, "sigmoid", False, bias=torch.linspace(-2, -1, 40), groups=10, chosen_groups=1)),
    ],
)
def test_each_way_to_route_with_ties_and_extreme_logits(gpu, count, routing):
    logits = torch.randn(5, count)
    logits[0], logits[1], logits[2] = (
        0,
        logits[1].round(),
        logits[2] * 30 + 200 * (routing.scoring == "softmax"),
    )
    check(gpu, experts_op(count=count, width=8, inner=8, routing=routing), (torch.randn(5, 8), logits))


@pytest.mark.parametrize("options", [{"limit": 0.7}, {"activation": "gelu_tanh"}])
def test_activations(gpu, options):
    check(gpu, experts_op(bias=True, **options), 4)


def test_rows_and_activations_far_outside_float16(gpu):
    x = torch.randn(4, 64) * torch.tensor([1e-9, 1, 1e5, 1e12])[:, None]
    check(gpu, experts_op(), (x, torch.randn(4, 4)))


def test_a_nan_stays_in_its_row(gpu):
    op, x, logits = experts_op(limit=7.0), torch.randn(3, 64), torch.randn(3, 4)
    x[0, 5] = logits[2, 3] = torch.nan
    result = run(CudaBackend(gpu).compile([op], Limits(3, 0, 0)), op, x, logits)
    assert result.isnan().sum(1).tolist() == [64, 0, 64]


def test_a_replayed_step_follows_its_routing_and_its_padding_chooses_nothing(gpu):
    op = experts_op(count=6)
    program = check(gpu, op, 4, 3, 4, 3)
    assert (program.experts[0]._dispatch.experts >= 0).tolist() == [True] * 6 + [False] * 2


def test_only_the_chosen_experts_are_read(gpu, monkeypatch):
    """The kernels are given the first two experts alone, and the emulation faults on any access past them."""

    def first_two(*arguments):
        for stack in stacks_of(*arguments):
            codes, groups, spans = stack.arguments
            yield replace(stack, arguments=(codes[: 2 * stack.tiles], groups[: 2 * stack.tiles], spans))

    monkeypatch.setattr(experts, "stacks_of", first_two)
    check(gpu, experts_op(), (torch.randn(3, 64), torch.rand(3, 4) + torch.tensor([1, 1, 0, 0])))


@pytest.mark.slow
def test_a_long_prompt_is_taken_in_passes_and_in_place(any_gpu, monkeypatch):
    monkeypatch.setattr(experts, "PASS_BYTES", 70 * 2048)
    op = experts_op(count=3, routing=Routing(2, bias=torch.tensor([0, 0, 9.0])), accumulate=True)
    assert check(any_gpu, replace(op, out=op.x), 135).experts[0]._pass_rows == 68


def test_after_the_output_rows_are_kept_only_those_are_routed(gpu):
    op, x, logits = experts_op(), torch.randn(70, 64), torch.randn(70, 4)
    program = CudaBackend(gpu).compile([KeepOutputRows((op.x, op.logits)), op], Limits(70, 0, 0, 2))
    program.buffer(op.x).copy_(x), program.buffer(op.logits).copy_(logits)
    program.run(Batch.of([Span([0] * 70, 0, [], 2)]))
    actual = program.buffer(op.out)[:2].to("cpu", copy=True)
    assert torch.equal(actual, run(CudaBackend(gpu).compile([op], Limits(2, 0, 0)), op, x[-2:], logits[-2:]))


def test_too_many_experts_are_refused(gpu):
    op = experts_op(count=1, routing=Routing(1))
    op = replace(op, logits=Buffer("logits", 2049), experts=op.experts * 2049)
    with pytest.raises(BackendError, match=r"up to 2048 experts in a layer, not 2049.*--kernels reference"):
        CudaBackend(gpu).compile([op], Limits(1, 0, 0))


@pytest.mark.slow
def test_plain_torch_on_the_card_takes_experts(gpu):
    op, x, logits = experts_op(bias=True), torch.randn(3, 64), torch.randn(3, 4)
    backends = GpuReferenceBackend(gpu.device), ReferenceBackend()
    torch.testing.assert_close(*(run(one.compile([op], Limits(3, 0, 0)), op, x, logits) for one in backends))


@pytest.mark.parametrize(
    ("count", "chosen", "width", "inner", "make", "most_growth"),
    [
        (512, 10, 2048, 512, lambda *shape: hollow_table_weight("Q4_K", *shape), 1.03),
        (8, 2, 4096, 14336, lambda *shape: hollow_weight(*shape, act_order=True), 1.001),
    ],
    ids=["Qwen3-Next", "Mixtral"],
)
@pytest.mark.slow
def test_a_real_layers_launches_and_memory(counting_gpu, count, chosen, width, inner, make, most_growth):
    up, down = Projection(make(inner, width)), Projection(make(width, inner))
    x, logits, file_bytes = (
        Buffer("x", width),
        Buffer("logits", count),
        2 * up.weight.nbytes + down.weight.nbytes,
    )
    op, before = Experts(x, logits, x, (Expert(up, up, down),) * count, Routing(chosen)), held_bytes()
    program = CudaBackend(counting_gpu).compile([op], Limits(2048, 0, 0))
    assert 1 <= program.weight_bytes / (chosen * file_bytes) < most_growth
    others = held_bytes() - before - program.weight_bytes * count // chosen - program.buffer(x).nbytes
    assert 0 < others < 1.05 * experts.PASS_BYTES

    product, reorders = ("expert_table_product", 0) if up.weight.table else ("expert_product", 2)
    for rows in (1, 64):
        counting_gpu.launches.clear()
        program.run(Batch.of_rows(rows))
        assert Counter(counting_gpu.launches) == Counter(
            {"route": 1, "prepare": 1, "reorder": reorders, product: 2, "expand": 1, "combine": 1}
        )
