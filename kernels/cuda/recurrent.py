"""The ops with a recurrent state: Convolve in one launch, and DeltaRule in two (csrc/recurrent.cu)."""

import math

import torch
from torch import Tensor

from halfbyte.kernels.cuda.gpu import Argument, Launch
from halfbyte.kernels.cuda.rows import CudaNorm, norm_arguments
from halfbyte.kernels.cuda.step import GRAPH_ROWS, Step
from halfbyte.kernels.cuda.variants import RECURRENT, THREADS
from halfbyte.kernels.cuda.workspace import Workspace
from halfbyte.kernels.errors import BackendError
from halfbyte.kernels.fusing import ACTIVATIONS
from halfbyte.kernels.ops import Convolve, DeltaRule

MOST_KEY_DIM = 128
DELTA_COLUMNS = 16  # of the state in a block, and tokens in its shared memory
DELTA_SHARED_BYTES = 4 * DELTA_COLUMNS * (2 * MOST_KEY_DIM + DELTA_COLUMNS + 4)


class CudaRecurrence:
    """What the two share: a float32 state of one shape in each slot."""

    _states: Tensor

    def __init__(self, op: Convolve | DeltaRule, workspace: Workspace, *state_shape: int) -> None:
        self._gpu, self._shape = workspace.gpu, (workspace.limits.slots, *state_shape)
        self.out, self._out = op.out, workspace.buffer(op.out)
        self.cache_bytes = 4 * math.prod(self._shape)

    def allocate(self) -> None:
        self._states = self._gpu.empty(*self._shape)

    def slot(self, index: int) -> Tensor:
        return self._states[index]


class CudaConvolve(CudaRecurrence):
    def __init__(self, op: Convolve, workspace: Workspace) -> None:
        gpu, (width, taps) = workspace.gpu, op.weight.shape
        super().__init__(op, workspace, taps - 1, width)
        self._chunk = max(GRAPH_ROWS, taps)
        self._arguments = (
            *(workspace.buffer(op.x), op.x.width, self._out, width, gpu.keep(op.weight.T, torch.float32)),
            None if op.bias is None else gpu.keep(op.bias, torch.float32),
            *(taps, ACTIVATIONS.index(op.activation), self._chunk),
        )

    def run(self, step: Step, rows: int) -> None:
        grid = (-(-self.out.width // THREADS), step.span_count, -(-step.longest_span // self._chunk))
        arguments = (step.spans, step.saves, self._states, *self._arguments)
        self._gpu.launch(Launch(RECURRENT, "convolve", grid, THREADS, 0, arguments))


class CudaDeltaRule(CudaRecurrence):
    def __init__(self, op: DeltaRule, workspace: Workspace) -> None:
        if op.key_dim > MOST_KEY_DIM:
            raise BackendError(
                f"the CUDA kernels take the delta rule's keys of up to {MOST_KEY_DIM} dimensions, "
                f"not {op.key_dim}; add --kernels reference"
            )
        gpu, heads, width = workspace.gpu, op.value_heads, op.gates.width
        super().__init__(op, workspace, heads, op.value_dim, op.key_dim + -op.key_dim % 4)
        self._heads, self._column_blocks = heads, -(-op.value_dim // DELTA_COLUMNS)
        z = workspace.buffer(op.gates)[:, width - 2 * heads - op.out.width :]
        self._rule_arguments: tuple[Argument, ...] = (
            *(workspace.buffer(op.qkv), z[:, op.out.width :], width, self._out),
            *(op.key_heads, op.key_dim, op.value_dim, op.cycled),
            *(gpu.keep(values, torch.float32) for values in (op.decay, op.decay_bias)),
        )
        norm = norm_arguments(CudaNorm.of(gpu, op.norm))
        self._gate_arguments = (self._out, z, width, heads, op.value_dim, *norm)

    def run(self, step: Step, rows: int) -> None:
        grid = (self._column_blocks, step.span_count, self._heads)
        arguments = (step.spans, step.saves, self._states, *self._rule_arguments)
        self._gpu.launch(Launch(RECURRENT, "delta_rule", grid, THREADS, DELTA_SHARED_BYTES, arguments))
        warps = (-(-self._heads * 32 // THREADS), rows)
        self._gpu.launch(Launch(RECURRENT, "gate_heads", warps, THREADS, 0, self._gate_arguments))
