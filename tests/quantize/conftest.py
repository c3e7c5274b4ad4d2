import random

import pytest
import torch
from safetensors import deserialize

from halfbyte.modules.cli.main import main
from halfbyte.modules.quantize.layer_matrices import Form
from halfbyte.modules.quantize.rounding.grids import GptqGrid
from halfbyte.modules.quantize.settings import Scheme
from tests.tiny_models import CHATML, CORPUS, build_model

SMALL = ("--window", 32, "--windows", 8, "--threads", 1)


def quantize(model, out, *flags):
    """The command's exit status, with little calibration unless the flags say otherwise."""
    return main(["quantize", *map(str, [model, "--out", out, *SMALL, *flags])])


def contents(folder):
    """Comparable between runs, which a safetensors header's order is not."""
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    tensors = dict(deserialize(files.pop("model.safetensors")))
    return files | tensors


def usual_forms(checkpoint):
    return {linear.name: Form(GptqGrid(Scheme())) for linear in checkpoint.block_linears()}


def correlated(tokens, inputs):
    return torch.randn(tokens, 16) @ torch.randn(16, inputs) + torch.randn(tokens, inputs) * torch.rand(
        inputs
    )


@pytest.fixture
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return build_model(tmp_path_factory.mktemp("float") / "llama", chat_template=CHATML)


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(" ".join(random.Random(0).choices(" ".join(CORPUS).split(), k=3000)))
    return path
