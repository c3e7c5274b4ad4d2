"""The CUDA kernels on each family, as a folder and as a GGUF. The files lie outside the repository."""

import json

import pytest
import torch

from halfbyte.kernels.batch import Batch, Span
from halfbyte.kernels.cuda import CudaBackend
from halfbyte.modules.model.device_runner import DeviceRunner
from tests.loaders.gguf.fixtures import CONTEXT, ROUNDED_ACTIVATIONS, Case
from tests.shared import shared_path

FOLDER = shared_path("families")
CASES = {case["case"]: case for case in json.loads((FOLDER / "manifest.json").read_text())}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_prompt_and_replayed_steps_match_transformers(load_on, gpu, name):
    listed = CASES[name]
    expected = FOLDER / "expected" / f"{listed['expected']}.safetensors"
    case = Case(FOLDER / listed["path"], expected, "", listed["family"])
    runner = load_on(CudaBackend(gpu), case.path, context_size=CONTEXT).runner
    assert isinstance(runner, DeviceRunner)
    tokens = case.expected["input_ids"].tolist()
    spans = [
        Span(tokens[first:end], first, range(3), end - first) for first, end in ((0, 94), (94, 95), (95, 96))
    ]
    logits = [runner.forward(Batch.of([span])).to("cpu", copy=True) for span in spans]
    case.check(torch.cat(logits), ROUNDED_ACTIVATIONS)
