"""Records ops in a native program, which replays them with the GIL released."""

from collections.abc import Iterable
from types import ModuleType
from typing import Any, NamedTuple, assert_never

import torch
from numpy.typing import NDArray
from torch import Tensor

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.batch import Batch
from halfbyte.kernels.cpu.adapters import CpuAdapters
from halfbyte.kernels.cpu.matrices import PackedMatrix, as_bytes, join_outputs, pack_matrix
from halfbyte.kernels.cpu.transfer import NativeTransfer
from halfbyte.kernels.fusing import ACTIVATIONS, Combine, Run, gated_runs, runs_of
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
    Multiply,
    Norm,
    Normalize,
    Op,
    Paste,
    QueryGrowth,
    Rotary,
    Scale,
    Section,
    stretches_in,
)
from halfbyte.kernels.rotary_tables import RotaryTables
from halfbyte.kernels.weight import QuantizedWeight, Weight

TABLE_TYPES = (torch.float16, torch.bfloat16, torch.float32)  # as in csrc/program.h


class Product(NamedTuple):
    fields: tuple[object, ...]  # as parse_product in csrc/python/ops.h takes them
    nbytes: int


class CpuProgram:
    def __init__(self, native: ModuleType, team: object, ops: Iterable[Op], limits: Limits) -> None:
        self._native = native
        self._limits = limits
        self._handle = native.new_program(
            team, limits.max_rows, limits.max_positions, limits.pages, limits.pages_of(window=1), limits.slots
        )
        self._buffers: dict[Buffer, Tensor] = {}
        self._rotary_tables = RotaryTables(limits.max_positions, torch.empty)
        self._endings: list[Callback | Section] = []  # of every stretch of native ops but the last
        self._tied: dict[Weight, PackedMatrix] = {}  # by identity, while recording
        self._lenders: dict[str, int] = {}  # the native op that has each name's pages
        self._adapters = CpuAdapters(native, self._handle)
        self.weight_bytes = 0
        for op in ops:
            self._record(op)
        self._tied.clear()

    def buffer(self, buffer: Buffer) -> Tensor:
        if buffer not in self._buffers:
            self._buffers[buffer] = torch.empty(self._limits.max_rows, buffer.width, dtype=torch.float32)
        return self._buffers[buffer]

    def run(self, batch: Batch) -> None:
        self._rotary_tables.cover(batch)
        pictures = batch.pictures
        arrays = (
            batch.tokens,
            batch.positions,
            batch.starts,
            batch.page_table,
            batch.output_rows,
            batch.window_table,
            batch.slots,
            batch.saves,
            (pictures.pasted, pictures.values, pictures.rotary_positions, pictures.last_seen),
        )
        adapters = self._adapters.arguments(batch)
        for stretch, callback in stretches_in(batch.kind, self._endings):
            if not (rows := self._native.run(self._handle, *arrays, stretch, *adapters)):
                return
            if callback:
                callback.function(self.buffer(callback.buffer)[:rows])

    def transfer(self) -> NativeTransfer:
        return NativeTransfer(self._native, self._handle, self._limits)

    def _record(self, op: Op) -> None:
        match op:
            case Lookup():
                self._record_lookup(op)
            case Paste():
                self._native.add_paste(self._handle, self._pair(op.out), op.level)
            case Linear():
                self._record_linear(op)
            case Normalize():
                x, out, width = self._pair(op.x), self._pair(op.out), len(op.norm.weight)
                self._native.add_normalize(self._handle, x, out, _norm(op.norm), width, op.accumulate)
            case Scale():
                self._native.add_scale(self._handle, self._pair(op.out), op.factor, op.cap or 0.0)
            case Multiply():
                out, by = self._pair(op.out), self._pair(op.by)
                self._native.add_multiply(self._handle, out, by, op.first_column, op.sigmoid)
            case Experts():
                self._record_experts(op)
            case Convolve():
                self._record_convolution(op)
            case DeltaRule():
                self._record_delta_rule(op)
            case Attention():
                self._record_attention(op)
            case EncoderAttention():
                qkv, out = self._pair(op.qkv), self._pair(op.out)
                self._native.add_encoder_attention(self._handle, qkv, out, op.heads, op.scale)
            case KeepOutputRows():
                self._native.add_keep_output_rows(self._handle, [self._pair(buffer) for buffer in op.buffers])
            case Callback() | Section():
                self._native.add_pause(self._handle)
                self._endings.append(op)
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

    def _pack(self, run: Run, half_precision: bool = False) -> Product:
        biases, weights = run.biases(), [part.weight for part in run.parts]
        tied = self._tied.get(weights[0]) if len(weights) == 1 else None
        matrix, size = tied or pack_matrix(self._native, self._handle, weights, run.gated, half_precision)
        bias = as_bytes(join_outputs(biases, 0, run.gated)) if biases else None
        activation = ACTIVATIONS.index(run.activation)
        return Product((matrix, run.outputs, bias, activation, run.gated, int(run.combine)), size)

    def _record_linear(self, op: Linear) -> None:
        x, out = self._pair(op.x), self._pair(op.out)
        for run in runs_of(op):
            product = self._pack(run, op.half_precision)
            self.weight_bytes += product.nbytes
            fields = x, out, run.first_column, _norm(op.norm), product.fields
            self._adapters.add_product(self._native.add_linear(self._handle, *fields), run)

    def _record_experts(self, op: Experts) -> None:
        experts, size, routing = [], 0, op.routing
        for expert in op.experts:
            runs = *gated_runs(expert.gate, expert.up, op.activation), Run([expert.down], None, Combine.STORE)
            gate, *up, down = products = [self._pack(run) for run in runs]
            experts.append((gate.fields, up[0].fields if up else None, down.fields))
            size += sum(product.nbytes for product in products)
        self.weight_bytes += size * routing.chosen // len(experts)
        counts = routing.chosen, routing.groups, routing.chosen_groups
        weighing = routing.scoring == "sigmoid", routing.normalize, routing.scale
        self._native.add_experts(
            self._handle,
            *map(self._pair, (op.x, op.logits, op.out)),
            _norm(op.norm),
            (*counts, *weighing, _floats(routing.bias), _floats(routing.expert_scales)),
            experts,
            op.limit is not None,
            op.limit or 0.0,
            op.accumulate,
        )

    def _record_attention(self, op: Attention) -> None:
        rotary = op.rotary or Rotary(())
        if op.borrows and op.borrows not in self._lenders:
            raise ValueError(f"no earlier attention of this program lends the pages {op.borrows!r}")
        growth = op.query_growth or QueryGrowth(0.0, 1)
        number = self._native.add_attention(
            self._handle,
            self._pair(op.qkv),
            self._pair(op.out),
            op.heads,
            op.kv_heads,
            op.head_dim,
            op.scale,
            min(op.window or self._limits.max_positions, self._limits.max_positions),
            self._rotary_tables.of(rotary).numpy(),
            len(rotary.frequencies),
            rotary.interleaved,
            _norm(op.query_norm),
            _norm(op.key_norm),
            _norm(op.value_norm),
            op.softcap or 0.0,
            _floats(op.sinks),
            growth.rate,
            growth.period,
            op.window is not None,
            self._lenders[op.borrows] if op.borrows else -1,
            *rotary.grid_pairs,
            op.both_ways,
            self._limits.kv_bits,
        )
        if op.lends:
            self._lenders[op.lends] = number

    def _record_convolution(self, op: Convolve) -> None:
        self._native.add_convolve(
            self._handle,
            self._pair(op.x),
            self._pair(op.out),
            op.weight.shape[1],
            _floats(op.weight.T),
            _floats(op.bias),
            ACTIVATIONS.index(op.activation),
        )

    def _record_delta_rule(self, op: DeltaRule) -> None:
        self._native.add_delta_rule(
            self._handle,
            *map(self._pair, (op.qkv, op.gates, op.out)),
            op.key_heads,
            op.value_heads,
            op.key_dim,
            op.value_dim,
            _floats(op.decay),
            _floats(op.decay_bias),
            _norm(op.norm),
            op.cycled,
        )

    def _pair(self, buffer: Buffer) -> tuple[NDArray[Any], int]:
        return self.buffer(buffer).numpy(), buffer.width


def _floats(values: Tensor | None) -> NDArray[Any] | None:
    return None if values is None else as_bytes(values.float())


def _norm(norm: Norm | None) -> tuple[NDArray[Any], NDArray[Any] | None, bool, float] | None:
    if norm is None:
        return None
    return as_bytes(norm.weight.float()), _floats(norm.bias), norm.kind == "layer", norm.eps
