"""The reference on a GPU, for when the CUDA kernels cannot run: it dequantizes each weight as it is used."""

from collections.abc import Iterable, Iterator
from dataclasses import fields, is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.batch import Batch
from halfbyte.kernels.gpu_memory import explained_shortage, spare_gpu_bytes
from halfbyte.kernels.ops import Expert, Lookup, Op
from halfbyte.kernels.reference.backend import ReferenceProgram
from halfbyte.kernels.step_profile import CPU_STEPS
from halfbyte.kernels.weight import Weight

HEADROOM_BYTES = 2 << 30  # the largest matrix in float32, and a prompt's attention scores


class GpuReferenceBackend:
    name = "reference"
    profile = CPU_STEPS

    def __init__(self, device: torch.device | str) -> None:
        self.device = torch.device(device)
        self.description = f"reference (plain torch on {self.device}, slow)"

    def free_bytes(self) -> int:
        return spare_gpu_bytes(self.device, HEADROOM_BYTES)

    def compile(self, ops: Iterable[Op], limits: Limits) -> "GpuReferenceProgram":
        with explained_shortage(self.device, "the weights and the KV cache"):
            # Memory is planned for pages of the limits' bits, so float32 would not fit.
            return GpuReferenceProgram(_on_device(ops, self.device), limits, self.device, torch.float16)


class GpuReferenceProgram(ReferenceProgram):
    def run(self, batch: Batch) -> None:
        with explained_shortage(self.device, "a step"):
            super().run(batch)


def _on_device(ops: Iterable[Op], device: torch.device) -> Iterator[Op]:
    tied: dict[Weight, Weight] = {}  # tables and their copies, by identity

    def moved(value: Any) -> Any:
        if isinstance(value, Weight) and value in tied:
            return tied[value]
        if isinstance(value, Tensor):
            return value.to(device)
        if isinstance(value, Expert):
            return Expert(*map(moved, value))
        if isinstance(value, tuple):
            return tuple(map(moved, value))
        if is_dataclass(value) and not isinstance(value, type):
            return replace(
                value, **{field.name: moved(getattr(value, field.name)) for field in fields(value)}
            )
        return value

    for op in ops:
        if isinstance(op, Lookup) and op.tied:
            tied[op.table] = moved(op.table)
        yield moved(op)
