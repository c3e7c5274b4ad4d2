"""Records ops in a native program, which replays them with the GIL released."""

from collections.abc import Iterable
from types import ModuleType
from typing import Any, assert_never

import torch
from numpy.typing import NDArray
from torch import Tensor

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.batch import Batch
from halfbyte.kernels.cpu.matrices import PackedMatrix, as_bytes, join_outputs, pack_matrix
from halfbyte.kernels.fusing import ACTIVATIONS, Run, runs_of
from halfbyte.kernels.ops import (
    Attention,
    Buffer,
    Callback,
    KeepOutputRows,
    Linear,
    Lookup,
    Norm,
    Normalize,
    Op,
    Rotary,
)
from halfbyte.kernels.rotary import rotary_table
from halfbyte.kernels.weight import QuantizedWeight, Weight

TABLE_TYPES = (torch.float16, torch.bfloat16, torch.float32)  # as in csrc/program.h


class CpuProgram:
    def __init__(self, native: ModuleType, team: object, ops: Iterable[Op], limits: Limits) -> None:
        self._native = native
        self._limits = limits
        self._handle = native.new_program(team, limits.max_rows, limits.max_positions, limits.pages)
        self._buffers: dict[Buffer, Tensor] = {}
        self._rotary_tables: dict[Rotary, Tensor] = {}
        self._callbacks: list[Callback] = []  # each ends a stretch of native ops
        self._tied: dict[Weight, PackedMatrix] = {}  # by identity, while recording
        self.weight_bytes = 0
        for op in ops:
            self._record(op)
        self._tied.clear()

    def buffer(self, buffer: Buffer) -> Tensor:
        if buffer not in self._buffers:
            self._buffers[buffer] = torch.empty(self._limits.max_rows, buffer.width, dtype=torch.float32)
        return self._buffers[buffer]

    def run(self, batch: Batch) -> None:
        arrays = batch.tokens, batch.positions, batch.starts, batch.page_table, batch.output_rows
        for stretch, op in enumerate(self._callbacks):
            if not (rows := self._native.run(self._handle, *arrays, stretch)):
                return
            op.function(self.buffer(op.buffer)[:rows])
        self._native.run(self._handle, *arrays, len(self._callbacks))

    def _record(self, op: Op) -> None:
        match op:
            case Lookup():
                self._record_lookup(op)
            case Linear():
                for run in runs_of(op):
                    self._record_product(op, run)
            case Normalize():
                self._native.add_normalize(self._handle, self._pair(op.x), self._pair(op.out), _norm(op.norm))
            case Attention():
                self._record_attention(op)
            case KeepOutputRows():
                self._native.add_keep_output_rows(self._handle, [self._pair(buffer) for buffer in op.buffers])
            case Callback():
                self._native.add_pause(self._handle)
                self._callbacks.append(op)
            case _:
                assert_never(op)

    def _record_lookup(self, op: Lookup) -> None:
        table, out, entries = op.table, self._pair(op.out), op.table.shape[0]
        if isinstance(table, QuantizedWeight) or op.tied:
            packed = pack_matrix(self._native, self._handle, [table], gated=False)
            if op.tied:
                self._tied[table] = packed
            self._native.add_matrix_lookup(self._handle, out, packed.number, entries, op.by_position)
        else:
            kind = TABLE_TYPES.index(table.dtype)
            self._native.add_lookup(self._handle, out, as_bytes(table.clone()), entries, kind, op.by_position)

    def _record_product(self, op: Linear, run: Run) -> None:
        biases, weights = run.biases(), [part.weight for part in run.parts]
        tied = self._tied.get(weights[0]) if len(weights) == 1 else None
        matrix, size = tied or pack_matrix(self._native, self._handle, weights, run.gated)
        self.weight_bytes += size
        self._native.add_linear(
            self._handle,
            self._pair(op.x),
            self._pair(op.out),
            run.first_column,
            run.outputs,
            matrix,
            _norm(op.norm),
            as_bytes(join_outputs(biases, 0, run.gated)) if biases else None,
            ACTIVATIONS.index(run.activation),
            run.gated,
            int(run.combine),
        )

    def _record_attention(self, op: Attention) -> None:
        rotary = op.rotary or Rotary(())
        if rotary not in self._rotary_tables:
            self._rotary_tables[rotary] = rotary_table(rotary, torch.arange(self._limits.max_positions))
        self._native.add_attention(
            self._handle,
            self._pair(op.qkv),
            self._pair(op.out),
            op.heads,
            op.kv_heads,
            op.head_dim,
            op.scale,
            min(op.window or self._limits.max_positions, self._limits.max_positions),
            self._rotary_tables[rotary].numpy(),
            len(rotary.frequencies),
            rotary.interleaved,
            _norm(op.query_norm),
            _norm(op.key_norm),
            op.softcap or 0.0,
            None if op.sinks is None else as_bytes(op.sinks.float()),
        )

    def _pair(self, buffer: Buffer) -> tuple[NDArray[Any], int]:
        return self.buffer(buffer).numpy(), buffer.width


def _norm(norm: Norm | None) -> tuple[NDArray[Any], NDArray[Any] | None, bool, float] | None:
    if norm is None:
        return None
    bias = None if norm.bias is None else as_bytes(norm.bias.float())
    return as_bytes(norm.weight.float()), bias, norm.kind == "layer", norm.eps
