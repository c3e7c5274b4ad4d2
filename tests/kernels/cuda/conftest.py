"""With HALFBYTE_TEST_DEVICE=cuda, the tests that use `gpu` or `plain_gpu` run on that card."""

import os
from dataclasses import replace

import pytest

from halfbyte.kernels import gpu_memory
from halfbyte.kernels.cuda import matrices
from halfbyte.kernels.cuda.gpu import Gpu, open_gpu
from halfbyte.kernels.cuda.variants import variants_for
from halfbyte.modules.model import load as load_module
from tests.kernels.cuda.counting import CountingGpu
from tests.kernels.cuda.emulator import H100, TURING, Compiler, EmulatedGpu
from tests.tiny_models import load

DEVICE = os.environ.get("HALFBYTE_TEST_DEVICE")


@pytest.fixture(scope="session")
def compiler(request, tmp_path_factory):
    """The slow tests launch every variant. The quick ones launch a few, which are built when needed."""
    compiler = Compiler(tmp_path_factory.mktemp("emulation"))
    if any(item.get_closest_marker("slow") for item in request.session.items):
        compiler.build_ahead(variants_for(H100.capability) + variants_for(TURING.capability))
    return compiler


@pytest.fixture
def gpu(request):
    return open_gpu(DEVICE) if DEVICE else EmulatedGpu(request.getfixturevalue("compiler"))


@pytest.fixture
def plain_gpu(request):
    """It takes the sm_75 path. Emulated, it also runs threads and blocks in reverse."""
    if not DEVICE:
        return EmulatedGpu(request.getfixturevalue("compiler"), TURING, reverse=True)
    gpu = open_gpu(DEVICE)
    return Gpu(gpu.device, replace(gpu.card, capability=TURING.capability))


@pytest.fixture(params=["gpu", "plain_gpu"])
def any_gpu(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def counting_gpu(monkeypatch):
    monkeypatch.setattr(gpu_memory, "free_gpu_bytes", lambda device: 80 << 30)
    monkeypatch.setattr(matrices, "UNPACKED_BYTES", 1 << 32)  # fewer pieces are quicker, and none is kept
    return CountingGpu()


@pytest.fixture
def load_on(monkeypatch):
    def load_with(backend, folder, **options):
        monkeypatch.setattr(load_module, "choose_backend", lambda *choice: backend)
        return load(folder, **options)

    return load_with
