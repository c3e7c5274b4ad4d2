"""Runs ops on one card, without waiting for it. Decode steps replay as CUDA graphs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import assert_never

import numpy as np
from torch import Tensor

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.batch import Batch
from halfbyte.kernels.cuda.adapters import CudaAdapters
from halfbyte.kernels.cuda.attention import CudaAttention
from halfbyte.kernels.cuda.encoder_attention import CudaEncoderAttention
from halfbyte.kernels.cuda.experts import CudaExperts
from halfbyte.kernels.cuda.gpu import Gpu, Work
from halfbyte.kernels.cuda.handoff import CudaOp, link
from halfbyte.kernels.cuda.linear import Product, products
from halfbyte.kernels.cuda.matrices import TiledMatrix
from halfbyte.kernels.cuda.recurrent import CudaConvolve, CudaDeltaRule
from halfbyte.kernels.cuda.repacker import Repacker
from halfbyte.kernels.cuda.rows import (
    CudaElementwise,
    CudaKeepOutputRows,
    CudaLookup,
    CudaNormalize,
    CudaPaste,
)
from halfbyte.kernels.cuda.step import Step, most_outputs
from halfbyte.kernels.cuda.variants import fused_rows
from halfbyte.kernels.cuda.workspace import Scratch, Workspace
from halfbyte.kernels.gpu_memory import explained_shortage
from halfbyte.kernels.kv_growth import held_pages
from halfbyte.kernels.ops import (
    Attention,
    Buffer,
    Callback,
    Convolve,
    DeltaRule,
    EncoderAttention,
    Experts,
    KeepOutputRows,
    Linear,
    Lookup,
    MixerOp,
    Multiply,
    Normalize,
    Op,
    Paste,
    RowOp,
    Scale,
    Section,
    stretches_in,
)
from halfbyte.kernels.tensor_transfer import TensorTransfer
from halfbyte.kernels.transfer import Kept

MOST_GRAPHS = 256  # in a stretch; each set of adapters has graphs of its own


@dataclass(frozen=True, slots=True)
class Paths:
    """How a backend's programs choose between ways to the same result."""

    most_fused_rows: int | None  # None times each shape of matrix
    graphs: bool
    timed: dict[tuple[int, ...], int] = field(default_factory=dict)  # by a step's rows and a shape


