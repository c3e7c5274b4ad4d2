"""Each family as a folder that transformers wrote and as a GGUF that llama.cpp's converter wrote."""

import json
import logging

import pytest
from safetensors.torch import load_file

from tests.loaders.gguf.fixtures import CONTEXT, EXACT, ROUNDED_ACTIVATIONS
from tests.shared import shared_path
from tests.tiny_models import load, logits_of

FOLDER = shared_path("families")
CASES = {case["case"]: case for case in json.loads((FOLDER / "manifest.json").read_text())}
LIMITS = {"reference": EXACT, "cpu": ROUNDED_ACTIVATIONS}


@pytest.mark.parametrize("kernels", [pytest.param("reference", marks=pytest.mark.slow), "cpu"])
@pytest.mark.parametrize("name", CASES)
def test_logits_are_the_expected_ones_and_nothing_is_warned_of(name, kernels, caplog):
    case, (worst, typical) = CASES[name], LIMITS[kernels]
    expected = load_file(FOLDER / "expected" / f"{case['expected']}.safetensors")
    with caplog.at_level(logging.INFO):
        model = load(FOLDER / case["path"], kernels, context_size=CONTEXT)
    logits = logits_of(model, expected["input_ids"].tolist())
    errors = (logits - expected["logits"]) / expected["logits"].abs().max()
    assert errors.abs().max() < worst
    assert errors.square().mean().sqrt() < typical
    assert "through transformers" not in caplog.text
    assert [record.message for record in caplog.records if record.levelno >= logging.WARNING] == []
