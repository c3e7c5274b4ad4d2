"""A program's rotary tables, which are computed only as far as its sequences have come."""

from collections.abc import Callable

import torch
from torch import Tensor

from halfbyte.kernels.batch import Batch
from halfbyte.kernels.ops import Rotary
from halfbyte.kernels.rotary import rotary_table

BLOCK_POSITIONS = 8192  # always computed together, so that no value depends on the order of requests


class RotaryTables:
    """`empty` allocates float32 of a shape. A table never moves, since kernels hold its address."""

    def __init__(self, max_positions: int, empty: Callable[..., Tensor]) -> None:
        self._max_positions, self._empty = max_positions, empty
        self._filled_positions = min(max_positions, BLOCK_POSITIONS)
        self._tables: dict[Rotary, Tensor] = {}

    def of(self, rotary: Rotary) -> Tensor:
        """Laid out as `rotary_table` gives it."""
        if rotary not in self._tables:
            self._tables[rotary] = self._empty(self._max_positions, 2, len(rotary.frequencies))
            self._fill(rotary, 0, self._filled_positions)
        return self._tables[rotary]

    def cover(self, batch: Batch) -> None:
        """Computes what the batch's positions need."""
        while (start := self._filled_positions) < self._max_positions and (batch.positions >= start).any():
            self._filled_positions = min(self._max_positions, start + BLOCK_POSITIONS)
            for rotary in self._tables:
                self._fill(rotary, start, self._filled_positions)

    def _fill(self, rotary: Rotary, start: int, end: int) -> None:
        self._tables[rotary][start:end].copy_(rotary_table(rotary, torch.arange(start, end)))
