"""The processes that torchrun starts. They outlive any one model, and so hold none themselves.

Rank 0 runs the command. Each of the others keeps a follower process ready, and starts a new one whenever
rank 0 has finished with the last.
"""

import logging
import socket
from dataclasses import replace
from typing import Self

import psutil
from torch import distributed

from halfbyte.loaders.sources.locate import ModelDirs
from halfbyte.modules.model.parallel.follower import end_follower, start_follower
from halfbyte.modules.model.parallel.heartbeat import BEAT_SECONDS, Heartbeat
from halfbyte.modules.model.parallel.peers import Peers, RankLost, brief
from halfbyte.modules.model.parallel.rendezvous import ticket_key
from halfbyte.modules.model.plan import BackendChoice
from halfbyte.modules.model.rank_info import RankInfo

logger = logging.getLogger(__name__)


class TorchrunJob:
    """This process's part in a torchrun job. Creating one waits until all ranks have started."""

    def __init__(self, rank_info: RankInfo, interface: str | None) -> None:
        try:
            shared, _, _ = next(distributed.rendezvous("env://"))
            self._store = store = distributed.PrefixStore(rank_info.store_prefix, shared)
            address = _address_of(interface) if interface else _address_towards_master(store, rank_info)
        except (RuntimeError, OSError) as error:
            where = f"{rank_info.store_host}:{rank_info.store_port}"
            raise RankLost(
                f"The ranks cannot meet at {where} ({brief(error)}); check --master-addr"
            ) from error
        self.rank_info = replace(rank_info, address=address)
        peers = Peers(distributed.PrefixStore("job", store), self.rank_info)
        self.heartbeat = Heartbeat(peers, lambda _: None)
        logger.info("Rank %d of %d, at %s", rank_info.rank, rank_info.ranks, address)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self.heartbeat.close(failed=error is not None and issubclass(error, Exception))

    def follow(self, model_dirs: ModelDirs, choice: BackendChoice) -> None:
        """Keeps a follower running until rank 0 has finished. Raises RankLost if that has died."""
        heartbeat, process = self.heartbeat, start_follower(self.rank_info, model_dirs, choice)
        try:
            while not heartbeat.ended.wait(BEAT_SECONDS):
                if (status := process.poll()) is None:
                    continue
                if status > 0:
                    raise RankLost(f"Rank {self.rank_info.rank} has failed; the log above has the cause")
                if status < 0:
                    logger.error("The model's process died of signal %d; starting another", -status)
                    self._store.delete_key(ticket_key(self.rank_info.rank))  # it may never have been called
                end_follower(process)
                process = start_follower(self.rank_info, model_dirs, choice)
        finally:
            end_follower(process)
        if heartbeat.loss and not heartbeat.parted:
            raise heartbeat.loss
        logger.info("%s", heartbeat.loss)


def _address_towards_master(store: distributed.Store, rank_info: RankInfo) -> str:
    """The last rank looks the master up for all: on the master itself, its name often means loopback."""
    if rank_info.rank == rank_info.ranks - 1:
        found = socket.getaddrinfo(rank_info.store_host, rank_info.store_port, type=socket.SOCK_DGRAM)
        store.set("master", str(min(found, key=lambda entry: entry[0] != socket.AF_INET)[4][0]))
    master = store.get("master").decode()
    with socket.socket(socket.AF_INET6 if ":" in master else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((master, rank_info.store_port))  # picks a route, and sends nothing
        return probe.getsockname()[0]


def _address_of(interface: str) -> str:
    entries = psutil.net_if_addrs().get(interface.partition(",")[0], [])
    for family in (socket.AF_INET, socket.AF_INET6):
        for entry in entries:
            if entry.family == family:
                return entry.address
    raise RankLost(f"GLOO_SOCKET_IFNAME is {interface}, which has no address here; name another or unset it")
