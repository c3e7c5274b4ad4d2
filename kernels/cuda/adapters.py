"""A program's adapters: their copies on the card, and which rows of a step each one has."""

from collections.abc import Sequence
from functools import cached_property, partial
from itertools import count
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from halfbyte.kernels.adapter import Adapter, join_updates
from halfbyte.kernels.batch import Batch
from halfbyte.kernels.cuda.gpu import Gpu
from halfbyte.kernels.cuda.linear import Product
from halfbyte.kernels.cuda.low_rank import CudaLowRank, Update
from halfbyte.kernels.cuda.matrices import join_parts


class _Packed(NamedTuple):
    number: int  # never used again, so a graph that names it can outlive it
    updates: dict[Product, Update]


class CudaAdapters:
    def __init__(self, gpu: Gpu, products: Sequence[Product], max_rows: int) -> None:
        self._gpu, self._products, self._max_rows = gpu, products, max_rows
        self._packed: WeakKeyDictionary[Adapter, _Packed] = WeakKeyDictionary()
        self._numbers = count()
        self._used: list[_Packed] = []

    @property
    def numbers(self) -> tuple[int, ...]:
        """Of the step's adapters. Its launches depend on these, and not on which rows have them."""
        return tuple(packed.number for packed in self._used)

    def load(self, batch: Batch) -> None:
        self._used = []
        if not batch.adapters:
            return
        adapters, indexes = batch.row_adapters()
        for adapter in adapters:
            if adapter not in self._packed:
                self._packed[adapter] = self._pack(adapter)
        used = [self._packed[adapter] for adapter in adapters]
        numbers = np.array([*(packed.number for packed in used), -1], np.int32)[indexes]
        words = np.full(self._row_adapters.shape, -1, np.int32)
        words[0, : len(numbers)], words[1, : len(batch.output_rows)] = numbers, numbers[batch.output_rows]
        self._gpu.upload(words, self._row_adapters)
        self._used = sorted(used, key=lambda packed: packed.number)

    def updates(self, product: Product) -> list[Update]:
        return [packed.updates[product] for packed in self._used if product in packed.updates]

    @cached_property
    def _row_adapters(self) -> Tensor:
        """Each row's number, or -1: of all the rows, and of the output rows."""
        return self._gpu.empty(2, self._max_rows, dtype=torch.int32)

    def _pack(self, adapter: Adapter) -> _Packed:
        weights = {}
        for product in self._products:
            if joined := join_updates(
                adapter, product.sites, partial(join_parts, axis=0, gated=product.gated), 1
            ):
                weights[product] = CudaLowRank.of(self._gpu, joined)
        reduced = self._gpu.empty(self._max_rows * max((len(one.a) for one in weights.values()), default=0))
        number, (every, kept) = next(self._numbers), self._row_adapters
        updates = {
            product: Update(own, kept if product.on_output_rows else every, number, reduced)
            for product, own in weights.items()
        }
        return _Packed(number, updates)
