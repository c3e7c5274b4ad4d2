"""How much of a GPU's memory may be planned with, and what to say when it runs out."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from halfbyte.kernels.errors import BackendError
from halfbyte.kernels.host import GIB, available_memory

PLANNED_SHARE = 0.95  # the rest covers padding, repeated scales and the allocator's rounding


def unclaimed_bytes(device: torch.device) -> int:
    """What no process holds of a device's memory. It changes nothing, so any thread may ask."""
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else available_memory()


def free_gpu_bytes(device: torch.device) -> int:
    torch.cuda.empty_cache()
    return unclaimed_bytes(device)


def spare_gpu_bytes(device: torch.device, headroom_bytes: int) -> int:
    """What weights and KV pages may take."""
    return max(0, int((free_gpu_bytes(device) - headroom_bytes) * PLANNED_SHARE))


@contextmanager
def explained_shortage(device: torch.device, purpose: str, needed_bytes: int | None = None) -> Iterator[None]:
    """Turns torch's out-of-memory error into one that gives the need, the amount free and the way out."""
    free = free_gpu_bytes(device) if needed_bytes else None  # before the block takes any of it
    try:
        yield
    except torch.OutOfMemoryError as error:
        if needed_bytes:
            need = f"{needed_bytes / GIB:.2f} GiB"
        else:
            asked = re.search(r"allocate ([\d.]+ \w+)", str(error))
            need = f"another {asked[1]}" if asked else "more"
        free = free_gpu_bytes(device) if free is None else free
        raise BackendError(
            f"{device} is out of memory: it needs {need} for {purpose}, and {free / GIB:.2f} GiB is free; "
            "close other programs that use the GPU, lower --ctx-size, choose a smaller model or add --cpu"
        ) from error
