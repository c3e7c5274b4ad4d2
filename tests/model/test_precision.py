"""Trained models carry large constants that change nothing, and that few bits must not be spent on."""

import torch
from safetensors.torch import load_file

from halfbyte.kernels.batch import Batch, Span
from tests.tiny_models import build_model, edit_tensors, load, logit_error, logits_of

TOKENS = list(range(3, 43))


def test_a_huge_key_bias_costs_no_precision(tmp_path):
    folder = build_model(tmp_path / "tiny", "opt")
    expected = logits_of(load(folder), TOKENS)
    name = "model.decoder.layers.0.self_attn.k_proj.bias"
    edit_tensors(folder / "model.safetensors", {name: torch.full((128,), 5000.0).half()})
    assert logit_error(logits_of(load(folder, "cpu"), TOKENS), expected) < 2e-3


def test_what_a_heads_rows_share_costs_no_precision_and_stays_in_the_logits(tmp_path):
    folder = build_model(tmp_path / "tiny")

    def head_error():
        rounded = logits_of(load(folder, "cpu", bits=4), TOKENS)
        return (rounded - logits_of(load(folder, "cpu", bits=4, exact_head=True), TOKENS)).norm()

    plain = head_error()
    head = load_file(folder / "model.safetensors")["lm_head.weight"]
    edit_tensors(folder / "model.safetensors", {"lm_head.weight": head + torch.linspace(-9, 9, 128).half()})
    assert 0 < head_error() < 1.25 * plain


def test_logits_are_bit_identical_token_by_token_and_at_once(tmp_path):
    folder = build_model(tmp_path / "tiny", "qwen3")
    decoder = load(folder, "cpu", bits=4, threads=1).runner
    steps = [decoder.forward(Batch.of([Span([t], i, [5, 2])])).clone() for i, t in enumerate(TOKENS)]
    assert torch.equal(torch.cat(steps), logits_of(load(folder, "cpu", bits=4, threads=3), TOKENS))
