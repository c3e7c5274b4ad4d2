"""The ops that only look up, normalize, scale or move rows, and the preparing of a product's input."""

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
from halfbyte.kernels.ops import Buffer, KeepOutputRows, Lookup, Multiply, Norm, Normalize, Paste, Scale
from halfbyte.kernels.pasting import paste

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


class CudaInput:
    """A product's input: normalized rows of `places` float16 values, in the workspace's `halves`."""

    def __init__(
        self, x: Buffer, norm: Norm | None, workspace: Workspace, order: Tensor | None, places: int
    ) -> None:
        self._workspace, self._x, self._places = workspace, workspace.buffer(x), places
        self.norm = CudaNorm.of(workspace.gpu, norm)
        bias_peak = 0.0 if norm is None or norm.bias is None else float(norm.bias.abs().max())
        self._arguments = (x.width, *norm_arguments(self.norm), bias_peak, order)

    def prepare(self, rows: int, moments: Tensor | None = None, first: int = 0) -> None:
        workspace, places, x = self._workspace, self._places, self._x[first:] if first else self._x
        arguments = (x, *self._arguments, workspace.halves.tensor, places, workspace.row_scales, moments)
        # Few rows are spread over the idle card; many take small blocks, whose phases then overlap.
        processors = workspace.gpu.card.processors
        threads = row_threads(places if rows <= processors else places // 4)
        shares = max(1, min(-(-places // (4 * threads)), processors // rows))
        workspace.gpu.launch(Launch(ROWS, "prepare", (rows, shares), threads, ROW_SHARED_BYTES, arguments))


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
        width, norm = len(op.norm.weight), norm_arguments(CudaNorm.of(self._gpu, op.norm))
        self._threads, self._runs = row_threads(width), op.x.width // width
        self._arguments = (workspace.buffer(op.x), workspace.buffer(op.out), width, *norm, op.accumulate)

    def run(self, step: Step, rows: int) -> None:
        grid = (rows * self._runs,)
        self._gpu.launch(Launch(ROWS, "normalize", grid, self._threads, ROW_SHARED_BYTES, self._arguments))


class CudaElementwise:
    def __init__(self, op: Scale | Multiply, workspace: Workspace) -> None:
        self._gpu, self.out = workspace.gpu, op.out
        self._arguments: tuple[Argument, ...] = (workspace.buffer(op.out), op.out.width)
        if isinstance(op, Scale):
            self._kernel = "scale_rows"
            self._arguments += (float(op.factor), float(op.cap or 0))
        else:
            self._kernel = "multiply_rows"
            self._arguments += (workspace.buffer(op.by), op.by.width, op.first_column, op.sigmoid)

    def run(self, step: Step, rows: int) -> None:
        grid = (-(-self.out.width // COLUMN_THREADS), rows)
        self._gpu.launch(Launch(ROWS, self._kernel, grid, COLUMN_THREADS, 0, self._arguments))


class CudaPaste:
    """It launches nothing in a step that has no picture, and only such a step is replayed."""

    def __init__(self, op: Paste, workspace: Workspace) -> None:
        self._op, self._out = op, workspace.buffer(op.out)

    def run(self, step: Step, rows: int) -> None:
        paste(self._op, step.pictures, self._out[:rows])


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
