"""What the emulator replaces: the calls into CuPy and torch.cuda, against stand-ins for two cards."""

import gc
import inspect
import sys
import weakref
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from halfbyte.kernels.cuda import CudaBackend
from halfbyte.kernels.cuda.gpu import Launch, load_cupy, open_gpu
from halfbyte.kernels.cuda.variants import COMPILER_OPTIONS, fused_kernel, table_kernel, variants_for
from halfbyte.kernels.errors import BackendError


@pytest.fixture
def machine(monkeypatch):
    """Two cards, of which the first is too old. `log` says what ran, on which device and stream."""
    state = SimpleNamespace(device=0, stream="main", cupy_device=0, cupy_stream=None, log=[], kernels=[])
    state.graphs = []

    @contextmanager
    def setting(name, value):
        before = getattr(state, name)
        setattr(state, name, value)
        try:
            yield
        finally:
            setattr(state, name, before)

    def stream(name):
        return SimpleNamespace(
            name=name, wait_stream=lambda other: state.log.append(f"{name} waits for {other.name}")
        )

    def properties(device):
        sizes = {"multi_processor_count": 9, "shared_memory_per_multiprocessor": 102400}
        return SimpleNamespace(name=f"card {device.index}", major=(6, 8)[device.index], minor=6, **sizes)

    def raw_kernel(*arguments):
        real_kernel(*arguments)  # checks them, and compiles nothing yet
        where = "launch on {0.device}, {0.cupy_device}, {0.cupy_stream}"
        state.kernels.append(Mock(side_effect=lambda *_, shared_mem: state.log.append(where.format(state))))
        return state.kernels[-1]

    class Graph:
        def capture_begin(self, pool, capture_error_mode):
            self._pool = pool or f"pool {len(state.graphs)}"
            assert pool is None or any(graph() for graph in state.graphs), "torch has released this pool"
            assert not gc.isenabled()
            state.graphs.append(weakref.ref(self))
            state.log.append(f"capture on {state.device}, {state.stream} into {self._pool}")

        def capture_end(self):
            state.log.append("end")

        def replay(self):
            state.log.append("replay")

        def pool(self):
            return self._pool

    def new_stream(device):
        state.log.append("new stream")
        return stream(f"side {device.index}")

    def raw_module(**arguments):
        real_module(**arguments)  # checks them, and compiles nothing yet
        return SimpleNamespace(compile=lambda: state.compile(**arguments))

    cupy = load_cupy()
    real_kernel, real_module = cupy.RawKernel, cupy.RawModule
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    for name, stand_in in {
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "current_device": lambda: state.device,
        "get_device_properties": properties,
        "device": lambda device: setting("device", device.index),
        "current_stream": lambda device: stream(state.stream),
        "Stream": new_stream,
        "stream": lambda chosen: setting("stream", chosen.name),
        "CUDAGraph": Graph,
    }.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(cupy, "RawKernel", raw_kernel)
    monkeypatch.setattr(cupy, "RawModule", raw_module)
    monkeypatch.setattr(cupy.cuda.runtime, "setDevice", lambda index: state.log.append(f"device {index}"))
    monkeypatch.setattr(cupy.cuda, "Device", lambda index: setting("cupy_device", index))
    monkeypatch.setattr(
        cupy.cuda, "Stream", SimpleNamespace(from_external=lambda s: setting("cupy_stream", s.name))
    )
    return state


def test_launches_and_graphs_follow_the_device_and_torchs_stream(machine):
    gpu, kernel, tensor = open_gpu("cuda:1"), fused_kernel(4, 64), torch.ones(4)
    launch = Launch(
        kernel.variant, "product", (1, 2, 3), 128, kernel.shared_bytes, (tensor[1:], None, 5, True, 0.5)
    )
    with gpu.active():
        gpu.launch(launch)
    gpu.record(lambda: gpu.launch(launch))()
    assert machine.log == [
        "launch on 1, 1, main",
        "launch on 1, 1, main",
        "new stream",
        "side 1 waits for main",
        "capture on 1, side 1 into pool 0",
        "launch on 1, 1, side 1",
        "end",
        "main waits for side 1",
        "replay",
    ]
    [raw] = machine.kernels
    assert raw.max_dynamic_shared_size_bytes == raw.call_args.kwargs["shared_mem"] == kernel.shared_bytes
    assert raw.call_args.args == ((1, 2, 3), (128,), (tensor.data_ptr() + 4, 0, 5, 1, 0.5))
    assert list(map(type, raw.call_args.args[2])) == [np.uint64, np.uint64, np.int32, np.int32, np.float32]
    assert CudaBackend(gpu).description == "cuda (card 1, cuda:1, sm_86, tensor cores)"


