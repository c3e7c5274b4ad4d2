"""Picks the backend that `--kernels` asks for."""

import logging
import shutil
from collections.abc import Iterable
from typing import Literal

import torch

from halfbyte.kernels.backend import Backend
from halfbyte.kernels.cpu.backend import CpuBackend, load_native
from halfbyte.kernels.cuda import CudaBackend
from halfbyte.kernels.cuda.gpu import require_gpu
from halfbyte.kernels.errors import BackendError
from halfbyte.kernels.host import default_threads
from halfbyte.kernels.reference import ReferenceBackend
from halfbyte.kernels.reference.on_gpu import GpuReferenceBackend
from halfbyte.kernels.self_check import CheckResult, self_check

KernelChoice = Literal["auto", "cuda", "cpu", "reference"]

log = logging.getLogger(__name__)


def choose_backend(
    kernels: KernelChoice = "auto", threads: int | None = None, cpu_only: bool = False
) -> Backend:
    """Raises BackendError if a named backend cannot run; `auto` logs why it passes one over.

    torch, which prepares the weights and runs the reference backend, is given the same threads.
    """
    backend = _backend(kernels, threads, cpu_only)
    torch.set_num_threads(threads or default_threads())
    return backend


def cpu_backend(kernels: KernelChoice, threads: int | None) -> Backend:
    """One more backend, on the CPU whatever `kernels` says of the GPU. It leaves torch's threads alone."""
    return _backend("auto" if kernels == "cuda" else kernels, threads, cpu_only=True)


def gpu_backend(device: torch.device | str = "cuda", required: bool = False) -> Backend:
    """The CUDA kernels if they pass their self-check on `device`. If not, plain torch, unless `required`.

    Raises BackendError if neither will do.
    """
    try:
        return _checked_cuda(device)
    except BackendError as error:
        if required:
            raise BackendError(f"--kernels cuda cannot run: {error}") from error
        plain = GpuReferenceBackend(device)
        # torch may lack kernels for an old card, and after a fault the driver refuses all further work.
        if failure := _first_failure(self_check(plain, rows=(1,))):
            raise BackendError(f"{error}; torch's own kernels fail too ({failure})") from error
        log.warning("Dequantizing with plain torch on the GPU, which is many times slower: %s", error)
        return plain


def device_of(backend: Backend) -> torch.device:
    """Where its buffers lie."""
    if isinstance(backend, CudaBackend):
        return backend.gpu.device
    return backend.device if isinstance(backend, GpuReferenceBackend) else torch.device("cpu")


def _checked_cuda(device: torch.device | str) -> CudaBackend:
    backend = CudaBackend(device)
    log.info("Checking the kernels on %s; the first time, this compiles them", backend.gpu.card.name)
    if failure := _first_failure(backend.check()):
        raise BackendError(
            f"the CUDA kernels failed their self-check ({failure}); `halfbyte doctor` says more"
        )
    return backend


def _first_failure(results: Iterable[CheckResult]) -> str:
    """Empty if there is none. After a fault, the later checks fail for the same reason."""
    return next((f"{result.name}: {result.detail}" for result in results if not result.passed), "")


def _backend(kernels: KernelChoice, threads: int | None, cpu_only: bool) -> Backend:
    if kernels == "reference":
        return ReferenceBackend()
    if kernels == "cuda":
        return gpu_backend(required=True)
    if kernels == "auto":
        if not cpu_only and (backend := _any_gpu_backend()):
            return backend
        try:
            load_native()
        except BackendError as error:
            log.warning("Using the reference kernels, which are many times slower: %s", error)
            return ReferenceBackend()
    return CpuBackend(threads)


def _any_gpu_backend() -> Backend | None:
    if not torch.cuda.is_available() and not shutil.which("nvidia-smi"):
        return None
    try:
        require_gpu()
        return gpu_backend()
    except BackendError as error:
        log.warning("The GPU stays unused: %s", error)
        return None
