"""A Linear op: prepare its input, then a fused product for few rows or cuBLAS for many."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from torch import Tensor
from torch.nn import functional

from halfbyte.kernels.cuda.gpu import Argument, Launch
from halfbyte.kernels.cuda.low_rank import Update
from halfbyte.kernels.cuda.matrices import HalfMatrix, TiledMatrix, join_parts
from halfbyte.kernels.cuda.repacker import Repacker
from halfbyte.kernels.cuda.rows import CudaInput
from halfbyte.kernels.cuda.step import Step
from halfbyte.kernels.cuda.stripes import Division, divide
from halfbyte.kernels.cuda.tables import TableMatrix
from halfbyte.kernels.cuda.variants import ROWS, THREADS, TILE, fused_rows
from halfbyte.kernels.cuda.workspace import PLAIN_ROWS, Destination, Moments, Workspace, next_arguments
from halfbyte.kernels.fusing import ACTIVATIONS, Combine, Run, runs_of
from halfbyte.kernels.ops import Linear

GATE = 3  # csrc/output.cuh has this as a fourth way to combine

DENSE_COLUMNS = 8192  # cuBLAS takes this many outputs at a time,
DENSE_WEIGHTS = 1 << 27  # or as many as make this many weights


@dataclass(slots=True)
class Handoff:
    """What a product takes from the launch before it and leaves for the next. handoff.py fills it in."""

    gain: float
    bias: Tensor | None
    source: Tensor | None = None  # its input, ready in float16; if None, it launches `prepare`
    input: Moments = field(default_factory=Moments)
    mean_weights: Tensor | None = None
    output: Moments = field(default_factory=Moments)
    previous: Moments = field(default_factory=Moments)  # of the rows that the output is added to
    centered: bool = False
    bounds: Tensor | None = None
    destination: Destination = field(default_factory=Destination)


def products(op: Linear, workspace: Workspace, repacker: Repacker) -> Iterator["Product"]:
    """Matrices with a table all read their input in one order, so neighbours among them share it."""
    leader = None
    for run in runs_of(op):
        matrix = repacker.matrix([part.weight for part in run.parts], run.gated)
        shares = isinstance(matrix, TableMatrix)
        product = Product(op, workspace, run, matrix, leader if shares else None)
        leader = (leader or product) if shares else None
        yield product


class Product:
    """With a `leader`, it reads the input that was prepared for that product, or handed to it."""

    def __init__(
        self,
        op: Linear,
        workspace: Workspace,
        run: Run,
        matrix: TiledMatrix | HalfMatrix,
        leader: "Product | None",
    ) -> None:
        gpu, max_rows = workspace.gpu, workspace.max_rows
        self._gpu, self._workspace, self.max_rows = gpu, workspace, max_rows
        self.x, self.out = op.x, op.out
        self.combine, self.gated, self.activated = run.combine, run.gated, run.activation is not None
        self.writes_all = run.outputs == op.out.width and run.combine != Combine.MULTIPLY
        self.matrix, self.leader = matrix, leader
        self.sites, self.on_output_rows = run.sites, workspace.on_output_rows
        columns, inputs = self.matrix.shape
        self.most_fused_rows = self._most_block_rows = fused_rows(gpu.card.capability)[-1]

        self.bias = None
        if biases := run.biases():
            bias = join_parts(biases, 0, run.gated)
            self.bias = gpu.keep(functional.pad(bias, (0, columns - len(bias))))
        out = workspace.buffer(op.out)[:, run.first_column : run.first_column + run.outputs]
        ending = (ACTIVATIONS.index(run.activation), GATE if run.gated else int(run.combine))
        self._output = (out, op.out.width, run.outputs, *ending)
        self.handoff, self._no_handoff = (Handoff(self.matrix.gain, self.bias) for _ in range(2))

        self._input = CudaInput(op.x, op.norm, workspace, self.matrix.order, inputs)
        self.norm = self._input.norm

        pieces = -(-columns // max(TILE, min(DENSE_COLUMNS, DENSE_WEIGHTS // inputs)))
        self._dense_columns = min(columns, -(-columns // (pieces * TILE)) * TILE)
        workspace.halves.reserve(max_rows * inputs)
        workspace.sums.reserve(max_rows * self._dense_columns)
        if isinstance(self.matrix, TiledMatrix):
            workspace.weights.reserve(self._dense_columns * inputs)
            for size in fused_rows(gpu.card.capability):
                workspace.sums.reserve(self._division(self.matrix, min(size, max_rows)).partial_floats)
            for rows in range(max_rows, 0, -self._most_block_rows):
                workspace.sums.reserve(self._division(self.matrix, rows).partial_floats)

    def run(self, step: Step, rows: int) -> None:
        handoff = self.handoff if step.hands_on else self._no_handoff
        if handoff.source is None and self.leader is None:
            self.prepare(rows, handoff.input.values)
        self.multiply(rows, handoff)

    def run_adapted(self, rows: int, updates: Sequence[Update]) -> None:
        """The updates come between the product and its activation, so that has a launch of its own."""
        workspace, matrix = self._workspace, self.matrix
        if self.leader is None:
            self.prepare(rows)
        for update in updates:
            update.reduce(self._gpu, workspace.buffer(self.x), self.norm, rows)
        if not isinstance(matrix, TiledMatrix) or rows > min(self.most_fused_rows, PLAIN_ROWS):
            self._dense(rows, updates)
            return
        columns = matrix.shape[0]
        plain = workspace.plain(columns)[:rows]
        self._fused(matrix, rows, self._no_handoff, (plain, columns, columns, 0, int(Combine.STORE)))
        self._finish(plain, 0, (workspace.unit_scales, 1.0), None, updates)

    def prepare(self, rows: int, moments: Tensor | None = None) -> None:
        self._input.prepare(rows, moments)

    def multiply(self, rows: int, handoff: Handoff | None = None) -> None:
        if isinstance(self.matrix, TiledMatrix) and rows <= self.most_fused_rows:
            self._fused(self.matrix, rows, handoff or self._no_handoff)
        else:
            self._dense(rows)

    def measure_most_fused_rows(self) -> int:
        """Doubles the rows until dequantizing for cuBLAS is faster. It overwrites the output."""
        assert isinstance(self.matrix, TiledMatrix)
        best, most = self._most_block_rows, self.max_rows
        while best < most:
            rows = min(2 * best, most)
            fused = partial(self._fused, self.matrix, rows, self._no_handoff)
            if not self._gpu.is_faster(fused, partial(self._dense, rows)):
                break
            best = rows
        return best

    def _division(self, matrix: TiledMatrix, rows: int) -> Division:
        return divide(self._gpu.card, matrix.kernel, matrix.tiles, matrix.stages, rows)

    def _fused(
        self, matrix: TiledMatrix, rows: int, handoff: Handoff, output: tuple[Argument, ...] = ()
    ) -> None:
        workspace, norm, prepared = self._workspace, self.norm, handoff.source is None
        x, row_scales = (
            (workspace.halves.tensor, workspace.row_scales) if prepared else (handoff.source, None)
        )
        norm_kind = (0, 0.0) if norm is None else (1 + norm.centered, norm.eps)
        division = self._division(matrix, rows)
        kernel, grid = division.kernel, (division.row_blocks, division.stripes)
        arguments = (
            *(x, *matrix.arguments(), *kernel.settings),
            # TILE_PARAMETERS in csrc/tile.cuh
            *(rows, matrix.tiles, matrix.stages, workspace.sums.tensor, workspace.tickets),
            *(row_scales, handoff.gain, handoff.input.values, handoff.input.parts, self.x.width, *norm_kind),
            *(handoff.mean_weights, handoff.bias),
            *(output or self._output),
            *next_arguments(handoff.output, handoff.destination),
            *(handoff.bounds, handoff.previous.values, handoff.previous.parts),
            *(handoff.centered, handoff.destination.weights),
        )
        sizes = (grid, THREADS, kernel.shared_bytes)
        self._gpu.launch(Launch(kernel.variant, kernel.name, *sizes, arguments, kernel.most_shared_bytes))

    def _dense(self, rows: int, updates: Sequence[Update] = ()) -> None:
        gpu, workspace, matrix = self._gpu, self._workspace, self.matrix
        all_columns, inputs = matrix.shape
        step = self._dense_columns
        if isinstance(matrix, HalfMatrix):  # it needs no scratch for weights, so few rows take it whole
            step = max(step, len(workspace.sums.tensor) // rows // TILE * TILE)
        x = workspace.halves.matrix(rows, inputs)
        for first in range(0, all_columns, step):
            columns = min(step, all_columns - first)
            if isinstance(matrix, HalfMatrix):
                weights = matrix.values[first : first + columns]
            else:
                weights = workspace.weights.matrix(columns, inputs)
                gpu.launch(matrix.dequantizing(first // TILE, weights))
            sums = workspace.sums.matrix(rows, columns)
            gpu.multiply(x, weights, sums)
            self._finish(sums, first, (workspace.row_scales, matrix.gain), self.bias, updates)

    def _finish(
        self,
        sums: Tensor,
        first: int,
        units: tuple[Tensor, float],
        bias: Tensor | None,
        updates: Sequence[Update],
    ) -> None:
        """Writes the output's columns from `first` on. `units` are each row's factor, and that of all."""
        for update in updates:
            update.add(self._gpu, sums, first, *units)
        rows, columns = sums.shape
        arguments = (sums, rows, columns, first, *units, bias, *self._output)
        self._gpu.launch(Launch(ROWS, "finish", (-(-columns // 512), -(-rows // 4)), THREADS, 0, arguments))