def test_a_kernel_whose_shared_memory_varies_asks_for_the_most_at_its_first_launch(machine):
    gpu, small, large = open_gpu("cuda:1"), table_kernel(9216, 8), table_kernel(17408, 8)
    with gpu.active():
        for one in (small, large):
            gpu.launch(Launch(one.variant, one.name, (1,), 128, one.shared_bytes, (), one.most_shared_bytes))
    [raw] = machine.kernels
    assert small.shared_bytes < 48 * 1024 < large.shared_bytes <= raw.max_dynamic_shared_size_bytes


def test_every_graph_shares_one_stream_and_one_pool_even_when_the_earlier_ones_are_dropped(machine):
    gpu = open_gpu("cuda:1")
    for _ in range(3):
        gpu.record(lambda: None)
    assert machine.log.count("new stream") == 1
    assert machine.log.count("capture on 1, side 1 into pool 0") == 3
    assert [bool(graph()) for graph in machine.graphs] == [True, False, False]
    assert gc.isenabled()


def test_a_capture_that_fails_is_ended_and_lends_no_pool(machine):
    gpu = open_gpu("cuda:1")
    with pytest.raises(RuntimeError, match="in the capture"):
        gpu.record(Mock(side_effect=[None, RuntimeError("in the capture")]))
    assert (machine.log[-1], machine.stream, gc.isenabled()) == ("end", "main", True)
    gpu.record(lambda: None)
    assert "capture on 1, side 1 into pool 1" in machine.log


def test_compiling_ahead_asks_for_what_the_launches_will_and_leaves_errors_to_them(machine):
    gpu, variants = open_gpu("cuda:1"), variants_for(86)
    machine.compile = Mock()
    gpu.compile_ahead(variants)
    asked = {(call.kwargs["code"], call.kwargs["options"]) for call in machine.compile.call_args_list}
    assert asked == {(variant.source(), COMPILER_OPTIONS) for variant in variants}
    assert machine.log == ["device 1"] * len(variants)
    machine.compile = Mock(side_effect=RuntimeError("no NVRTC"))
    gpu.compile_ahead(variants)
    assert machine.compile.call_count == 1


@pytest.mark.parametrize(("device", "message"), [("cuda", "card 0 is sm_66.*sm_75"), ("cuda:2", "no cuda:2")])
def test_an_old_or_absent_card_is_refused(machine, device, message):
    with pytest.raises(BackendError, match=message):
        CudaBackend(device)


def test_a_missing_cupy_says_how_to_get_it(machine, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(BackendError, match=r"CuPy cannot be imported.*\[cuda12\].*\[cuda13\]"):
        CudaBackend("cuda:1")


def test_a_torch_without_cuda_is_named(monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", None)
    with pytest.raises(BackendError, match="not built for CUDA"):
        CudaBackend()


def test_the_installed_libraries_have_what_the_stand_ins_pretend():
    stream = load_cupy().cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, 1234)))
    assert stream.ptr == 1234
    assert hasattr(stream, "__enter__")
    assert hasattr(torch.cuda.Stream, "__cuda_stream__")
    assert hasattr(load_cupy().RawKernel, "max_dynamic_shared_size_bytes")
    assert hasattr(load_cupy().RawModule, "compile")
    assert hasattr(torch.cuda.CUDAGraph, "pool")
    assert inspect.signature(torch.cuda.CUDAGraph.capture_begin).parameters["pool"].default is None
    x, out = torch.empty(3, 8, dtype=torch.float16, device="meta"), torch.empty(3, 3, device="meta")
    assert torch.mm(x, x.T, out_dtype=torch.float32, out=out) is out
