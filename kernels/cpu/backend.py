"""Loads the native module and picks its instruction set."""

import importlib
import os
from collections.abc import Iterable
from dataclasses import replace
from types import ModuleType

import torch

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.cpu.program import CpuProgram
from halfbyte.kernels.errors import BackendError
from halfbyte.kernels.grid_search import Found, Trials
from halfbyte.kernels.host import available_memory, default_threads
from halfbyte.kernels.ops import Op
from halfbyte.kernels.step_profile import CPU_STEPS

MAX_THREADS = 1024
# Where a row adds less than CPU_STEPS says. Fitted on Ice Lake; under 16 rows, `amx` is the same code.
ROW_COSTS = {"avx512-vnni": 0.14, "amx": 0.14}


def load_native() -> ModuleType:
    try:
        return importlib.import_module("halfbyte.kernels.cpu._native")
    except ImportError as error:
        raise BackendError(
            f"the native CPU kernels are not built ({error}); install a C++ compiler (g++ or clang) "
            "and Python's headers, then install halfbyte again"
        ) from error


class CpuBackend:
    """Uses `instruction_set`, or else the one in HALFBYTE_CPU_ISA, or else the fastest that runs here."""

    name = "cpu"

    def __init__(
        self, threads: int | None = None, instruction_set: str | None = None, native: ModuleType | None = None
    ) -> None:
        self._native = native or load_native()
        supported = self._native.instruction_sets().split()
        self.instruction_set = instruction_set or os.environ.get("HALFBYTE_CPU_ISA") or supported[0]
        if self.instruction_set not in supported:
            raise BackendError(
                f"this processor cannot run {self.instruction_set!r} kernels; "
                f"unset HALFBYTE_CPU_ISA or set it to one of {', '.join(supported)}"
            )
        self.profile = replace(CPU_STEPS, row_cost=ROW_COSTS.get(self.instruction_set, CPU_STEPS.row_cost))
        self.threads = default_threads() if threads is None else threads
        if not 1 <= self.threads <= MAX_THREADS:
            raise BackendError(f"--threads must be from 1 to {MAX_THREADS}, not {self.threads}")
        self._team = self._native.new_team(self.instruction_set, self.threads)

    @property
    def description(self) -> str:
        return f"cpu ({self.instruction_set}, {self.threads} thread{'s' * (self.threads > 1)})"

    def free_bytes(self) -> int:
        return available_memory()

    def compile(self, ops: Iterable[Op], limits: Limits) -> CpuProgram:
        return CpuProgram(self._native, self._team, ops, limits)

    def search_grids(self, trials: Trials) -> Found:
        """As the function of that name, on the calling thread."""
        inputs, outputs = trials.values.shape
        arrays = (None if part is None else part.contiguous().view(-1).numpy() for part in trials)
        results = bytearray(self._native.search_grids(self._team, *arrays))
        found = torch.frombuffer(results, dtype=torch.float32).view(-1, outputs)
        return Found(found[:inputs], found[inputs:-2], found[-2], found[-1])
