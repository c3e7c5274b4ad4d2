"""The ranks' gloo connections. Only numbers and JSON cross them, so no message can run code."""

import json
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.modules.model.rank_info import RankInfo

CONNECT_TIMEOUT = timedelta(seconds=120)
# A server may be idle for any time, and a step may take any time. It is the heartbeat that notices a loss.
FOREVER = timedelta(days=36500)
DATA, BEATS = range(2)  # gloo's tags: each is in order, and the two may be used from different threads


class RankLost(HalfbyteError):
    """Another rank has gone, or cannot be reached."""


class Peers:
    """One rank's connections to the others. A failed one raises RankLost, when it is made or used."""

    def __init__(self, store: distributed.Store, rank_info: RankInfo) -> None:
        self.store = store
        self.rank, self.size = rank_info.rank, rank_info.ranks
        self.others = [rank for rank in range(self.size) if rank != self.rank]
        gloo: Any = distributed.ProcessGroupGloo  # torch's stubs leave out most of it
        try:
            # Left to itself, gloo listens wherever the host's name resolves to.
            options = gloo._Options()
            with _polite_threads():
                options._devices = [gloo.create_device(hostname=rank_info.address)]
            options._threads, options._timeout = 1, CONNECT_TIMEOUT
            self.group = gloo(store, self.rank, self.size, options)
        except RuntimeError as error:
            raise RankLost(
                f"Rank {self.rank} at {rank_info.address} cannot connect to the other ranks "
                f"({brief(error)}); check that the machines reach each other on every port"
            ) from error

    def exchange(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor], tag: int = DATA) -> None:
        """Sends and receives contiguous CPU tensors by rank, all in flight at once."""
        try:
            works = [self.group.recv([values], rank, tag) for rank, values in receives.items()]
            works += [self.group.send([values], rank, tag) for rank, values in sends.items()]
            for work in works:
                work.wait(FOREVER)
        except RuntimeError as error:
            raise RankLost(f"The connection to another rank has failed ({brief(error)})") from error

    def send_bytes(self, message: bytes, ranks: list[int]) -> None:
        for values in (torch.tensor([len(message)]), torch.frombuffer(bytearray(message), dtype=torch.uint8)):
            self.exchange(dict.fromkeys(ranks, values), {})

    def receive_bytes(self, rank: int) -> bytearray:
        length = torch.zeros(1, dtype=torch.int64)
        self.exchange({}, {rank: length})
        message = bytearray(int(length))
        self.exchange({}, {rank: torch.frombuffer(message, dtype=torch.uint8)})
        return message

    def send(self, message: object, ranks: list[int]) -> None:
        self.send_bytes(json.dumps(message).encode(), ranks)

    def receive(self, rank: int) -> Any:
        return json.loads(self.receive_bytes(rank))


@contextmanager
def _polite_threads() -> Iterator[None]:
    """Threads that start meanwhile do not preempt others as they wake.

    gloo's socket thread otherwise takes the core from a sender that holds its lock, and then spins on that
    lock for a time slice. With every core busy, that doubles the mean time of an all-reduce.
    """
    if sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    with suppress(OSError):  # a sandbox may forbid it
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


def brief(error: Exception) -> str:
    """The first sentence of torch's message, less the source file that it starts with."""
    line = str(error).partition("\n")[0]
    return (line.partition("] ")[2] if line.startswith("[") else line).partition(". ")[0]
