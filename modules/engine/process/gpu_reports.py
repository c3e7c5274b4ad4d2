"""Tells the front process, which has no torch to ask, how much of the GPUs a worker holds and leaves."""

import threading
import time
from collections.abc import Callable

from halfbyte.modules.engine.process import wire

REPORT_SECONDS = 1.0


def report_gpu_memory(send: Callable[[wire.GpuMemory], None]) -> None:
    """Reports at once and then on each change, if the model is on a GPU. Call it when that has loaded."""
    import torch

    devices = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    used = [index for index in devices if torch.cuda.memory_reserved(index)]

    def measure() -> wire.GpuMemory:
        free = sum(torch.cuda.mem_get_info(index)[0] for index in used)
        return wire.GpuMemory(sum(map(torch.cuda.memory_reserved, used)), free)

    def watch(last: wire.GpuMemory) -> None:
        while True:
            time.sleep(REPORT_SECONDS)
            if (now := measure()) != last:
                send(last := now)

    if used:
        send(first := measure())
        threading.Thread(target=watch, args=(first,), daemon=True).start()
