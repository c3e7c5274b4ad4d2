"""Runs a command as one of torchrun's ranks, if that is what started it."""

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from halfbyte.modules.cli.flags.parser import UsageError
from halfbyte.modules.model.options import LoadOptions, RankInfo

if TYPE_CHECKING:
    from halfbyte.modules.model.parallel.torchrun import TorchrunJob

REQUIRED = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def torchrun_rank(environment: Mapping[str, str]) -> RankInfo | None:
    """None unless this process is one of several ranks."""
    if not all(environment.get(name) for name in REQUIRED):
        return None
    try:
        seat = RankInfo(
            rank=int(environment["RANK"]),
            ranks=int(environment["WORLD_SIZE"]),
            local_rank=int(environment.get("LOCAL_RANK", 0)),
            local_ranks=int(environment.get("LOCAL_WORLD_SIZE", 1)),
            store_host=environment["MASTER_ADDR"],
            store_port=int(environment["MASTER_PORT"]),
            store_prefix=f"halfbyte/{environment.get('TORCHELASTIC_RESTART_COUNT', 0)}",
        )
        if not 0 <= seat.rank < seat.ranks:
            raise ValueError(f"there is no rank {seat.rank} of {seat.ranks}")
    except ValueError as error:
        raise UsageError(
            f"{', '.join(REQUIRED)} are not as torchrun sets them ({error}); unset them"
        ) from error
    return seat if seat.ranks > 1 else None


def _join(options: LoadOptions) -> "TorchrunJob | None":
    """Under torchrun, waits for the other ranks."""
    if (seat := torchrun_rank(os.environ)) is None:
        return None
    if options.tensor_parallel not in (1, seat.ranks):
        raise UsageError(
            f"torchrun has started {seat.ranks} ranks, not {options.tensor_parallel}; drop --tensor-parallel"
        )
    if options.places_layers:
        raise UsageError("torchrun's ranks share every layer; drop the flags that place layers on devices")

    from halfbyte.modules.model.parallel.torchrun import TorchrunJob  # it imports torch

    return TorchrunJob(options, seat, os.environ.get("GLOO_SOCKET_IFNAME"))


def run_as_rank(options: LoadOptions, lead: "Callable[[LoadOptions, TorchrunJob | None], None]") -> None:
    """`lead` is the command's own work, which under torchrun falls to rank 0."""
    job = _join(options)
    if job is None:
        return lead(options, None)
    with job:
        return job.follow() if job.seat.rank else lead(job.options, job)
