"""A long context on an emulated card."""

from dataclasses import replace

import pytest
import torch

from halfbyte.kernels import kv_growth, rotary_tables
from halfbyte.kernels.backend import Limits
from halfbyte.kernels.batch import Batch, Span
from halfbyte.kernels.cuda import CudaBackend
from halfbyte.kernels.cuda.step import Step
from halfbyte.kernels.reference import ReferenceBackend
from halfbyte.loaders.random_weights import shape_spec
from halfbyte.modules.model.context import plan_capacity
from halfbyte.modules.model.load import build_runner
from tests.kernels.cuda.counting import CountingGpu, held_bytes, hollow_runner
from tests.scale.steps import LIMITS, TOKENS, lazy_model, plan_of
from tests.tiny_models import build_model, logit_error


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "kernels"), [("llama", "cuda"), ("llama", "reference"), ("falcon", "reference")]
)
def test_pages_and_rotary_tables_that_come_late_change_no_result(tmp_path, gpu, monkeypatch, family, kernels):
    """The pages grow twice, between decode steps that a card replays."""
    sizes = {"hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = lazy_model(build_model(tmp_path / family, family, **sizes), bits=4, exact_head=True)
    assert model.divisible == (family == "llama")
    steps = [Span(TOKENS[:30], 0, [0])]
    steps += [Span([TOKENS[at]], at, [0, 1][: at // 32 + 1]) for at in range(30, 34)]
    steps += [Span(TOKENS[34:64], 34, [0, 1]), Span([7], 64, [0, 1, 5]), Span([8], 65, [0, 1, 5])]

    def logits():
        runner = model.runner(CudaBackend(gpu) if kernels == "cuda" else ReferenceBackend(), LIMITS)
        return torch.cat([runner.forward(Batch.of([span])).clone() for span in steps])

    expected = logits()
    monkeypatch.setattr(rotary_tables, "BLOCK_POSITIONS", 4)
    monkeypatch.setattr(kv_growth, "GROWTH_PAGES", 1)
    assert logit_error(logits(), expected) < 1e-5


@pytest.mark.slow
def test_a_card_holds_the_pages_that_have_been_used():
    spec = shape_spec("llama-7b")
    spec = replace(spec, layers=spec.layers[:2])
    runner = hollow_runner(CountingGpu(), spec, Limits(64, 131072, 4096))
    loaded = held_bytes()
    runner.forward(Batch.of([Span([0], 0, range(256))]))
    assert held_bytes() == loaded
    runner.forward(Batch.of([Span([0], 0, range(513))]))
    assert held_bytes() - loaded == 16384 * spec.kv_bytes_per_token


def test_page_tables_stay_small_for_a_million_positions(gpu):
    step = Step(gpu, Limits(2048, 1 << 20, 1 << 15, 128), [False], False, 0)
    assert step.page_tables.nbytes == 16 << 20
    longest = Span([0], (1 << 20) - 1, range(1 << 15))
    step.load(Batch.of([longest, *[Span([0], 0, [0])] * 127]))
    with pytest.raises(ValueError, match="too many sequences"):
        step.load(Batch.of([longest, *[Span([0], 0, [0], 0)] * 128]))


def test_a_long_default_context_pushes_no_layer_off_the_card(tmp_path, gpu, monkeypatch):
    folder = build_model(tmp_path / "llama", max_position_embeddings=1 << 20)
    model, card = lazy_model(folder, bits=4), CudaBackend(gpu)
    card.free_bytes = lambda: model.footprint(card).total + 10000 * model.spec.kv_bytes_per_token
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    runner = build_runner(
        model, plan_of(folder, threads=1), card, plan_capacity(model.spec, None, None, 64, 16)
    )
    assert (runner.kernels, runner.limits.max_positions) == (card.description, 8192)
    assert [memory.on_gpu for memory in runner.limits.memories] == [True]
