"""Each matrix's measured effect, and the choice of types that follows from it."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from halfbyte.loaders.checkpoints.selection import open_native_checkpoint
from halfbyte.loaders.progress import silent
from halfbyte.modules.quantize import moments, sensitivity
from halfbyte.modules.quantize.allocation import least_loss
from halfbyte.modules.quantize.saved_work import SavedWork
from tests.tiny_models import VOCAB_SIZE, build_model

OPTIONS = st.lists(st.tuples(st.integers(1, 500), st.integers(0, 99)), min_size=1, max_size=4)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    slots=st.lists(OPTIONS, min_size=1, max_size=4),
    spare=st.integers(0, 900),
    unit=st.sampled_from([1, 10**7]),
)
def test_the_choice_fits_and_none_that_fits_is_better(slots, spare, unit):
    sizes, losses = (
        [[size * unit for size, _ in one] for one in slots],
        [[loss for _, loss in one] for one in slots],
    )
    room = sum(map(min, sizes)) + spare * unit + unit // 2

    def total(values, choices):
        return sum(own[choice] for own, choice in zip(values, choices, strict=True))

    found, every = least_loss(sizes, losses, room), itertools.product(*(range(len(one)) for one in slots))
    assert total(sizes, found) <= room
    assert total(losses, found) == min(total(losses, one) for one in every if total(sizes, one) <= room)


@pytest.mark.slow
@pytest.mark.usefixtures("seeded")
def test_an_effect_is_the_divergence_that_noise_causes_in_transformers(tmp_path, monkeypatch):
    folder, tokens = build_model(tmp_path / "model"), torch.randint(VOCAB_SIZE, (16, 32))
    for module in (moments, sensitivity):  # noise has no feedback
        monkeypatch.setattr(
            module, "left_by_feedback", lambda h, _: float(h.diagonal(dim1=-2, dim2=-1).sum())
        )
    work = SavedWork(tmp_path / "work", {})
    work.save_tokens(tokens)
    with torch.no_grad():
        sensitivity.Sensitivity(open_native_checkpoint(folder), tokens, torch.device("cpu"), True).measure(
            work, silent
        )
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
    exact, effects = model(tokens).logits.log_softmax(-1), work.measured().effects
    assert len(effects) == 2 * 7 + 2
    for name, effect in effects.items():
        weight = model.get_submodule(name).weight
        original = weight.clone()
        weight += torch.randn_like(weight) * weight.square().mean(1, keepdim=True).sqrt() / 30
        divergence = (exact.exp() * (exact - model(tokens).logits.log_softmax(-1))).sum(-1).mean()
        weight.copy_(original)
        assert effect / 30**2 == pytest.approx(float(divergence), rel=0.35), name