class CudaProgram:
    """A step may overwrite buffers' rows past those of its batch."""

    def __init__(self, gpu: Gpu, ops: Iterable[Op], limits: Limits, scratch: Scratch, paths: Paths) -> None:
        self._gpu, self._scratch, self._paths = gpu, scratch, paths
        block_rows = fused_rows(gpu.card.capability)[-1]
        handoff_rows = min(block_rows, paths.most_fused_rows or block_rows)  # cuBLAS hands nothing on
        with explained_shortage(gpu.device, "the weights"):
            self._workspace = Workspace(gpu, limits, scratch, handoff_rows)
            self._stretches = list(self._split(ops))
            with gpu.active():
                for stretch, _ in self._stretches:
                    link(stretch, self._workspace)
        self._ops = [op for stretch, _ in self._stretches for op in stretch]
        self._keeping = {
            index
            for index, (stretch, _) in enumerate(self._stretches)
            if any(isinstance(op, CudaKeepOutputRows) for op in stretch)
        }
        mixers = [op for op in self._ops if isinstance(op, CudaAttention | CudaConvolve | CudaDeltaRule)]
        windowed = {op.windowed for op in mixers if isinstance(op, CudaAttention)}
        recurrent = any(not isinstance(op, CudaAttention) for op in mixers)
        encodes = any(isinstance(op, CudaEncoderAttention) for op in self._ops)
        has_axes = any(isinstance(op, CudaAttention) and op.has_axes for op in mixers)
        sees_ahead = any(isinstance(op, CudaAttention) and op.op.both_ways for op in mixers)
        self.lookups = [op for op in self._ops if isinstance(op, CudaLookup)]
        self.products = [op for op in self._ops if isinstance(op, Product)]
        self.experts = [op for op in self._ops if isinstance(op, CudaExperts)]
        self.weight_bytes = sum(product.matrix.nbytes for product in self.products)
        self.weight_bytes += sum(op.weight_bytes for op in self.experts)

        # These come last, when the temporaries of repacking are gone.
        needed = scratch.missing_bytes + sum(op.cache_bytes for op in mixers)
        with explained_shortage(gpu.device, "the KV cache and workspace", needed), gpu.active(), scratch.turn:
            scratch.allocate()
            self._step = Step(gpu, limits, windowed, recurrent, handoff_rows, encodes, has_axes, sees_ahead)
            self._choose_paths()
            for op in mixers:
                op.allocate()
        self._adapters = CudaAdapters(gpu, self.products, limits.max_rows)
        self._graphs: dict[tuple[int, ...], Work] = {}  # by stretch, rows and adapters
        self._graphs_moves = scratch.moves
        self._held_pages = held_pages(limits.promised_pages, limits.pages)

    def buffer(self, buffer: Buffer) -> Tensor:
        return self._workspace.buffer(buffer)

    def run(self, batch: Batch) -> None:
        step = self._step
        with explained_shortage(self._gpu.device, "a step"):
            step.load(batch)
            self._adapters.load(batch)
            self._workspace.rotary_tables.cover(batch)
            if step.used_pages > self._held_pages:
                self._grow(held_pages(step.used_pages, self._workspace.limits.pages))
            for lookup in self.lookups:
                entries = batch.positions if lookup.by_position else batch.tokens
                if entries.view(np.uint32).max() >= lookup.entries:
                    raise ValueError(
                        "no such position" if lookup.by_position else "a token is outside the vocabulary"
                    )
            rows, padded = len(batch.tokens), step.rows
            endings = (ending for _, ending in self._stretches if ending)
            for index, callback in stretches_in(batch.kind, endings):
                if self._stretches[index][0]:
                    with self._scratch.turn:
                        self._run_stretch(index, padded)
                if index in self._keeping:
                    rows, padded = len(batch.output_rows), step.outputs
                if not rows:
                    return
                if callback:
                    callback.function(self.buffer(callback.buffer)[:rows])

    def transfer(self) -> TensorTransfer:
        return TensorTransfer(self._workspace.limits, self._item)

    def _item(self, kind: Kept, index: int) -> list[Tensor]:
        if kind == Kept.SLOT:
            return [op.slot(index) for op in self._ops if isinstance(op, CudaConvolve | CudaDeltaRule)]
        limits = self._workspace.limits
        if kind == Kept.PAGE and index >= self._held_pages:
            self._grow(held_pages(index + 1, limits.pages))
        layers = (op for op in self._ops if isinstance(op, CudaAttention) and not op.op.borrows)
        return [op.page(index) for op in layers if limits.kind_of(op.op.window) == kind]

    def _grow(self, pages: int) -> None:
        """One layer at a time, so that only one is held twice."""
        self._graphs = {}
        with explained_shortage(self._gpu.device, "a longer KV cache"), self._scratch.turn:
            for op in self._ops:
                if isinstance(op, CudaAttention) and op.grows:
                    op.grow(pages)
        self._held_pages = pages

    def _run_stretch(self, index: int, rows: int) -> None:
        if self._graphs_moves != self._scratch.moves:  # a later program needed more
            self._graphs, self._graphs_moves = {}, self._scratch.moves
        key = index, rows, *self._adapters.numbers
        if not (self._step.replayable and self._paths.graphs):
            with self._gpu.active():
                self._launch(index, rows)
        elif graph := self._graphs.get(key):
            graph()
        else:
            if len(self._graphs) >= MOST_GRAPHS * len(self._stretches):
                del self._graphs[next(iter(self._graphs))]
            self._graphs[key] = self._gpu.record(lambda: self._launch(index, rows))

    def _launch(self, stretch: int, rows: int) -> None:
        for op in self._stretches[stretch][0]:
            if isinstance(op, Product) and (updates := self._adapters.updates(op)):
                op.run_adapted(rows, updates)
            else:
                op.run(self._step, rows)
            if isinstance(op, CudaKeepOutputRows):
                rows = self._step.outputs
                if not rows:
                    return

    def _split(self, ops: Iterable[Op]) -> Iterator[tuple[list[CudaOp], Callback | Section | None]]:
        """The stretches between the ops that a graph cannot hold, each with the one that ends it."""
        stretch: list[CudaOp] = []
        repacker, lent = Repacker(self._gpu), dict[str, CudaAttention]()
        for op in ops:
            if isinstance(op, Callback | Section):
                yield stretch, op
                stretch = []
            else:
                stretch += self._build(op, repacker, lent)
        yield stretch, None

    def _build(
        self,
        op: Lookup | Paste | RowOp | MixerOp | EncoderAttention | KeepOutputRows,
        repacker: Repacker,
        lent: dict[str, CudaAttention],
    ) -> Iterator[CudaOp]:
        match op:
            case Lookup():
                yield CudaLookup(op, self._workspace, repacker.embeddings(op))
            case Paste():
                yield CudaPaste(op, self._workspace)
            case Linear():
                yield from products(op, self._workspace, repacker)
            case Normalize():
                yield CudaNormalize(op, self._workspace)
            case Scale() | Multiply():
                yield CudaElementwise(op, self._workspace)
            case Experts():
                yield CudaExperts(op, self._workspace)
            case Attention():
                attention = CudaAttention(op, self._workspace, lent)
                if op.lends:
                    lent[op.lends] = attention
                yield attention
            case EncoderAttention():
                yield CudaEncoderAttention(op, self._workspace)
            case Convolve():
                yield CudaConvolve(op, self._workspace)
            case DeltaRule():
                yield CudaDeltaRule(op, self._workspace)
            case KeepOutputRows():
                yield CudaKeepOutputRows(op, self._workspace)
                self._workspace.max_rows = most_outputs(self._workspace.limits)
                self._workspace.on_output_rows = True
            case _:
                assert_never(op)

    def _choose_paths(self) -> None:
        """Times one matrix of each shape, unless the limit is given."""
        paths = self._paths
        for product in self.products:
            if isinstance(product.matrix, TiledMatrix):
                key = product.max_rows, *product.matrix.timing_key
                if key not in paths.timed:
                    paths.timed[key] = paths.most_fused_rows or product.measure_most_fused_rows()
                product.most_fused_rows = paths.timed[key]
