"""Interprets ops one by one, dequantizing each weight as it is used."""

from collections.abc import Iterable
from functools import partial
from itertools import pairwise
from typing import assert_never

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.batch import PAGE_TOKENS, Batch
from halfbyte.kernels.host import available_memory
from halfbyte.kernels.kv_growth import held_pages, lengthened
from halfbyte.kernels.ops import (
    KV_STEP_BYTES,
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
)
from halfbyte.kernels.pasting import paste
from halfbyte.kernels.reference import functions, kv_codes, recurrent
from halfbyte.kernels.step_profile import CPU_STEPS
from halfbyte.kernels.tensor_transfer import TensorTransfer
from halfbyte.kernels.transfer import Kept

CPU = torch.device("cpu")


class ReferenceBackend:
    name = "reference"
    profile = CPU_STEPS
    description = "reference (plain torch, slow)"

    def free_bytes(self) -> int:
        return available_memory()

    def compile(self, ops: Iterable[Op], limits: Limits) -> "ReferenceProgram":
        return ReferenceProgram(ops, limits)


class ReferenceProgram:
    """The ops' tensors must be on `device`. `cache_type` holds the keys and values of 16 bits."""

    def __init__(
        self,
        ops: Iterable[Op],
        limits: Limits,
        device: torch.device = CPU,
        cache_type: torch.dtype = torch.float32,
    ) -> None:
        self._ops = list(ops)
        self.device = device
        self._limits = limits
        self._has_codes = limits.kv_bits == 8
        self._buffers: dict[Buffer, Tensor] = {}
        self._caches: dict[Op, Tensor] = {}
        self._owners: dict[Op, Op] = {}  # of each attention's pages
        lenders: dict[str | None, Op] = {}
        for op in self._ops:
            if isinstance(op, Attention) and op.borrows:
                self._owners[op] = lenders[op.borrows]
            elif isinstance(op, Attention):
                pages = limits.pages_of(op.window)
                pages = held_pages(limits.promised_pages, pages) if limits.grows(op.window) else pages
                width = op.head_dim + KV_STEP_BYTES * self._has_codes
                shape = 2, pages * PAGE_TOKENS, op.kv_heads, width
                dtype = torch.int8 if self._has_codes else cache_type
                self._caches[op] = torch.empty(shape, dtype=dtype, device=device)
                self._owners[op] = lenders[op.lends] = op
            elif isinstance(op, Convolve | DeltaRule):
                self._caches[op] = torch.empty(limits.slots, *recurrent.state_shape(op), device=device)
        self.weight_bytes = sum(map(_bytes_read, self._ops))

    def buffer(self, buffer: Buffer) -> Tensor:
        if buffer not in self._buffers:
            self._buffers[buffer] = torch.empty(self._limits.max_rows, buffer.width, device=self.device)
        return self._buffers[buffer]

    @torch.no_grad()
    def run(self, batch: Batch) -> None:
        rows = len(batch.tokens)
        adapters, chosen = batch.row_adapters()
        adapted = [(adapter, self._tensor(chosen) == index) for index, adapter in enumerate(adapters)]
        skips = False
        for op in self._ops:
            if not rows:
                return
            match op:
                case Section():
                    skips = batch.kind not in op.passes
                case _ if skips:
                    pass
                case KeepOutputRows():
                    rows = len(batch.output_rows)
                    adapted = [(adapter, own[self._tensor(batch.output_rows)]) for adapter, own in adapted]
                    for values in map(self.buffer, op.buffers):
                        values[:rows] = values[self._tensor(batch.output_rows)]
                case Paste():
                    paste(op, batch.pictures, self.buffer(op.out)[:rows])
                case Callback():
                    op.function(self.buffer(op.buffer)[:rows])
                case _:
                    self.buffer(op.out)[:rows] = self._result(op, batch, rows, adapted)

    def transfer(self) -> TensorTransfer:
        return TensorTransfer(self._limits, self._item)

    def _item(self, kind: Kept, index: int) -> list[Tensor]:
        views = []
        for op in self._caches:
            if isinstance(op, Attention) and self._limits.kind_of(op.window) == kind:
                views.append(self._pages(op, index + 1).narrow(1, index * PAGE_TOKENS, PAGE_TOKENS))
            elif not isinstance(op, Attention) and kind == Kept.SLOT:
                views.append(self._caches[op][index])
        return views

    def _pages(self, op: Attention, used_pages: int) -> Tensor:
        """The cache that the op reads, grown to hold so many pages."""
        owner, empty = self._owners[op], partial(torch.empty, device=self.device)
        length = held_pages(used_pages, self._limits.pages_of(op.window)) * PAGE_TOKENS
        self._caches[owner] = lengthened(self._caches[owner], length, empty, dim=1)
        return self._caches[owner]

    def _result(
        self,
        op: Lookup | RowOp | MixerOp | EncoderAttention,
        batch: Batch,
        rows: int,
        adapted: functions.AdaptedRows,
    ) -> Tensor:
        match op:
            case Lookup() if op.by_position:
                return self.buffer(op.out)[:rows] + functions.rows_of(op.table, self._tensor(batch.positions))
            case Lookup():
                return functions.rows_of(op.table, self._tensor(batch.tokens))
            case Linear() | Normalize() | Scale() | Multiply() | Experts():
                return functions.row_result(op, lambda buffer: self.buffer(buffer)[:rows], adapted)
            case Attention():
                return self._attention(op, batch)
            case EncoderAttention():
                sequences = self.buffer(op.qkv)[:rows].split(np.diff(batch.starts).tolist())
                return torch.cat([functions.attend_both_ways(qkv, op) for qkv in sequences])
            case Convolve() | DeltaRule():
                return self._recur(op, batch)
            case _:
                assert_never(op)

    def _attention(self, op: Attention, batch: Batch) -> Tensor:
        positions = self._tensor(batch.positions)
        qkv, turns, last_seen = self.buffer(op.qkv), batch.pictures.rotary_positions, batch.pictures.last_seen
        queries, keys, values = functions.split_heads(
            qkv[: len(positions)], positions, op, None if turns is None else self._tensor(turns)
        )
        ahead = (
            self._tensor(last_seen if op.both_ways and last_seen is not None else batch.positions) - positions
        )
        table = batch.page_table if op.window is None else batch.window_table
        cache = self._pages(op, int(table.max()) + 1)
        if self._has_codes:
            queries = kv_codes.hadamard(queries)
            new = kv_codes.encode(torch.stack([kv_codes.hadamard(keys), values]))
        else:
            largest = torch.finfo(cache.dtype).max
            new = torch.stack([keys, values]).clamp(-largest, largest).to(cache.dtype)
        results = []
        for pages, (start, end) in zip(self._tensor(table), pairwise(batch.starts), strict=True):
            first = max(0, int(batch.positions[start]) + 1 - op.window) if op.window else 0
            seen = torch.arange(first, int(batch.positions[end - 1]) + 1, device=self.device)
            places = pages[seen // PAGE_TOKENS] * PAGE_TOKENS + seen % PAGE_TOKENS
            if not op.borrows:
                cache[:, places[positions[start:end] - first]] = new[:, start:end]
            stored = cache[:, places]
            seen_keys, seen_values = kv_codes.decode(stored) if self._has_codes else stored.float()
            results.append(functions.attend(queries[start:end], seen_keys, seen_values, op, ahead[start:end]))
        return torch.cat(results)

    def _recur(self, op: Convolve | DeltaRule, batch: Batch) -> Tensor:
        states, results = self._caches[op], []
        for slot, (start, end) in zip(batch.slots, pairwise(batch.starts), strict=True):
            state = states[slot] if batch.positions[start] else torch.zeros_like(states[slot])
            for row in range(start, end):
                if isinstance(op, Convolve):
                    result, state = recurrent.convolve(self.buffer(op.x)[row], state, op)
                else:
                    qkv, gates = self.buffer(op.qkv)[row], self.buffer(op.gates)[row]
                    result, state = recurrent.delta_rule(qkv, gates, state, op)
                results.append(result)
                if batch.saves[row] >= 0:
                    states[batch.saves[row]] = state
        return torch.stack(results)

    def _tensor(self, values: NDArray[np.int32]) -> Tensor:
        return torch.from_numpy(values).to(self.device)


def _bytes_read(op: Op) -> int:
    if isinstance(op, Experts):
        every = sum(part.weight.nbytes for expert in op.experts for part in expert)
        return every * op.routing.chosen // len(op.experts)
    return sum(part.weight.nbytes for part in op.parts) if isinstance(op, Linear) else 0
