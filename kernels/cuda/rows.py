"""The ops that only look up, normalize or move rows."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from halfbyte.kernels.cuda.gpu import Argument, Gpu, Launch
from halfbyte.kernels.cuda.matrices import HalfMatrix, gain_of
from halfbyte.kernels.cuda.step import Step
from halfbyte.kernels.cuda.tables import TableMatrix
from halfbyte.kernels.cuda.variants import ROWS, TABLE_ROWS
from halfbyte.kernels.cuda.workspace import Workspace
from halfbyte.kernels.ops import KeepOutputRows, Lookup, Norm, Normalize

TABLE_TYPES = (torch.float16, torch.bfloat16, torch.float32)  # as in csrc/rows.cu
ROW_SHARED_BYTES = 512
COLUMN_THREADS = 256


@dataclass(frozen=True, slots=True)
class CudaNorm:
    """A Norm on the card, in float32."""

    weight: Tensor
    bias: Tensor | None
    centered: bool
    eps: float
    gain: float  # a power of two just above the weight's largest magnitude

    @classmethod
    def of(cls, gpu: Gpu, norm: Norm | None) -> Self | None:
        if norm is None:
            return None
        weight = gpu.keep(norm.weight, torch.float32)
        bias = None if norm.bias is None else gpu.keep(norm.bias, torch.float32)
        return cls(weight, bias, norm.kind == "layer", float(norm.eps), gain_of(norm.weight.detach(), 0))


def norm_arguments(norm: CudaNorm | None) -> tuple[Argument, ...]:
    """NORM_PARAMETERS in csrc/norm.cuh."""
    return (None, None, 0, 0.0) if norm is None else (norm.weight, norm.bias, norm.centered, norm.eps)


def row_threads(width: int) -> int:
    """For a block that takes a whole row: four values to a thread where that many threads exist."""
    return min(1024, -(-width // 128) * 32)


class CudaLookup:
    def __init__(self, op: Lookup, workspace: Workspace, table: TableMatrix | HalfMatrix | Tensor) -> None:
        self._gpu = workspace.gpu
        self.out, self._out = op.out, workspace.buffer(op.out)
        self.by_position = op.by_position
        self.table, self.entries = table, op.table.shape[0]
        if isinstance(table, TableMatrix):
            self._kernel = TABLE_ROWS, "table_look_up"
            self._table_arguments = (*table.arguments(), table.stages, table.gain)
        else:
            values, gain = (table.values, table.gain) if isinstance(table, HalfMatrix) else (table, 1.0)
            self._kernel = ROWS, "look_up"
            self._table_arguments = (values, TABLE_TYPES.index(values.dtype), values.shape[1], gain)

    def run(self, step: Step, rows: int) -> None:
        entries, width = step.positions if self.by_position else step.tokens, self._out.shape[1]
        arguments = (*self._table_arguments, entries, self._out, width, self.by_position)
        grid = (-(-width // COLUMN_THREADS), rows)
        self._gpu.launch(Launch(*self._kernel, grid, COLUMN_THREADS, 0, arguments))


class CudaNormalize:
    def __init__(self, op: Normalize, workspace: Workspace) -> None:
        self._gpu = workspace.gpu
        self.out = op.out
        self._threads = row_threads(op.x.width)
        norm = norm_arguments(CudaNorm.of(self._gpu, op.norm))
        self._arguments = (workspace.buffer(op.x), workspace.buffer(op.out), op.x.width, *norm)

    def run(self, step: Step, rows: int) -> None:
        self._gpu.launch(Launch(ROWS, "normalize", (rows,), self._threads, ROW_SHARED_BYTES, self._arguments))


class CudaKeepOutputRows:
    def __init__(self, op: KeepOutputRows, workspace: Workspace) -> None:
        self._gpu = workspace.gpu
        self._buffers = [workspace.buffer(buffer) for buffer in op.buffers]

    def run(self, step: Step, rows: int) -> None:
        if step.outputs in (0, rows):
            return
        for values in self._buffers:
            width = values.shape[1]
            arguments = (values, width, step.output_rows, step.outputs)
            grid = (-(-width // COLUMN_THREADS),)
            self._gpu.launch(Launch(ROWS, "keep_rows", grid, COLUMN_THREADS, 0, arguments))
