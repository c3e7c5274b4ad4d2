"""An Experts op. The card routes the rows and groups them by expert, so no launch depends on the routing.

Its launches are `route`, `prepare`, the gates' and ups' product, `expand`, the downs' product and `combine`.
csrc/experts/dispatch.cuh says what a choice and a job are.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from halfbyte.kernels.cuda.gpu import Argument, Launch
from halfbyte.kernels.cuda.rows import COLUMN_THREADS, ROW_SHARED_BYTES, CudaInput, row_threads
from halfbyte.kernels.cuda.stacks import Stack, can_join, stacks_of
from halfbyte.kernels.cuda.step import Step
from halfbyte.kernels.cuda.variants import CHOICES, EXPERT_ROWS, THREADS, TILE, expert_kernel
from halfbyte.kernels.cuda.workspace import Workspace
from halfbyte.kernels.errors import BackendError
from halfbyte.kernels.fusing import ACTIVATIONS
from halfbyte.kernels.ops import Experts, Projection

MOST_EXPERTS = 2048  # `route` holds them in shared memory
PASS_BYTES = 256 << 20  # of scratch memory; a step whose choices need more is taken in passes
MOST_SPLITS = 8
LEAST_STAGES = 2  # in a split


class _Products:
    """Linears of every expert that read the same input, and whose results lie side by side."""

    def __init__(self, workspace: Workspace, *linears: Sequence[Sequence[Projection]]) -> None:
        self.stacks: list[tuple[int, Stack]] = []  # each with its first column in the results
        self.stride = 0
        for experts in linears:
            self.stacks += [(self.stride, stack) for stack in stacks_of(workspace.gpu, experts)]
            self.stride += self.stacks[-1][1].tiles * TILE
        inputs = linears[0][0][0].weight.shape[1]
        self.inputs = inputs + -inputs % TILE
        self.reordered_inputs = max((one.orders is not None) * one.stages * TILE for _, one in self.stacks)
        # So many choices give each multiprocessor two blocks.
        self.filling_choices = 2 * workspace.gpu.card.processors // (self.stride // TILE)

    def splits(self, choices: int) -> int:
        most = min(MOST_SPLITS, self.inputs // TILE // LEAST_STAGES)
        return max(1, min(most, self.filling_choices // choices))


class _Input(NamedTuple):
    """What lies in the workspace's `halves`."""

    choices_per_row: int
    scales: Tensor


