"""Rank 0: it starts or calls the other ranks, has them load a model, and is a Decoder to the engine."""

import logging
import os
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from subprocess import Popen
from typing import Any

from torch import Tensor, distributed

from halfbyte.kernels.backend import Backend
from halfbyte.kernels.batch import Batch
from halfbyte.kernels.host import GIB
from halfbyte.loaders.errors import LoadError
from halfbyte.modules.model.graph import Decoder
from halfbyte.modules.model.lazy_model import LazyModel
from halfbyte.modules.model.memory import fit_limits
from halfbyte.modules.model.options import LoadOptions, RankInfo
from halfbyte.modules.model.parallel.follower import end_follower, start_follower
from halfbyte.modules.model.parallel.heartbeat import BEAT_SECONDS, Heartbeat
from halfbyte.modules.model.parallel.peers import RankLost
from halfbyte.modules.model.parallel.rank import Rank, RankReport, pack_batch
from halfbyte.modules.model.parallel.rendezvous import LOOPBACK, call_followers, host_store

logger = logging.getLogger(__name__)

NCCL_BYTES = GIB // 2  # set aside on each GPU for its buffers


class RankGroup:
    """The other ranks. They hold one model at a time, and end with this object or this process.

    `on_loss` comes from another thread. It should end the process, since a step may be stuck for good.
    """

    def __init__(self, options: LoadOptions, on_loss: Callable[[RankLost], None]) -> None:
        self.processes: list[Popen[bytes]] = []  # those that it started
        watches: list[Heartbeat] = []
        self.close = weakref.finalize(self, _disband, self.processes, watches)
        try:
            self.peers = call_followers(options.seat or self._start_here(options), self._require_alive)
        except BaseException:
            self.close()
            raise
        watches.append(watch := Heartbeat(self.peers, on_loss))
        self._watch = watch

    @contextmanager
    def naming_losses(self) -> Iterator[None]:
        """A broken connection does not say which rank broke it, but the Heartbeat soon does."""
        try:
            yield
        except RankLost as error:
            self._watch.ended.wait(4 * BEAT_SECONDS)
            raise self._watch.loss or error from None

    def ask(self, question: dict[str, Any], own_answer: Callable[[], Any]) -> list[Any]:
        """Every rank's answer. They all work at once; the first one's error is raised when all are done."""
        with self.naming_losses():
            self.peers.send(question, self.peers.others)
            answers = [own_answer()]
            replies = [self.peers.receive(rank) for rank in self.peers.others]
        for rank, reply in enumerate(replies, 1):
            if "error" in reply:
                raise LoadError(f"on rank {rank}: {reply['error']}")
        return answers + [reply["answer"] for reply in replies]

    def _start_here(self, options: LoadOptions) -> RankInfo:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")  # NCCL takes this in no other way
        self._store, ranks = host_store(), options.tensor_parallel
        seat = RankInfo(
            ranks=ranks, local_ranks=ranks, address=LOOPBACK, store_host=LOOPBACK, store_port=self._store.port
        )
        for rank in range(1, ranks):
            self.processes.append(
                start_follower(replace(options, seat=replace(seat, rank=rank, local_rank=rank)))
            )
        return seat

    def _require_alive(self) -> None:
        for rank, process in enumerate(self.processes, 1):
            if process.poll() is not None:
                raise RankLost(f"Rank {rank} died as it started, with status {process.returncode}")


def _disband(processes: Sequence["Popen[bytes]"], watches: Sequence[Heartbeat]) -> None:
    for watch in watches:
        watch.close()
    for process in processes:
        end_follower(process)


class ParallelRunner(Decoder):
    """`spec` is the whole model's. Every rank has the same pages, each with its own heads in them."""

    def __init__(
        self,
        team: RankGroup,
        blueprint: LazyModel,
        backend: Backend,
        context_size: int,
        max_rows: int,
        sequences: int,
    ) -> None:
        self._team = team
        self._rank = rank = Rank(team.peers, blueprint, backend)
        self.spec = blueprint.decoder_spec("--tensor-parallel")
        offers = [
            RankReport(**one) for one in team.ask({"open": blueprint.recipe}, lambda: asdict(rank.offer()))
        ]
        for index, offer in enumerate(offers):
            if offer.model != offers[0].model:
                raise LoadError(f"rank {index} has another {blueprint.name} than rank 0; copy one to all")
        nccl = uses_nccl(offers)
        spare = spare_tokens(blueprint.name, offers, NCCL_BYTES * nccl) * self.spec.kv_bytes_per_token
        self.limits = limits = fit_limits(self.spec, context_size, max_rows, sequences, spare)
        self._rank_bytes: list[int] = team.ask(
            {"limits": asdict(limits), "nccl": nccl}, lambda: rank.load(limits, nccl)
        )
        for index, offer in enumerate(offers):
            logger.info("Rank %d: %.2f GiB of weights, %s", index, offer.weight_bytes / GIB, offer.kernels)
        self.kernels = f"{backend.description}, {len(offers)} ranks over {'NCCL' if nccl else 'gloo'}"

    @property
    def weight_bytes(self) -> int:
        return sum(self._rank_bytes)

    @property
    def rank_bytes(self) -> list[int]:
        return self._rank_bytes

    def forward(self, batch: Batch) -> Tensor:
        with self._team.naming_losses():
            self._team.peers.send_bytes(pack_batch(batch), self._team.peers.others)
            return self._rank.forward(batch)


def uses_nccl(offers: Sequence[RankReport]) -> bool:
    """NCCL wants every rank on a GPU, and no two on the same."""
    gpus = {offer.memory for offer in offers if offer.on_gpu}
    nccl = len(gpus) == len(offers) and distributed.is_nccl_available()
    if gpus and not nccl:
        logger.warning(
            "%d ranks have %d GPU(s) between them, so they talk through host memory over gloo, which is "
            "slower than NCCL; give each rank a GPU of its own",
            len(offers),
            len(gpus),
        )
    return nccl


def spare_tokens(name: str, offers: Sequence[RankReport], reserved_bytes: int = 0) -> int:
    """How many tokens' keys and values the tightest memory holds beside its ranks' weights."""
    weights, token_bytes = Counter[str](), Counter[str]()
    for offer in offers:
        weights[offer.memory] += offer.weight_bytes + reserved_bytes
        token_bytes[offer.memory] += offer.kv_bytes_per_token
    for rank, offer in enumerate(offers):
        if weights[offer.memory] > offer.free_bytes:
            raise LoadError(
                f"{name} needs {weights[offer.memory] / GIB:.2f} GiB of memory where rank {rank} runs, but "
                f"{offer.free_bytes / GIB:.2f} GiB is free; use more devices, fewer bits or a smaller model"
            )
    return min((one.free_bytes - weights[one.memory]) // token_bytes[one.memory] for one in offers)
