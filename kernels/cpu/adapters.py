"""Repacks adapters for a native program's linears."""

from functools import partial
from types import ModuleType
from typing import NamedTuple
from weakref import WeakKeyDictionary

from torch.nn import functional

from halfbyte.kernels.adapter import Adapter, Site, join_updates
from halfbyte.kernels.batch import Batch
from halfbyte.kernels.cpu.matrices import BLOCK, PANEL, as_bytes, join_outputs, to_halves
from halfbyte.kernels.fusing import Run

RANK_GROUP = 4  # kRankGroup in csrc/types.h, where LowRank has the layout


class _Product(NamedTuple):
    number: int  # of its native op
    sites: list[Site]
    gated: bool


class CpuAdapters:
    def __init__(self, native: ModuleType, program: object) -> None:
        self._native, self._program = native, program
        self._products: list[_Product] = []
        self._packed: WeakKeyDictionary[Adapter, object] = WeakKeyDictionary()

    def add_product(self, number: int, run: Run) -> None:
        self._products.append(_Product(number, run.sites, run.gated))

    def arguments(self, batch: Batch) -> tuple[object, ...]:
        """The last of the native `run`."""
        if not batch.adapters:
            return ()
        adapters, indexes = batch.row_adapters()
        for adapter in adapters:
            if adapter not in self._packed:
                self._packed[adapter] = self._pack(adapter)
        return tuple(self._packed[adapter] for adapter in adapters), indexes

    def _pack(self, adapter: Adapter) -> object:
        packed = self._native.new_adapter(self._program)
        for number, sites, gated in self._products:
            joined = join_updates(adapter, sites, partial(join_outputs, axis=0, gated=gated), PANEL // 2)
            if joined is None:
                continue
            (a, a_gain), (b, b_gain) = to_halves(joined.a), to_halves(joined.b)
            a = functional.pad(a, (0, -a.shape[1] % BLOCK, 0, -len(a) % RANK_GROUP))
            ranks, window = len(a), b.shape[1]
            a = a.view(ranks // RANK_GROUP, RANK_GROUP, -1, BLOCK).transpose(1, 2)
            arrays = map(as_bytes, (a, b.view(-1, PANEL, window).transpose(1, 2), joined.firsts))
            self._native.add_update(self._program, packed, number, ranks, window, a_gain * b_gain, *arrays)
        return packed
