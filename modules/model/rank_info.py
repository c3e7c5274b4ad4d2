"""A process's place in tensor parallelism. It imports no torch."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True, kw_only=True)
class RankInfo:
    """A process's rank, and the store through which the ranks find each other."""

    rank: int = 0
    ranks: int
    local_rank: int = 0  # among those on its machine
    local_ranks: int
    address: str = ""  # where it listens for the other ranks
    store_host: str
    store_port: int
    store_prefix: str = ""
