"""Rearranges the bits of fixed-size records, and turns rows into columns on the way.

A layout is described with arrays of bit names, which are reshaped and joined like any other array. That
compiles to a short list of steps. A step makes one 32-bit word by xor of a few shifted and masked words, and
may then look the result up in a table. So one small loop decodes every layout, at the speed of memory.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType

import numpy as np
from numpy.typing import ArrayLike, NDArray

# Names of bits, with each value's lowest bit first along the last axis. Bit b of word w is 2 * (32w + b + 1),
# and a name xor 1 is that bit's inverse.
Bits = NDArray[np.int64]
ZERO, ONE = 0, 1
CACHE_LINE = 64


def inverse(bits: Bits) -> Bits:
    return bits ^ 1


@dataclass(frozen=True, slots=True, eq=False)
class BitMoves:
    """A compiled list. csrc/bit_moves.h names the columns."""

    record_bytes: int
    steps: NDArray[np.uint32]  # [steps, 4]
    moves: NDArray[np.uint32]  # [moves, 3]
    tables: NDArray[np.uint32]
    outputs: tuple[tuple[int, int], ...]  # the bytes of each one's values, and how many a record has

    def empty_outputs(self, records: int, columns: int) -> list[np.ndarray]:
        """Signed integers [records * values, columns]."""
        return [_aligned(records * values, columns, size) for size, values in self.outputs]

    def run(
        self, rows: NDArray[np.uint8], outputs: Sequence[np.ndarray], first: int, native: ModuleType | None
    ) -> None:
        """Writes [rows, records * record bytes] to the outputs' columns from `first` on.

        Without the `native` module, numpy runs the list, several times more slowly.
        """
        if native is None:
            self._run_with_numpy(rows, outputs, first)
            return
        arrays = [(array, *sizes) for array, sizes in zip(outputs, self.outputs, strict=True)]
        shape = len(rows), rows.shape[1] // self.record_bytes
        lists = self.steps, self.moves, self.tables
        native.move_bits(self.record_bytes, *lists, rows, *shape, arrays, first, outputs[0].shape[1])

    def _run_with_numpy(self, rows: NDArray[np.uint8], outputs: Sequence[np.ndarray], first: int) -> None:
        records = rows.reshape(len(rows), -1, self.record_bytes)
        padded = np.pad(records, ((0, 0), (0, 0), (0, -self.record_bytes % 4)))
        words = list(np.ascontiguousarray(padded.view(np.uint32).T))  # each [records, rows]
        moves = iter(self.moves.view(np.int32).tolist())
        for flips, count, table_start, table_size in self.steps.tolist():
            word = np.full_like(words[0], flips)
            for source, shift, mask in (next(moves) for _ in range(count)):
                word ^= (words[source] << shift if shift >= 0 else words[source] >> -shift) & (mask % 2**32)
            words.append(self.tables[table_start:][word] if table_size else word)
        results = iter(words[-sum(values for _, values in self.outputs) :])
        for output, (_, values) in zip(outputs, self.outputs, strict=True):
            for value in range(values):
                output[value::values, first : first + len(rows)] = next(results)


class Record:
    """The bits of one record, from which a list is compiled."""

    def __init__(self, size: int) -> None:
        self._size, self._words = size, -(-size // 4)
        self._steps: list[tuple[int, int, int, int]] = []
        self._moves: list[tuple[int, int, int]] = []
        self._tables: list[int] = []

    def split(self, *sizes: int) -> list[Bits]:
        """The record as consecutive parts with these numbers of bytes, each [bytes, 8]."""
        assert sum(sizes) == self._size
        return np.split(_names(0, 8 * self._size).reshape(-1, 8), np.cumsum(sizes[:-1]))

    def look_up(self, indices: Bits, table: ArrayLike) -> Bits:
        """A table's 32-bit entries at [count, index bits], as [count, 32]."""
        entries, start = np.asarray(table).tolist(), len(self._tables)
        assert len(entries) == 2 ** indices.shape[1]
        self._tables += entries
        return np.stack([self._add_step(index, start, len(entries)) for index in indices])

    def compile(self, outputs: Sequence[Bits]) -> BitMoves:
        """The list that makes these outputs, each [values, 8, 16 or 32 bits]. It uses the record up."""
        for output in outputs:
            for value in output:
                self._add_step(value)
        steps, moves, tables = (
            np.array(rows, np.int64).astype(np.uint32) for rows in (self._steps, self._moves, self._tables)
        )
        sizes = tuple((output.shape[1] // 8, len(output)) for output in outputs)
        return BitMoves(self._size, steps, moves, tables, sizes)

    def _add_step(self, bits: Bits, table_start: int = 0, table_size: int = 0) -> Bits:
        """Bits that come from one word by one distance share a move."""
        flips, masks = 0, defaultdict[tuple[int, int], int](int)
        for position, name in enumerate(bits.tolist()):
            flips |= (name & 1) << position
            if name not in (ZERO, ONE):
                word, bit = divmod(name // 2 - 1, 32)
                masks[word, position - bit] |= 1 << position
        self._moves += [(word, shift, mask) for (word, shift), mask in masks.items()]
        self._steps.append((flips, len(masks), table_start, table_size))
        return _names(32 * (self._words + len(self._steps) - 1), 32)


def _aligned(rows: int, columns: int, value_bytes: int) -> np.ndarray:
    """An empty array that starts on a cache line. numpy asks for huge pages, which fill faster."""
    size = rows * columns * value_bytes
    memory = np.empty(size + CACHE_LINE, np.uint8)
    return memory[-memory.ctypes.data % CACHE_LINE :][:size].view(f"i{value_bytes}").reshape(rows, columns)


def _names(first: int, count: int) -> Bits:
    return 2 * np.arange(first + 1, first + count + 1, dtype=np.int64)