class CudaExperts:
    def __init__(self, op: Experts, workspace: Workspace) -> None:
        gpu, experts, routing = workspace.gpu, op.experts, op.routing
        if len(experts) > MOST_EXPERTS:
            raise BackendError(
                f"the CUDA kernels take up to {MOST_EXPERTS} experts in a layer, not {len(experts)}; "
                "add --kernels reference"
            )
        self._gpu, self._workspace = gpu, workspace
        self._experts, self._chosen, self._adds = len(experts), routing.chosen, op.accumulate
        self.out, self._out, self._logits = op.out, workspace.buffer(op.out), workspace.buffer(op.logits)
        self._inner = inner = experts[0].gate.weight.shape[0]
        if all(can_join(expert.gate.weight, expert.up.weight) for expert in experts):
            self._ups, up_column = _Products(workspace, [(one.gate, one.up) for one in experts]), inner
        else:
            self._ups = _Products(workspace, [(one.gate,) for one in experts], [(one.up,) for one in experts])
            up_column = self._ups.stride // 2
        self._downs = _Products(workspace, [(one.down,) for one in experts])
        self.stacks = [stack for products in (self._ups, self._downs) for _, stack in products.stacks]
        self.weight_bytes = sum(stack.nbytes for stack in self.stacks) * routing.chosen // len(experts)

        self._input = CudaInput(op.x, op.norm, workspace, None, self._ups.inputs)
        self._activation = (
            *(up_column, inner, ACTIVATIONS.index(op.activation)),
            *(op.limit is not None, float(op.limit or 0)),
        )
        bias, expert_scales = (
            None if values is None else gpu.keep(values, torch.float32)
            for values in (routing.bias, routing.expert_scales)
        )
        self._routing = (
            *(len(experts), routing.chosen, routing.scoring == "sigmoid", routing.normalize),
            *(float(routing.scale), bias, routing.groups, routing.chosen_groups, expert_scales),
        )
        self._pass_rows = self._reserve()
        self._dispatch = workspace.dispatch(len(experts), routing.chosen, self._pass_rows)

    def _reserve(self) -> int:
        """Reserves scratch memory for one pass, and gives its rows."""
        workspace, chosen, both = self._workspace, self._chosen, (self._ups, self._downs)
        halves = max(self._ups.inputs, chosen * self._downs.inputs)
        reordered = chosen * max(products.reordered_inputs for products in both)
        results = chosen * max(products.stride for products in both)
        most = max(1, PASS_BYTES // (2 * halves + 2 * reordered + 4 * results))
        rows = -(-workspace.max_rows // -(-workspace.max_rows // most))  # in equal passes
        workspace.halves.reserve(rows * halves)
        workspace.weights.reserve(rows * reordered)
        for products in both:
            workspace.sums.reserve(max(rows * chosen, products.filling_choices) * products.stride)
        return rows

    def run(self, step: Step, rows: int) -> None:
        for first in range(0, rows, self._pass_rows):
            self._run_pass(step, first, min(self._pass_rows, rows - first))

    def _run_pass(self, step: Step, first: int, rows: int) -> None:
        workspace, dispatch, ups, downs = self._workspace, self._dispatch, self._ups, self._downs
        choices, results = rows * self._chosen, workspace.sums.tensor
        few, many = EXPERT_ROWS
        block_rows = few if choices <= few * self._experts else many

        padded = self._experts + -self._experts % 4
        arguments: tuple[Argument, ...] = (
            *(self._logits[first:], *self._routing, step.live_rows, first, block_rows),
            *(dispatch.experts, dispatch.weights, *dispatch.arguments()),
        )
        self._launch("route", (rows,), min(512, padded + -padded % 32), 16 * padded, arguments)
        self._input.prepare(rows, first=first)
        self._multiply(ups, _Input(self._chosen, workspace.row_scales), choices, block_rows)

        arguments = (
            *(results, ups.splits(choices), ups.stride, *self._activation),
            *(dispatch.experts, workspace.halves.tensor, downs.inputs, dispatch.scales),
        )
        self._launch("expand", (choices,), row_threads(self._inner), ROW_SHARED_BYTES, arguments)
        self._multiply(downs, _Input(1, dispatch.scales), choices, block_rows)

        arguments = (
            *(results, downs.splits(choices), downs.stride, self._chosen, dispatch.experts, dispatch.weights),
            *(self._out[first:], self.out.width, self._adds, dispatch.counts, self._experts),
        )
        self._launch("combine", (-(-self.out.width // COLUMN_THREADS), rows), COLUMN_THREADS, 0, arguments)

    def _multiply(self, products: _Products, source: _Input, choices: int, block_rows: int) -> None:
        workspace, dispatch = self._workspace, self._dispatch
        most_jobs = min(choices, self._experts + choices // block_rows)
        for column, stack in products.stacks:
            x = workspace.halves.tensor, source.choices_per_row
            if stack.orders is not None:
                places, to = stack.stages * TILE, workspace.weights.tensor
                own = (dispatch.experts, stack.members, stack.orders, places, to)
                grid = (choices, -(-places // COLUMN_THREADS))
                self._launch("reorder", grid, COLUMN_THREADS, 0, (x[0], products.inputs, x[1], *own))
                x = to, 1
            kernel = expert_kernel(stack.bits, stack.stage_bytes, block_rows, self._gpu.card.capability)
            arguments = (
                *stack.arguments,
                # JOB_PARAMETERS in csrc/experts/job.cuh
                *(*x, source.scales, source.choices_per_row, stack.members, stack.gains, stack.biases),
                stack.stages,
                *kernel.settings,
                *(workspace.sums.tensor[column:], choices, products.stride),
                *dispatch.arguments(),
            )
            sizes = (most_jobs, stack.tiles, products.splits(choices)), THREADS, kernel.shared_bytes
            self._gpu.launch(Launch(kernel.variant, kernel.name, *sizes, arguments, kernel.most_shared_bytes))

    def _launch(
        self,
        kernel: str,
        grid: tuple[int, ...],
        threads: int,
        shared_bytes: int,
        arguments: Sequence[Argument],
    ) -> None:
        self._gpu.launch(Launch(CHOICES, kernel, grid, threads, shared_bytes, arguments))
