"""A Linear op: prepare its input, then a fused product for few rows or cuBLAS for many."""

from collections.abc import Iterator
from functools import partial

from torch.nn import functional

from halfbyte.kernels.cuda.gpu import Card, Launch
from halfbyte.kernels.cuda.matrices import HalfMatrix, QuantizedMatrix, join_parts, repack
from halfbyte.kernels.cuda.rows import ROW_SHARED_BYTES, norm_arguments, row_threads
from halfbyte.kernels.cuda.step import Step
from halfbyte.kernels.cuda.variants import (
    ROWS,
    TILE,
    FusedKernel,
    dequantize_variant,
    fused_kernel,
    fused_rows,
)
from halfbyte.kernels.cuda.workspace import Workspace
from halfbyte.kernels.fusing import ACTIVATIONS, Run, runs_of
from halfbyte.kernels.ops import Linear

GATE = 3  # csrc/output.cuh has this as a fourth way to combine

DENSE_COLUMNS = 8192  # cuBLAS takes this many outputs at a time,
DENSE_WEIGHTS = 1 << 27  # or as many as make this many weights
LEAST_STAGES = 4  # in a split: fewer would not fill the pipeline
MOST_SPLITS = 16
MOST_SPLIT_ROWS = 256  # splits times rows: one block adds up that many partial rows


def products(op: Linear, workspace: Workspace) -> Iterator["Product"]:
    return (Product(op, workspace, run) for run in runs_of(op))


def resident_blocks(card: Card, kernel: FusedKernel) -> int:
    """How many blocks the card runs at once. The driver takes 1 KB of shared memory for each."""
    return card.processors * min(kernel.blocks, card.processor_shared_bytes // (kernel.shared_bytes + 1024))


class Product:
    def __init__(self, op: Linear, workspace: Workspace, run: Run) -> None:
        gpu = workspace.gpu
        self._gpu, self._workspace = gpu, workspace
        self.matrix = repack(gpu, [part.weight for part in run.parts], run.gated)
        columns, inputs = self.matrix.shape
        self._block_rows = fused_rows(gpu.card.capability)
        self.most_fused_rows = self._block_rows[-1]

        bias = None
        if biases := run.biases():
            bias = join_parts(biases, 0, run.gated)
            bias = gpu.keep(functional.pad(bias, (0, columns - len(bias))))
        out = workspace.buffer(op.out)[:, run.first_column : run.first_column + run.outputs]
        ending = (
            self.matrix.gain,
            ACTIVATIONS.index(run.activation),
            GATE if run.gated else int(run.combine),
        )
        self._output = (out, op.out.width, run.outputs, bias, workspace.row_scales, *ending)

        bias_peak = 0.0 if op.norm is None or op.norm.bias is None else float(op.norm.bias.abs().max())
        norm = norm_arguments(gpu, op.norm)
        self._input = (workspace.buffer(op.x), op.x.width, *norm, bias_peak, self.matrix.order)

        pieces = -(-columns // max(TILE, min(DENSE_COLUMNS, DENSE_WEIGHTS // inputs)))
        self._dense_columns = min(columns, -(-columns // (pieces * TILE)) * TILE)
        workspace.halves.reserve(workspace.limits.max_rows * inputs)
        workspace.sums.reserve(workspace.limits.max_rows * self._dense_columns)
        if isinstance(self.matrix, QuantizedMatrix):
            workspace.weights.reserve(self._dense_columns * inputs)
            for kernel in (fused_kernel(self.matrix.bits, rows) for rows in self._block_rows):
                workspace.sums.reserve(resident_blocks(gpu.card, kernel) * kernel.rows * TILE)

    def run(self, step: Step, rows: int) -> None:
        self.prepare(rows)
        self.multiply(rows)

    def prepare(self, rows: int) -> None:
        inputs, workspace = self.matrix.shape[1], self._workspace
        arguments = (*self._input, workspace.halves.tensor, inputs, workspace.row_scales)
        # Few rows are spread over the idle card; many take small blocks, whose phases then overlap.
        processors = self._gpu.card.processors
        threads = row_threads(inputs if rows <= processors else inputs // 4)
        shares = max(1, min(-(-inputs // (4 * threads)), processors // rows))
        self._gpu.launch(Launch(ROWS, "prepare", (rows, shares), threads, ROW_SHARED_BYTES, arguments))

    def multiply(self, rows: int) -> None:
        if isinstance(self.matrix, QuantizedMatrix) and rows <= self.most_fused_rows:
            self._fused(self.matrix, rows)
        else:
            self._dense(rows)

    def measure_most_fused_rows(self) -> int:
        """Doubles the rows until dequantizing for cuBLAS is faster. It overwrites the output."""
        assert isinstance(self.matrix, QuantizedMatrix)
        best, most = self._block_rows[-1], self._workspace.limits.max_rows
        while best < most:
            rows = min(2 * best, most)
            if not self._gpu.is_faster(partial(self._fused, self.matrix, rows), partial(self._dense, rows)):
                break
            best = rows
        return best

    def _fused(self, matrix: QuantizedMatrix, rows: int) -> None:
        workspace = self._workspace
        block_rows = next((size for size in self._block_rows if size >= rows), self._block_rows[-1])
        kernel = fused_kernel(matrix.bits, block_rows)
        tiles, stages, _ = matrix.codes.shape
        row_blocks = -(-rows // block_rows)
        # As many splits as still run at once, so that no second wave leaves most of the card idle.
        room = resident_blocks(self._gpu.card, kernel) // (tiles * row_blocks)
        splits = max(1, min(room, stages // LEAST_STAGES, MOST_SPLITS, MOST_SPLIT_ROWS // block_rows))
        weights = (matrix.codes, matrix.groups, stages, matrix.stage_spans)
        arguments = (
            workspace.halves.tensor,
            rows,
            *weights,
            workspace.sums.tensor,
            workspace.tickets,
            *self._output,
        )
        grid = (row_blocks, splits, tiles)
        self._gpu.launch(Launch(kernel.variant, "product", grid, 128, kernel.shared_bytes, arguments))

    def _dense(self, rows: int) -> None:
        gpu, workspace, matrix = self._gpu, self._workspace, self.matrix
        all_columns, inputs = matrix.shape
        step = self._dense_columns
        if isinstance(matrix, HalfMatrix):  # it needs no scratch for weights, so few rows take it whole
            step = max(step, workspace.sums.size // rows // TILE * TILE)
        x = workspace.halves.matrix(rows, inputs)
        for first in range(0, all_columns, step):
            columns = min(step, all_columns - first)
            if isinstance(matrix, HalfMatrix):
                weights = matrix.values[first : first + columns]
            else:
                weights = workspace.weights.matrix(columns, inputs)
                tiles = (matrix.codes, matrix.groups, matrix.stage_spans, first // TILE, weights)
                grid = (inputs // TILE, columns // TILE)
                gpu.launch(Launch(dequantize_variant(matrix.bits), "dequantize", grid, 256, 0, tiles))
            sums = workspace.sums.matrix(rows, columns)
            gpu.multiply(x, weights, sums)
            arguments = (sums, rows, columns, first, *self._output)
            gpu.launch(Launch(ROWS, "finish", (-(-columns // 512), -(-rows // 4)), 128, 0, arguments))
