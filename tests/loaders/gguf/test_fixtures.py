"""Files written by llama.cpp's converter and quantizer, against logits from transformers."""

import pytest
import torch
from safetensors import safe_open

from halfbyte.kernels.batch import Batch, Span, pages_for
from halfbyte.loaders.sources.gguf_source import GgufSource
from tests.loaders.gguf.fixtures import CASES, CONTEXT, EXACT, ROUNDED_ACTIVATIONS, RUNNING
from tests.tiny_models import load, logits_of

QUICK = ("llama-split-Q4_K_M", "llama3-rope-Q8_0")


@pytest.mark.parametrize(("kernels", "limits"), [("reference", EXACT), ("cpu", ROUNDED_ACTIVATIONS)])
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in RUNNING]
)
def test_logits_and_token_ids(name, kernels, limits):
    case = CASES[name]
    model, tokens = (
        load(case.path, kernels, context_size=CONTEXT, threads=1),
        case.expected["input_ids"].tolist(),
    )
    prompt = logits_of(model, tokens[:-1])
    step = model.runner.forward(Batch.of([Span(tokens[-1:], len(tokens) - 1, range(pages_for(len(tokens))))]))
    case.check(torch.cat([prompt, step]), limits)
    assert (step[0] - case.expected["logits"][-1]).abs().max() < limits[0] * prompt.abs().max()

    with safe_open(case.expected_path, "pt") as file:
        assert model.tokenizer.encode(file.metadata()["text"]) == case.expected["text_ids"].tolist()
    assert model.info.format == "gguf"


@pytest.mark.parametrize("name", [name for name in CASES if name not in RUNNING])
def test_token_ids_of_the_other_families(name):
    case = CASES[name]
    with safe_open(case.expected_path, "pt") as file:
        ids = GgufSource(case.path).tokenizer().encode(file.metadata()["text"])
    assert ids == case.expected["text_ids"].tolist()
