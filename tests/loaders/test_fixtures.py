"""Checkpoints packed by the original quantizers, against logits from transformers."""

import json

import pytest
import torch
from safetensors.torch import load_file

from halfbyte.kernels.batch import Batch, Span
from halfbyte.kernels.weight import QuantizedWeight
from halfbyte.loaders.checkpoints.selection import open_native_checkpoint
from tests.shared import shared_path
from tests.tiny_models import load, logit_error, logits_of

CHECKPOINTS = shared_path("checkpoints")
MANIFEST = json.loads((CHECKPOINTS / "manifest.json").read_text())
CASES = {case["case"]: case for case in MANIFEST}


def expected_of(case):
    return load_file(CHECKPOINTS / "expected" / f"{case}.safetensors")


@pytest.mark.parametrize(("kernels", "tolerance"), [("reference", 2e-3), ("cpu", 4e-2)])
@pytest.mark.parametrize("case", CASES)
def test_loads_with_no_flags_and_matches_transformers(case, kernels, tolerance):
    tokenizer = str(CHECKPOINTS / CASES[case]["source"]) if CASES[case]["kind"] == "ft-pair" else None
    model, expected = load(CHECKPOINTS / case, kernels, tokenizer=tokenizer), expected_of(case)
    tokens, logits = expected["input_ids"][0].tolist(), expected["logits"][0]
    assert logit_error(logits_of(model, tokens), logits) < tolerance

    model.runner.forward(Batch.of([Span(tokens[:-1], 0, [0])]))
    step = model.runner.forward(Batch.of([Span(tokens[-1:], len(tokens) - 1, [0])]))
    assert logit_error(torch.cat([logits[:-1], step]), logits) < tolerance

    info, stated = model.info, CASES[case]
    assert (info.bits, info.group_size) == (stated["bits"], stated["group_size"])
    assert info.family == stated["family"].replace("_", "")
    assert info.format == stated["format"].removesuffix("-no-g_idx")
    text = "Hello, 遐 world"
    assert model.tokenizer.decode(model.tokenizer.encode(text), skip_special=True) == text


@pytest.mark.parametrize("case", [name for name, case in CASES.items() if case["bits"] < 16])
def test_weights_stay_packed_and_decode_to_the_originals(case):
    checkpoint, expected = open_native_checkpoint(CHECKPOINTS / case), expected_of(case)
    weights = {linear.name: checkpoint.projection(linear).weight for linear in checkpoint.linears}
    packed = {name: weight for name, weight in weights.items() if isinstance(weight, QuantizedWeight)}
    assert len(packed) >= len(checkpoint.block_linears()) - 1
    (name,) = (key.removesuffix(".weight") for key in expected if key.endswith(".weight"))
    original = expected[f"{name}.weight"].float()
    torch.testing.assert_close(packed[name].dequantize(), original, rtol=1e-3, atol=1e-6)
