"""One card: every call into CUDA, through torch or CuPy, is in this file."""

import gc
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from types import ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halfbyte.kernels.cuda.variants import COMPILER_OPTIONS, OLDEST_CAPABILITY, Variant
from halfbyte.kernels.errors import BackendError
from halfbyte.kernels.host import default_threads

Argument = Tensor | int | float | None  # a pointer, an int32, a float32, a null pointer
Work = Callable[[], None]

DEFAULT_SHARED_BYTES = 48 * 1024  # a kernel must ask for more
INSTALL_CUPY = "./start.sh, or pip install '.[cuda12]' or '.[cuda13]' in the checkout, to match torch's CUDA"


@dataclass(frozen=True, slots=True)
class Card:
    name: str
    capability: int  # 86 for sm_86
    processors: int
    processor_shared_bytes: int


@dataclass(frozen=True, slots=True)
class Launch:
    variant: Variant
    kernel: str
    grid: tuple[int, ...]
    threads: int
    shared_bytes: int
    arguments: Sequence[Argument]
    most_shared_bytes: int = 0  # of any launch of this kernel, if they differ and may pass the default


def load_cupy() -> ModuleType:
    try:
        import cupy
    except Exception as error:  # a build for another CUDA fails in many ways
        reason = " ".join(str(error).split())[:200]
        raise BackendError(f"CuPy cannot be imported ({reason}); run {INSTALL_CUPY}") from error
    if not hasattr(cupy.cuda.Stream, "from_external"):
        raise BackendError(f"CuPy {cupy.__version__} is older than 14; run {INSTALL_CUPY}")
    return cupy


def require_gpu() -> None:
    if torch.version.cuda is None:
        raise BackendError(f"torch {torch.__version__} is not built for CUDA; install a CUDA build of torch")
    if not torch.cuda.is_available():
        raise BackendError(
            "torch finds no NVIDIA GPU; check the driver with nvidia-smi, and CUDA_VISIBLE_DEVICES"
        )


def read_card(device: torch.device) -> Card:
    found = torch.cuda.get_device_properties(device)
    capability = 10 * found.major + found.minor
    return Card(found.name, capability, found.multi_processor_count, found.shared_memory_per_multiprocessor)


def open_gpu(device: torch.device | str) -> "Gpu":
    require_gpu()
    device = torch.device(device)
    index = torch.cuda.current_device() if device.index is None else device.index
    if index >= torch.cuda.device_count():
        raise BackendError(f"there is no {device}; torch finds {torch.cuda.device_count()} GPU(s)")
    device = torch.device("cuda", index)
    card = read_card(device)
    if card.capability < OLDEST_CAPABILITY:
        raise BackendError(
            f"{card.name} is sm_{card.capability}, and the kernels need sm_75 (Turing) or later"
        )
    return Gpu(device, card)


class Gpu:
    """Work is queued on torch's current stream for `device`, inside `active()`."""

    def __init__(self, device: torch.device, card: Card) -> None:
        self.device = device
        self.card = card
        self._cupy = load_cupy()
        self._kernels: dict[tuple[Variant, str], Any] = {}
        self._capture_stream: torch.cuda.Stream | None = None
        # It keeps the pool alive: torch fails an assertion on a pool whose graphs have all gone.
        self._first_graph: torch.cuda.CUDAGraph | None = None

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def keep(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """A contiguous copy on the card."""
        return tensor.detach().to(self.device, dtype, copy=True).contiguous()

    def upload(self, values: NDArray[np.int32], to: Tensor) -> None:
        """Does not wait: torch holds the pinned copy until the card has read it."""
        to.copy_(torch.from_numpy(values).pin_memory(), non_blocking=True)

    @contextmanager
    def active(self) -> Iterator[None]:
        cuda, stream = self._cupy.cuda, torch.cuda.current_stream(self.device)
        with (
            torch.cuda.device(self.device),
            cuda.Device(self.device.index),
            cuda.Stream.from_external(stream),
        ):
            yield

    def compile_ahead(self, variants: Sequence[Variant]) -> None:
        """Fills CuPy's cache on all cores. Whatever fails here is raised by the launch that needs it."""

        def compile_one(variant: Variant) -> None:
            # Not `with`: going back to a new thread's device 0 would take a context's memory on that card.
            self._cupy.cuda.runtime.setDevice(self.device.index)
            self._cupy.RawModule(code=variant.source(), options=COMPILER_OPTIONS).compile()

        with ThreadPoolExecutor(default_threads()) as pool:
            # The first goes alone: CuPy loads NVRTC with no lock.
            if pool.submit(compile_one, variants[0]).exception() is None:
                for variant in variants[1:]:
                    pool.submit(compile_one, variant)

    def launch(self, launch: Launch) -> None:
        # CuPy would pass a Python int or float as 64 bits, whatever the kernel declares.
        self._start(launch, tuple(map(_scalar, launch.arguments)))

    def _start(self, launch: Launch, scalars: tuple[np.generic, ...]) -> None:
        kernel = self._kernels.get((launch.variant, launch.kernel))
        if kernel is None:
            kernel = self._cupy.RawKernel(launch.variant.source(), launch.kernel, COMPILER_OPTIONS)
            if (most := max(launch.shared_bytes, launch.most_shared_bytes)) > DEFAULT_SHARED_BYTES:
                kernel.max_dynamic_shared_size_bytes = most
            self._kernels[launch.variant, launch.kernel] = kernel
        kernel(launch.grid, (launch.threads,), scalars, shared_mem=launch.shared_bytes)

    def multiply(self, x: Tensor, weights: Tensor, out: Tensor) -> None:
        """out = x @ weights.T by cuBLAS, from float16 to float32."""
        torch.mm(x, weights.T, out_dtype=torch.float32, out=out)

    def record(self, work: Work) -> Work:
        """Does some work once, and gives a CUDA graph's replay of it.

        Every graph is captured on one stream into one pool, and no other cuBLAS call runs there. So
        the workspace that torch gives cuBLAS for it is allocated in a capture, from the pool. That matters
        because torch frees it whenever a graph is destroyed: in the pool, it stays valid for the others.
        """
        with self.active():
            work()  # also compiles kernels and starts cuBLAS, which a capture does not allow
        if self._capture_stream is None:
            self._capture_stream = torch.cuda.Stream(self.device)
        side, main = self._capture_stream, torch.cuda.current_stream(self.device)
        graph, pool = torch.cuda.CUDAGraph(), None if self._first_graph is None else self._first_graph.pool()
        side.wait_stream(main)
        with torch.cuda.stream(side), self.active(), _no_collection():
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        main.wait_stream(side)
        if self._first_graph is None:
            self._first_graph = graph
        return graph.replay

    def is_faster(self, first: Work, second: Work) -> bool:
        return self.milliseconds(first) < self.milliseconds(second)

    def milliseconds(self, work: Work, repeats: int = 3) -> float:
        """The median time. It waits for the card, so it has no place in a step."""
        events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
        for event in events:  # the first turn warms up
            work()
            event.record(torch.cuda.current_stream(self.device))
        events[-1].synchronize()
        return median(start.elapsed_time(end) for start, end in pairwise(events))


@contextmanager
def _no_collection() -> Iterator[None]:
    """The garbage collector might destroy an old graph, which spoils a capture."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _scalar(argument: Argument) -> np.generic:
    if isinstance(argument, int):
        return np.int32(argument)
    if isinstance(argument, float):
        return np.float32(argument)
    return np.uint64(0 if argument is None else argument.data_ptr())
