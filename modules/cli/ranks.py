"""Runs a command as one of torchrun's ranks, if that is what started it."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from halfbyte.modules.cli.flags.parser import UsageError
from halfbyte.modules.model.options import LoadOptions
from halfbyte.modules.model.plan import plan_load
from halfbyte.modules.model.rank_info import RankInfo

if TYPE_CHECKING:
    from halfbyte.modules.model.parallel.torchrun import TorchrunJob

REQUIRED = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def torchrun_rank(environment: Mapping[str, str]) -> RankInfo | None:
    """This process's rank, from torchrun's environment; None unless it is one of several."""
    if not all(environment.get(name) for name in REQUIRED):
        return None
    try:
        rank_info = RankInfo(
            rank=int(environment["RANK"]),
            ranks=int(environment["WORLD_SIZE"]),
            local_rank=int(environment.get("LOCAL_RANK", 0)),
            local_ranks=int(environment.get("LOCAL_WORLD_SIZE", 1)),
            store_host=environment["MASTER_ADDR"],
            store_port=int(environment["MASTER_PORT"]),
            store_prefix=f"halfbyte/{environment.get('TORCHELASTIC_RESTART_COUNT', 0)}",
        )
        if not 0 <= rank_info.rank < rank_info.ranks:
            raise ValueError(f"there is no rank {rank_info.rank} of {rank_info.ranks}")
    except ValueError as error:
        raise UsageError(
            f"{', '.join(REQUIRED)} are not as torchrun sets them ({error}); unset them"
        ) from error
    return rank_info if rank_info.ranks > 1 else None


def _join(options: LoadOptions) -> "TorchrunJob | None":
    """Under torchrun, waits for the other ranks."""
    if (rank_info := torchrun_rank(os.environ)) is None:
        return None
    if options.tensor_parallel not in (1, rank_info.ranks):
        raise UsageError(
            f"torchrun has started {rank_info.ranks} ranks, not {options.tensor_parallel}; "
            "drop --tensor-parallel"
        )
    if options.places_layers:
        raise UsageError("torchrun's ranks share every layer; drop the flags that place layers on devices")

    from halfbyte.modules.model.parallel.torchrun import TorchrunJob  # it imports torch

    return TorchrunJob(rank_info, os.environ.get("GLOO_SOCKET_IFNAME"))


def run_as_rank(options: LoadOptions, lead: "Callable[[LoadOptions, TorchrunJob | None], None]") -> None:
    """Calls `lead`, the command's own work, or under torchrun does so on rank 0 and follows on the rest."""
    job = _join(options)
    if job is None:
        return lead(options, None)
    options = replace(options, rank_info=job.rank_info, tensor_parallel=job.rank_info.ranks)
    with job:
        if job.rank_info.rank:
            return job.follow(options.model_dirs, plan_load(options).backend)
        return lead(options, job)
