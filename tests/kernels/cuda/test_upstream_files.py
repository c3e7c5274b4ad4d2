"""The CUDA kernels on files that other programs wrote. They lie outside the repository."""

import pytest
import torch
from safetensors.torch import load_file

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.batch import Batch
from halfbyte.kernels.cuda import CudaBackend
from halfbyte.kernels.weight import QuantizedWeight
from tests.kernels.cases import linear_op
from tests.kernels.cuda.test_layout import as_tiles
from tests.shared import shared_path
from tests.tiny_models import logit_error, logits_of


@pytest.mark.parametrize("case", ["llama-actorder", "llama-dynamic", "llama-autogptq-b2", "opt-legacy"])
def test_the_original_quantizers_files_match_transformers(load_on, gpu, case):
    folder = shared_path("checkpoints")
    expected = load_file(folder / "expected" / f"{case}.safetensors")
    model = load_on(CudaBackend(gpu), folder / case, exact_head=True)
    assert (
        logit_error(logits_of(model, expected["input_ids"][0].tolist()).cpu(), expected["logits"][0]) < 4e-3
    )


def test_the_kernel_reads_words_that_marlin_itself_packed(gpu):
    folder = shared_path("checkpoints")
    expected = load_file(folder / "expected/llama-marlin-channel.safetensors")
    [name] = (key.removesuffix(".weight") for key in expected if key.endswith(".weight"))
    original = expected[f"{name}.weight"].float().T
    words = load_file(next((folder / "llama-marlin-channel").glob("*.safetensors")))[f"{name}.B"]

    inputs, outputs = original.shape
    ones = torch.ones(1, outputs)
    op = linear_op(QuantizedWeight.from_codes(torch.zeros(inputs, outputs), ones, 8 * ones, 4, inputs))
    program = CudaBackend(gpu, inputs).compile([op], Limits(inputs, 0, 0))
    program.products[0].matrix.codes.copy_(as_tiles(words))
    program.buffer(op.x).copy_(torch.eye(inputs))
    program.run(Batch.of_rows(inputs))
    steps = program.buffer(op.out).cpu()
    scales = original.abs().amax(0) / steps.abs().amax(0)
    torch.testing.assert_close(steps * scales, original, rtol=2e-3, atol=1e-6)
