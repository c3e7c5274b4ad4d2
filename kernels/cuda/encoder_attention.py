"""An EncoderAttention op: the two launches for prompts, on a scratch cache with a slot for each row."""

import torch

from halfbyte.kernels.cuda.attention import stored_width
from halfbyte.kernels.cuda.gpu import Launch
from halfbyte.kernels.cuda.rows import norm_arguments
from halfbyte.kernels.cuda.step import Step
from halfbyte.kernels.cuda.variants import THREADS, append_variant, prompt_kernel
from halfbyte.kernels.cuda.workspace import Workspace
from halfbyte.kernels.ops import EncoderAttention

# Heads are not rotated, scaled or normed.
AS_THEY_ARE = (True, None, 0, 0, None, 0, 0, 0.0, 1, *norm_arguments(None) * 3)
BOTH_WAYS = 0  # as a window in csrc/prompt.cu


class CudaEncoderAttention:
    def __init__(self, op: EncoderAttention, workspace: Workspace) -> None:
        gpu, rows, width = workspace.gpu, workspace.limits.max_rows, stored_width(op.head_dim)
        self._workspace, self._op, self.out = workspace, op, op.out
        self._qkv, self._out = workspace.buffer(op.qkv), workspace.buffer(op.out)
        self._sizes = (op.heads, op.heads, op.head_dim, width)
        self._kernel = prompt_kernel(width, gpu.card.capability)
        self._in_order = gpu.keep(torch.arange(rows, dtype=torch.int32))  # each row's slot, and each page
        self._query_halves = rows * op.heads * width
        workspace.halves.reserve(3 * self._query_halves)

    def run(self, step: Step, rows: int) -> None:
        gpu, kernel, heads, in_order = self._workspace.gpu, self._kernel, self._op.heads, self._in_order
        queries = self._workspace.halves.tensor
        cache = queries[self._query_halves :]
        converting = (in_order, in_order, queries, self._qkv, cache, *self._sizes, *AS_THEY_ARE)
        gpu.launch(Launch(append_variant(), "append", (-(-3 * heads // 4), rows), THREADS, 0, converting))

        softmax = (BOTH_WAYS, float(self._op.scale), 0.0, None)
        attending = (step.sequences, in_order, None, queries, cache, self._out, *self._sizes, *softmax)
        grid = (-(-step.longest_span // kernel.queries) * heads, step.span_count)
        gpu.launch(Launch(kernel.variant, "attend_prompts", grid, THREADS, kernel.shared_bytes, attending))
