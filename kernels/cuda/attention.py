"""An Attention op: one launch for the rows of short spans, and two for all of a step's prompts."""

import math
from collections.abc import Mapping
from itertools import chain

import torch
from torch import Tensor

from halfbyte.kernels.batch import PAGE_TOKENS
from halfbyte.kernels.cuda.gpu import Argument, Launch
from halfbyte.kernels.cuda.rows import CudaNorm, norm_arguments
from halfbyte.kernels.cuda.step import Step
from halfbyte.kernels.cuda.variants import HEAD_WIDTHS, THREADS, append_variant, decode_kernel, prompt_kernel
from halfbyte.kernels.cuda.workspace import MOST_SPLIT_BLOCKS, Destination, Moments, Workspace, next_arguments
from halfbyte.kernels.errors import BackendError
from halfbyte.kernels.kv_growth import held_pages, lengthened
from halfbyte.kernels.ops import KV_STEP_BYTES, Attention

MOST_SPLITS = 32


class CudaAttention:
    """`lent` has the program's earlier ops that lend their pages, by name."""

    _own_cache: Tensor  # with PAGE_TOKENS rows for each page, which is laid out as in csrc/pages.cuh

    def __init__(self, op: Attention, workspace: Workspace, lent: Mapping[str, "CudaAttention"]) -> None:
        gpu, limits = workspace.gpu, workspace.limits
        self._gpu, self._workspace, self.op = gpu, workspace, op
        self._qkv, self._out = workspace.buffer(op.qkv), workspace.buffer(op.out)
        self._width = stored_width(op.head_dim)
        self.windowed, self._lender = op.window is not None, _lender_of(op, lent)
        self._sizes = (op.heads, op.kv_heads, op.head_dim, self._width)
        self._decode = decode_kernel(self._width, op.heads > op.kv_heads, limits.kv_bits)
        self._prompt = prompt_kernel(self._width, gpu.card.capability, limits.kv_bits)
        self._append = append_variant(limits.kv_bits)
        self._head_blocks = op.kv_heads * -(-(op.heads // op.kv_heads) // self._decode.heads)
        self._most_blocks = MOST_SPLIT_BLOCKS * gpu.card.processors
        self._softmax = (  # SOFTMAX_PARAMETERS in csrc/softmax.cuh
            min(op.window or limits.max_positions, limits.max_positions),
            float(op.scale),
            float(op.softcap or 0),
            None if op.sinks is None else gpu.keep(op.sinks, torch.float32),
        )
        rotary = op.rotary
        self._grid_pairs = rotary.grid_pairs if rotary else (0, 0)
        self.has_axes = any(self._grid_pairs)
        self._turn = (
            (workspace.rotary_tables.of(rotary), len(rotary.frequencies), rotary.interleaved)
            if rotary
            else (None, 0, 0)
        )
        growth = (float(op.query_growth.rate), op.query_growth.period) if op.query_growth else (0.0, 1)
        norms = (norm_arguments(CudaNorm.of(gpu, one)) for one in (op.query_norm, op.key_norm, op.value_norm))
        self._conversion = (*growth, *chain(*norms))
        self.out, self.destination, self._moments = op.out, Destination(), Moments()
        self.grows = limits.grows(op.window) and not self._lender
        pages = limits.pages_of(op.window)
        pages = held_pages(limits.promised_pages, pages) if self.grows else pages
        self._cache_type = torch.uint8 if limits.kv_bits == 8 else torch.float16
        cells = self._width + KV_STEP_BYTES * (limits.kv_bits == 8)
        self._cache_shape = 0 if self._lender else pages * PAGE_TOKENS, 2 * op.kv_heads * cells
        self.cache_bytes = self._cache_type.itemsize * math.prod(self._cache_shape)
        workspace.halves.reserve(limits.max_rows * op.heads * self._width)
        workspace.sums.reserve(self._most_blocks * self._decode.heads * (self._width + 4))

    def allocate(self) -> None:
        self._own_cache = self._gpu.empty(*self._cache_shape, dtype=self._cache_type)

    def grow(self, pages: int) -> None:
        """Moves the cache, so no graph that was recorded before may be replayed."""
        self._own_cache = lengthened(self._own_cache, pages * PAGE_TOKENS, self._gpu.empty)

    def page(self, index: int) -> Tensor:
        return self._own_cache.narrow(0, index * PAGE_TOKENS, PAGE_TOKENS)

    @property
    def _cache(self) -> Tensor:
        return self._lender._cache if self._lender else self._own_cache

    def measure_output(self, centered: bool) -> Moments:
        """Makes decode steps write the moments of their results, always about zero."""
        if self._moments.values is None:
            self._moments = self._workspace.moments(self._head_blocks * THREADS // 32)
        return self._moments

    def run(self, step: Step, rows: int) -> None:
        if step.prompt_count:
            self._attend_prompts(step, rows)
        if step.job_count:
            self._attend_rows(step)

    def _head_arguments(self, step: Step) -> tuple[Argument, ...]:
        """HEAD_PARAMETERS in csrc/heads.cuh."""
        turn = *self._turn, step.rotary_positions if self.has_axes else None, *self._grid_pairs
        return self._qkv, self._cache, *self._sizes, self._lender is None, *turn, *self._conversion

    def _attend_rows(self, step: Step) -> None:
        kernel, workspace = self._decode, self._workspace
        splits = max(1, min(MOST_SPLITS, self._most_blocks // (self._head_blocks * step.job_count)))
        pages = (step.jobs(self.windowed), step.page_tables)
        own = (*pages, self._out, kernel.lanes, workspace.sums.tensor, workspace.tickets)
        handed = (self._moments, self.destination) if step.hands_on else (Moments(), Destination())
        arguments = (*own, *self._softmax, *self._head_arguments(step), *next_arguments(*handed))
        grid = (splits, self._head_blocks, step.job_count)
        self._gpu.launch(Launch(kernel.variant, "attend", grid, THREADS, kernel.shared_bytes, arguments))

    def _attend_prompts(self, step: Step, rows: int) -> None:
        op, kernel, queries = self.op, self._prompt, self._workspace.halves.tensor
        arguments = (step.positions, step.places(self.windowed), queries, *self._head_arguments(step))
        grid = (-(-(op.qkv.width // op.head_dim) // 4), rows)
        self._gpu.launch(Launch(self._append, "append", grid, THREADS, 0, arguments))

        prompts = step.jobs(self.windowed)[4 * step.job_count :]
        last_seen = step.last_seen if op.both_ways and step.pictures.last_seen is not None else None
        tensors = (prompts, step.page_tables, last_seen, queries, self._cache, self._out)
        arguments = (*tensors, *self._sizes, *self._softmax)
        blocks = -(-step.longest_span * (op.heads // op.kv_heads) // kernel.queries)
        grid = (blocks * op.kv_heads, step.prompt_count)
        self._gpu.launch(
            Launch(kernel.variant, "attend_prompts", grid, THREADS, kernel.shared_bytes, arguments)
        )


def stored_width(head_dim: int) -> int:
    """A head's dimensions, with their padding."""
    if head_dim > HEAD_WIDTHS[-1]:
        raise BackendError(
            f"the CUDA kernels take heads of up to {HEAD_WIDTHS[-1]} dimensions, not {head_dim}; "
            "add --kernels reference"
        )
    return head_dim + -head_dim % 8


def _lender_of(op: Attention, lent: Mapping[str, CudaAttention]) -> CudaAttention | None:
    if not op.borrows:
        return None
    lender = lent.get(op.borrows)
    if lender is None or any(
        getattr(lender.op, name) != getattr(op, name) for name in ("kv_heads", "head_dim", "window")
    ):
        raise ValueError(f"no earlier attention with the same KV heads and window lends {op.borrows!r}")
    return lender
