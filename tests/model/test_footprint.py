"""The memory that is foreseen for a model's weights on each device, against what its program then holds."""

import numpy as np
import pytest

from halfbyte.kernels.cpu import CpuBackend
from halfbyte.kernels.cuda import CudaBackend
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.ggml_types import GGML_TYPES
from halfbyte.loaders.sources.hub.offers import estimated_memory
from halfbyte.modules.convert.inspection import inspect_model
from halfbyte.modules.engine.process.needs import PROCESS_BYTES, needs_of
from halfbyte.modules.model.load import build_runner
from halfbyte.modules.model.memory import Capacity
from halfbyte.modules.model.options import LoadOptions
from tests.gguf_writer import tiny_llama
from tests.kernels.cuda.conftest import counting_gpu  # noqa: F401
from tests.loaders.gptq_files import write_gptq
from tests.scale.steps import LIMITS, lazy_model, plan_of
from tests.tiny_models import build_model

WRITABLE = [one.name for one in GGML_TYPES.values() if one.name not in ("Q1_0", "Q2_0")]


@pytest.fixture(params=["cpu", "cuda"])
def backend(request):
    return CpuBackend(1) if request.param == "cpu" else CudaBackend(request.getfixturevalue("counting_gpu"))


@pytest.fixture
def with_driver(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").touch(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


def gguf_of(folder, name):
    """Its embeddings are tied, so that a step reads every weight, and fill whole tiles."""
    contents = tiny_llama(name, tied=True)
    table = contents.tensors["token_embd.weight"]
    table.data = np.resize(table.data, (384, table.data.shape[1]))
    return contents.write(folder / f"a-{name}.gguf")


def held_bytes(model, backend):
    return model.runner(backend, LIMITS).weight_bytes


@pytest.mark.parametrize("name", WRITABLE)
@pytest.mark.slow
def test_a_gguf_takes_what_was_foreseen(tmp_path, backend, name):
    model = lazy_model(gguf_of(tmp_path, name))
    foreseen, held = model.footprint(backend).total, held_bytes(model, backend)
    assert foreseen == held or (backend.name == "cuda" and name == "F32" and foreseen == 2 * held)


@pytest.mark.parametrize("bits", [2, 3])
@pytest.mark.parametrize("form", ["table", "zero-points", "gptq"])
@pytest.mark.slow
def test_narrow_codes_of_other_formats_take_about_what_was_foreseen(tmp_path, backend, form, bits):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 1}
    folder = build_model(tmp_path / "llama", **sizes)
    if form == "gptq":
        write_gptq(folder, folder / f"llama-{bits}bit.safetensors", bits, 128)
    model = lazy_model(folder, bits=bits, group_size=None if form == "table" else 128)
    footprint = model.footprint(backend)
    assert 1 <= (footprint.total - footprint.inputs) / held_bytes(model, backend) < 1.03


def test_a_q2_k_model_loads_in_the_memory_that_it_takes_and_no_less(tmp_path):
    path, cpu = gguf_of(tmp_path, "Q2_K"), CpuBackend(1)
    held = held_bytes(lazy_model(path), cpu)
    cpu.free_bytes = lambda: held
    assert build_runner(lazy_model(path), plan_of(path), cpu, Capacity(128, 64, 1)).weight_bytes == held
    cpu.free_bytes = lambda: held - 1
    with pytest.raises(LoadError, match="is free"):
        build_runner(lazy_model(path), plan_of(path), cpu, Capacity(128, 64, 1))


def test_inspect_counts_for_a_gpu_if_there_may_be_one(tmp_path, counting_gpu, with_driver, monkeypatch):  # noqa: F811
    path = gguf_of(tmp_path, "Q2_K")
    assert inspect_model(path).weights_bytes == held_bytes(lazy_model(path), CudaBackend(counting_gpu))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert inspect_model(path).weights_bytes == held_bytes(lazy_model(path), CpuBackend(1))


@pytest.mark.parametrize("name", ["Q2_K", "Q3_K", "IQ3_S", "TQ1_0", "TQ2_0"])
@pytest.mark.slow
def test_a_files_name_and_size_tell_about_what_it_takes(tmp_path, backend, with_driver, name):
    path = gguf_of(tmp_path, name)
    needs = needs_of(LoadOptions(model=str(path), model_dir=tmp_path, cpu_only=backend.name == "cpu"))
    weights = (needs.memory_bytes - PROCESS_BYTES) / 2  # half is for a context
    assert 1 <= weights / held_bytes(lazy_model(path), backend) < 1.25


def test_a_mix_that_may_have_grids_counts_as_widened_on_the_cpu_too():
    assert estimated_memory(1000, 2, True, "UD-Q2_K_XL") == estimated_memory(1000, 2, False, "Q2_K")
