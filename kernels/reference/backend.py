"""Interprets ops one by one, dequantizing each weight as it is used."""

from collections.abc import Iterable
from itertools import pairwise
from typing import assert_never

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.batch import PAGE_TOKENS, Batch
from halfbyte.kernels.host import available_memory
from halfbyte.kernels.ops import Attention, Buffer, Callback, KeepOutputRows, Linear, Lookup, Normalize, Op
from halfbyte.kernels.reference import functions
from halfbyte.kernels.step_profile import CPU_STEPS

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
    """The ops' tensors must be on `device`."""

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
        self._buffers: dict[Buffer, Tensor] = {}
        self._caches = {
            op: torch.empty(
                2, limits.pages * PAGE_TOKENS, op.kv_heads, op.head_dim, dtype=cache_type, device=device
            )
            for op in self._ops
            if isinstance(op, Attention)
        }
        linears = (op for op in self._ops if isinstance(op, Linear))
        self.weight_bytes = sum(part.weight.nbytes for op in linears for part in op.parts)

    def buffer(self, buffer: Buffer) -> Tensor:
        if buffer not in self._buffers:
            self._buffers[buffer] = torch.empty(self._limits.max_rows, buffer.width, device=self.device)
        return self._buffers[buffer]

    @torch.no_grad()
    def run(self, batch: Batch) -> None:
        rows = len(batch.tokens)
        for op in self._ops:
            if not rows:
                return
            match op:
                case KeepOutputRows():
                    rows = len(batch.output_rows)
                    for values in map(self.buffer, op.buffers):
                        values[:rows] = values[self._tensor(batch.output_rows)]
                case Callback():
                    op.function(self.buffer(op.buffer)[:rows])
                case Lookup() | Linear() | Normalize() | Attention():
                    self.buffer(op.out)[:rows] = self._result(op, batch, rows)
                case _:
                    assert_never(op)

    def _result(self, op: Lookup | Linear | Normalize | Attention, batch: Batch, rows: int) -> Tensor:
        previous = self.buffer(op.out)[:rows]
        match op:
            case Lookup() if op.by_position:
                return previous + functions.rows_of(op.table, self._tensor(batch.positions))
            case Lookup():
                return functions.rows_of(op.table, self._tensor(batch.tokens))
            case Linear():
                result = functions.linear(self.buffer(op.x)[:rows], op)
                return previous + result if op.accumulate else result
            case Normalize():
                return functions.normalize(self.buffer(op.x)[:rows], op.norm)
            case Attention():
                return self._attention(op, batch)
            case _:
                assert_never(op)

    def _attention(self, op: Attention, batch: Batch) -> Tensor:
        positions = self._tensor(batch.positions)
        queries, keys, values = functions.split_heads(self.buffer(op.qkv)[: len(positions)], positions, op)
        cache = self._caches[op]
        largest = torch.finfo(cache.dtype).max
        new = torch.stack([keys, values]).clamp(-largest, largest).to(cache.dtype)
        results = []
        for pages, (start, end) in zip(self._tensor(batch.page_table), pairwise(batch.starts), strict=True):
            seen = torch.arange(int(batch.positions[end - 1]) + 1, device=self.device)
            slots = pages[seen // PAGE_TOKENS] * PAGE_TOKENS + seen % PAGE_TOKENS
            cache[:, slots[positions[start:end]]] = new[:, start:end]
            seen_keys, seen_values = cache[:, slots].float()
            results.append(functions.attend(queries[start:end], seen_keys, seen_values, op))
        return torch.cat(results)

    def _tensor(self, values: NDArray[np.int32]) -> Tensor:
        return torch.from_numpy(values).to(self.device)
