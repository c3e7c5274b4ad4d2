"""The memory that a program's ops share, and the scratch memory that a backend's programs share."""

from dataclasses import dataclass
from functools import cached_property, partial
from threading import Lock

import torch
from torch import Tensor

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.cuda.gpu import Argument, Gpu
from halfbyte.kernels.ops import Buffer
from halfbyte.kernels.rotary_tables import RotaryTables

PLAIN_ROWS = 64  # with more, a product that has an adapter goes through cuBLAS
MOST_SPLIT_BLOCKS = 16  # for each multiprocessor, in a launch whose blocks add up their results


class Region:
    """Memory that any op may overwrite. Ops reserve what they need, and only the most is allocated."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.tensor = torch.empty(0, dtype=dtype)  # flat, and on the card once it is allocated
        self.size = 0

    def reserve(self, size: int) -> None:
        self.size = max(self.size, size)

    def matrix(self, rows: int, columns: int) -> Tensor:
        return self.tensor[: rows * columns].view(rows, columns)


class Scratch:
    """One for all programs of a backend, since a model may be a program for each of its linears.

    They queue their launches on one stream, each while it holds `turn`.
    """

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.halves = Region(torch.float16)  # a linear's prepared input, or attention's queries
        self.weights = Region(torch.float16)  # dequantized for cuBLAS, or experts' inputs in act-order
        self.sums = Region(torch.float32)  # from cuBLAS, or from blocks that add up their results
        self.moves = 0  # a graph holds addresses, so one from before the last move must not be replayed
        self.turn = Lock()

    @property
    def missing_bytes(self) -> int:
        return sum(region.size * region.tensor.itemsize for region in self._outgrown())

    def allocate(self) -> None:
        for region in self._outgrown():
            region.tensor = self._gpu.empty(region.size, dtype=region.tensor.dtype)
            self.moves += 1

    def _outgrown(self) -> list[Region]:
        return [one for one in (self.halves, self.weights, self.sums) if one.size > len(one.tensor)]


@dataclass(frozen=True, slots=True)
class Moments:
    """The sums and squares of each row's parts, as csrc/handoff.cuh lays them out."""

    values: Tensor | None = None
    parts: int = 0


@dataclass(frozen=True, slots=True)
class Destination:
    """Where and how a linear wants its input handed to it."""

    halves: Tensor | None = None  # float16 [rows, padded inputs]
    places: Tensor | None = None  # int32 [inputs], or None if they are in order
    weights: Tensor | None = None  # its norm's, scaled to at most 1


def next_arguments(moments: Moments, destination: Destination) -> tuple[Argument, ...]:
    """NEXT_PARAMETERS in csrc/handoff.cuh."""
    stride = 0 if destination.halves is None else destination.halves.shape[1]
    return moments.values, moments.parts, destination.halves, stride, destination.places


@dataclass(frozen=True, slots=True)
class Dispatch:
    """The routing of one pass of an Experts op (csrc/experts/dispatch.cuh)."""

    counts: Tensor
    jobs: Tensor
    lists: Tensor
    experts: Tensor  # these three have an entry for each choice
    weights: Tensor
    scales: Tensor  # of the downs' inputs

    def arguments(self) -> tuple[Argument, ...]:
        """DISPATCH_PARAMETERS."""
        return self.counts, self.jobs, self.lists, self.lists.shape[1]


class Workspace:
    def __init__(self, gpu: Gpu, limits: Limits, scratch: Scratch, handoff_rows: int) -> None:
        self.gpu = gpu
        self.limits = limits
        self.max_rows = limits.max_rows  # of the ops that are built next; KeepOutputRows lowers it
        self.on_output_rows = False  # likewise
        self.halves, self.weights, self.sums = scratch.halves, scratch.weights, scratch.sums
        self.row_scales = gpu.empty(limits.max_rows)
        self.tickets = gpu.empty(MOST_SPLIT_BLOCKS * gpu.card.processors, dtype=torch.int32).zero_()
        self.rotary_tables = RotaryTables(limits.max_positions, gpu.empty)
        self._handoff_rows = min(handoff_rows, limits.max_rows)
        self._buffers: dict[Buffer, Tensor] = {}
        self._handed: dict[tuple[Buffer, int, bytes], Tensor] = {}
        self._dispatches: dict[tuple[int, int, int], Dispatch] = {}
        self._plain: dict[int, Tensor] = {}

    @cached_property
    def unit_scales(self) -> Tensor:
        return self.gpu.empty(PLAIN_ROWS).fill_(1)

    def plain(self, columns: int) -> Tensor:
        """Room for a fused product's results before their activation. Only adapters need it."""
        if columns not in self._plain:
            self._plain[columns] = self.gpu.empty(PLAIN_ROWS, columns)
        return self._plain[columns]

    def buffer(self, buffer: Buffer) -> Tensor:
        if buffer not in self._buffers:
            self._buffers[buffer] = self.gpu.empty(self.max_rows, buffer.width)
        return self._buffers[buffer]

    def handed(self, buffer: Buffer, places: int, padding: bytes) -> Tensor:
        """A buffer's rows in float16. Linears with the same padding share them, so it stays zero."""
        key = buffer, places, padding
        if key not in self._handed:
            self._handed[key] = self.gpu.empty(self._handoff_rows, places, dtype=torch.float16).zero_()
        return self._handed[key]

    def moments(self, parts: int) -> Moments:
        parts += -parts % 4
        return Moments(self.gpu.empty(self._handoff_rows, 4 + 2 * parts).zero_(), parts)

    def dispatch(self, experts: int, chosen: int, rows: int) -> Dispatch:
        if (experts, chosen, rows) not in self._dispatches:
            integers, choices = partial(self.gpu.empty, dtype=torch.int32), rows * chosen
            self._dispatches[experts, chosen, rows] = Dispatch(
                counts=integers(1 + experts).zero_(),
                jobs=integers(choices),
                lists=integers(experts, rows),
                experts=integers(choices),
                weights=self.gpu.empty(choices),
                scales=self.gpu.empty(choices),
            )
        return self._dispatches[experts, chosen, rows]
