"""A step's collectives: over NCCL if each rank has a GPU to itself, and otherwise over gloo."""

import uuid
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, distributed

from halfbyte.modules.model.parallel.peers import Peers

# Up to here a message costs its latency, and one round of whole copies beats two rounds of slices.
SMALL_BYTES = 128 << 10


class Collectives(Protocol):
    """What the ranks do together. Tensors are contiguous, [rows, width]."""

    def broadcast(self, values: Tensor) -> None:
        """Overwrites `values` with rank 0's."""

    def all_reduce(self, values: Tensor) -> None:
        """Overwrites `values` with their sum over the ranks."""

    def gather(self, values: Tensor, widths: Sequence[int]) -> Tensor:
        """On rank 0, the ranks' columns side by side."""


class GlooCollectives:
    """Collectives that sum in the order of the ranks, so a row's result does not depend on its batch.

    In gloo's own all-reduce the order changes along the buffer. Tensors on a GPU pass through the host.
    """

    def __init__(self, peers: Peers) -> None:
        self._peers = peers

    def broadcast(self, values: Tensor) -> None:
        peers, host = self._peers, values.cpu()
        if peers.rank == 0:
            peers.exchange(dict.fromkeys(peers.others, host), {})
        else:
            peers.exchange({}, {0: host})
            values.copy_(host)

    def all_reduce(self, values: Tensor) -> None:
        peers, host = self._peers, values.cpu()
        if peers.size == 2 or host.nbytes <= SMALL_BYTES:
            values.copy_(self._sum([host] * peers.size))
            return
        slices = host.view(-1).tensor_split(peers.size)
        own = slices[peers.rank].copy_(self._sum(slices))
        peers.exchange(dict.fromkeys(peers.others, own), {rank: slices[rank] for rank in peers.others})
        values.copy_(host)

    def gather(self, values: Tensor, widths: Sequence[int]) -> Tensor:
        peers, host = self._peers, values.cpu()
        if peers.rank:
            peers.exchange({0: host}, {})
            return host
        theirs = {rank: host.new_empty(len(host), widths[rank]) for rank in peers.others}
        peers.exchange({}, theirs)
        return torch.cat([host, *theirs.values()], dim=1)

    def _sum(self, addends: Sequence[Tensor]) -> Tensor:
        """Sends each rank its addend, and adds up those for this one."""
        peers = self._peers
        own = addends[peers.rank]
        theirs = {rank: torch.empty_like(own) for rank in peers.others}
        peers.exchange({rank: addends[rank] for rank in peers.others}, theirs)
        total, *rest = (theirs.get(rank, own) for rank in range(peers.size))
        for addend in rest:
            total += addend
        return total


class NcclCollectives:
    """Collectives on the GPUs. `wait` only orders their streams, so the host runs ahead."""

    def __init__(self, group: Any) -> None:
        self._group = group

    @classmethod
    def open(cls, peers: Peers, device: torch.device) -> "NcclCollectives":
        """Connects the ranks' GPUs. All ranks call it together."""
        if peers.rank == 0:
            peers.send(name := uuid.uuid4().hex, peers.others)
        else:
            name = peers.receive(0)
        torch.cuda.set_device(device)
        store = distributed.PrefixStore(name, peers.store)
        nccl = distributed.ProcessGroupNCCL
        opened = cls(nccl(store, peers.rank, peers.size, nccl.Options()))
        # NCCL connects on first use, which is better done before the weights take the memory.
        probe = torch.zeros(1, 1, device=device)
        opened.all_reduce(probe)
        opened.gather(probe, [1] * peers.size)
        return opened

    def broadcast(self, values: Tensor) -> None:
        self._group.broadcast([values]).wait()  # the root is rank 0 by default

    def all_reduce(self, values: Tensor) -> None:
        self._group.allreduce([values]).wait()

    def gather(self, values: Tensor, widths: Sequence[int]) -> Tensor:
        if self._group.rank():
            self._group.send([values], 0, 0).wait()
            return values
        parts = [values, *(values.new_empty(len(values), width) for width in widths[1:])]
        for work in [self._group.recv([parts[rank]], rank, 0) for rank in range(1, len(parts))]:
            work.wait()
        return torch.cat(parts, dim=1)
