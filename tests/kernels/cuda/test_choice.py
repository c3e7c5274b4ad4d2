"""Self-checks, fallbacks, the choice of path, and running out of memory."""

import logging

import pytest
import torch

from halfbyte.kernels import check_cases, choice, gpu_memory, self_check
from halfbyte.kernels.backend import Limits
from halfbyte.kernels.batch import Batch
from halfbyte.kernels.cuda import CudaBackend, backend
from halfbyte.kernels.cuda.variants import variants_for
from halfbyte.kernels.errors import BackendError
from halfbyte.kernels.reference.on_gpu import GpuReferenceBackend
from tests.kernels.cases import linear_op, random_weight
from tests.kernels.cuda.emulator import H100, TURING, EmulatedGpu
from tests.kernels.test_cpu_attention import attention_op

pytestmark = pytest.mark.slow


@pytest.fixture
def install(monkeypatch):
    """Makes a Gpu, or an error, what the machine has. Torch's own kernels run on the CPU."""

    def with_gpu(gpu):
        def open_gpu(device):
            if isinstance(gpu, Exception):
                raise gpu
            return gpu

        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(choice, "require_gpu", lambda: None)
        monkeypatch.setattr(backend, "open_gpu", open_gpu)
        monkeypatch.setattr(choice, "GpuReferenceBackend", lambda device: GpuReferenceBackend("cpu"))

    return with_gpu


@pytest.mark.parametrize("card", [H100, TURING])
def test_auto_takes_cuda_after_checking_every_kernel(compiler, install, card):
    install(gpu := EmulatedGpu(compiler, card))
    assert choice.choose_backend("auto").name == "cuda"
    assert {launch.variant for launch in gpu.launches} == set(variants_for(card.capability))
    kernels = {
        "look_up",
        "normalize",
        "keep_rows",
        "prepare",
        "product",
        "dequantize",
        "table_product",
        "table_dequantize",
        "table_look_up",
        "finish",
        "append",
        "attend",
        "attend_prompts",
        *("scale_rows", "multiply_rows", "convolve", "delta_rule", "gate_heads"),
        *("route", "reorder", "expert_product", "expert_table_product", "expand", "combine"),
        *("reduce_ranks", "add_update"),
    }
    assert {launch.kernel for launch in gpu.launches} == kernels
    assert choice.choose_backend("auto", cpu_only=True).name != "cuda"


def test_a_mismatch_is_announced_or_refused(compiler, install, caplog, monkeypatch):
    quick = [case for case in check_cases.cases([1]) if case.name in ("lookup and norm", "attention")]
    monkeypatch.setattr(self_check, "cases", lambda rows: quick)

    def edit(source):
        return source.replace("second ? sine : -sine", "sine")

    install(EmulatedGpu(compiler, edit_source=edit))
    assert isinstance(choice.choose_backend("auto"), GpuReferenceBackend)
    assert (
        "many times slower: the CUDA kernels failed their self-check (attention: relative error"
        in caplog.text
    )
    with pytest.raises(BackendError, match=r"--kernels cuda cannot run.*attention: relative error"):
        choice.choose_backend("cuda")


def test_a_missing_cupy_is_announced_or_refused(install, caplog):
    install(BackendError("CuPy cannot be imported"))
    assert isinstance(choice.choose_backend("auto"), GpuReferenceBackend)
    assert "many times slower: CuPy cannot be imported" in caplog.text
    with pytest.raises(BackendError, match="CuPy cannot be imported"):
        choice.choose_backend("cuda")


def test_a_card_that_torch_cannot_use_either_is_left_for_the_cpu(install, monkeypatch, caplog):
    def fail(*arguments):
        raise RuntimeError("no kernel image is available")

    install(BackendError("it is sm_61"))
    monkeypatch.setattr(GpuReferenceBackend, "compile", fail)
    with caplog.at_level(logging.WARNING):
        assert not isinstance(choice.choose_backend("auto"), GpuReferenceBackend | CudaBackend)
    assert "The GPU stays unused: it is sm_61; torch's own kernels fail too" in caplog.text


@pytest.mark.parametrize(("fused_wins", "kernel"), [(True, "product"), (False, "dequantize")])
def test_a_long_prompt_takes_the_path_that_was_faster(compiler, fused_wins, kernel):
    gpu = EmulatedGpu(compiler, fused_wins=fused_wins)
    program = CudaBackend(gpu).compile([linear_op(random_weight(8, 32))], Limits(200, 0, 0))
    for rows in (64, 200):
        program.run(Batch.of_rows(rows))
    products = [launch.kernel for launch in gpu.launches if launch.kernel in ("product", "dequantize")]
    assert (products[0], products[-1]) == ("product", kernel)


def test_decode_steps_replay_one_graph_for_each_bucket(compiler):
    gpu = EmulatedGpu(compiler)
    program = CudaBackend(gpu).compile([linear_op(random_weight(8, 32))], Limits(12, 0, 0))
    recorded = []
    for rows in (1, 1, 3, 4, 2, 9, 12, 1):
        gpu.launches.clear()
        program.run(Batch.of_rows(rows))
        recorded.append(gpu.launches[0].grid[0] if gpu.launches else None)
    assert recorded == [1, None, 4, None, 2, 12, None, None]


@pytest.mark.parametrize(
    ("op", "need"),
    [
        (attention_op(), r"1\.0\d GiB for the KV cache"),
        (linear_op(random_weight(1024, 8192)), "another 4.00 MiB"),
    ],
)
def test_running_out_of_memory_gives_the_need_the_free_and_a_way_out(compiler, monkeypatch, op, need):
    class SmallGpu(EmulatedGpu):
        def empty(self, *shape, dtype=torch.float32):
            if torch.Size(shape).numel() >= 4 << 20:
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 4.00 MiB. GPU 0 has ...")
            return super().empty(*shape, dtype=dtype)

    monkeypatch.setattr(gpu_memory, "free_gpu_bytes", lambda device: 1 << 29)
    with pytest.raises(BackendError, match=rf"needs {need}.* 0.50 GiB is free; .*--ctx-size"):
        CudaBackend(SmallGpu(compiler)).compile([op], Limits(1, 64, 1 << 17, promised_pages=1 << 17))


def test_planning_leaves_headroom(compiler, monkeypatch):
    monkeypatch.setattr(gpu_memory, "free_gpu_bytes", lambda device: 8 << 30)
    assert 6.5 < CudaBackend(EmulatedGpu(compiler)).free_bytes() / 2**30 < 7
