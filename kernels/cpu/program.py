"""Records ops in a native program, which replays them with the GIL released."""

from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any, assert_never

import torch
from numpy.typing import NDArray
from torch import Tensor

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.batch import Batch
from halfbyte.kernels.cpu.matrices import input_blocks, join_outputs, to_halves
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
        self.weight_bytes = 0
        for op in ops:
            self._record(op)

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
                assert isinstance(op.table, Tensor)
                kind, table = TABLE_TYPES.index(op.table.dtype), _bytes(op.table.clone())
                out = self._pair(op.out)
                self._native.add_lookup(self._handle, out, table, len(op.table), kind, op.by_position)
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

    def _record_product(self, op: Linear, run: Run) -> None:
        biases = run.biases()
        matrix, size = self._pack([part.weight for part in run.parts], run.gated)
        self.weight_bytes += size
        self._native.add_linear(
            self._handle,
            self._pair(op.x),
            self._pair(op.out),
            run.first_column,
            run.outputs,
            matrix,
            _norm(op.norm),
            _bytes(join_outputs(biases, 0, run.gated)) if biases else None,
            ACTIVATIONS.index(run.activation),
            run.gated,
            int(run.combine),
        )

    def _pack(self, weights: Sequence[Weight], gated: bool) -> tuple[int, int]:
        """Weights of one layout become one native matrix. Gives its index and its size in bytes."""
        if floats := [weight for weight in weights if isinstance(weight, Tensor)]:
            halves, gain = to_halves(join_outputs(floats, 0, gated))
            return self._native.add_half_matrix(
                self._handle, halves.shape[1], len(halves), gain, _bytes(halves)
            )
        parts = [weight for weight in weights if isinstance(weight, QuantizedWeight)]
        scales, gain = to_halves(join_outputs([part.scales for part in parts], 1, gated))
        group_blocks, order = input_blocks(parts[0])
        return self._native.add_quantized_matrix(
            self._handle,
            parts[0].in_features,
            scales.shape[1],
            gain,
            parts[0].bits,
            _bytes(join_outputs([part.codes for part in parts], 1, gated)),
            _bytes(scales),
            _bytes(join_outputs([part.zero_points for part in parts], 1, gated)),
            _bytes(group_blocks),
            None if order is None else _bytes(order),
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
            None if op.sinks is None else _bytes(op.sinks.float()),
        )

    def _pair(self, buffer: Buffer) -> tuple[NDArray[Any], int]:
        return self.buffer(buffer).numpy(), buffer.width


def _bytes(tensor: Tensor) -> NDArray[Any]:
    return tensor.detach().contiguous().flatten().view(torch.uint8).numpy()


def _norm(norm: Norm | None) -> tuple[NDArray[Any], NDArray[Any] | None, bool, float] | None:
    if norm is None:
        return None
    bias = None if norm.bias is None else _bytes(norm.bias.float())
    return _bytes(norm.weight.float()), bias, norm.kind == "layer", norm.eps
