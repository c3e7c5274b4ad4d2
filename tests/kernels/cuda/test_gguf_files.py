"""The CUDA kernels on GGUFs that llama.cpp's tools wrote. They lie outside the repository."""

import pytest

from halfbyte.kernels.cuda import CudaBackend
from tests.loaders.gguf.fixtures import CASES, CONTEXT, ROUNDED_ACTIVATIONS, RUNNING
from tests.tiny_models import logits_of


@pytest.mark.slow
@pytest.mark.parametrize("name", RUNNING)
def test_logits_match_transformers(load_on, gpu, name):
    case = CASES[name]
    model = load_on(CudaBackend(gpu), case.path, context_size=CONTEXT)
    case.check(logits_of(model, case.expected["input_ids"].tolist()), ROUNDED_ACTIVATIONS)
