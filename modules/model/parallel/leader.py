"""Rank 0: it starts or calls the other ranks, has them load a model, and is the engine's Runner."""

import logging
import os
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from subprocess import Popen
from typing import Any

from torch import Tensor, distributed

from halfbyte.kernels.backend import Backend
from halfbyte.kernels.batch import Batch
from halfbyte.kernels.choice import device_of
from halfbyte.kernels.host import GIB
from halfbyte.kernels.step_profile import CPU_STEPS, combine_profiles
from halfbyte.kernels.transfer import JoinedTransfer
from halfbyte.loaders.cache_shape import CacheShape
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.locate import ModelDirs
from halfbyte.modules.model.context import Memory, fit_context
from halfbyte.modules.model.lazy_model import LazyModel
from halfbyte.modules.model.memory import Capacity
from halfbyte.modules.model.parallel.follower import end_follower, start_follower
from halfbyte.modules.model.parallel.heartbeat import BEAT_SECONDS, Heartbeat
from halfbyte.modules.model.parallel.peers import RankLost
from halfbyte.modules.model.parallel.rank import Rank, RankReport, pack_batch
from halfbyte.modules.model.parallel.rendezvous import LOOPBACK, call_followers, host_store
from halfbyte.modules.model.parallel.transfer import FollowerTransfer
from halfbyte.modules.model.plan import BackendChoice, TensorParallel
from halfbyte.modules.model.rank_info import RankInfo

logger = logging.getLogger(__name__)

NCCL_BYTES = GIB // 2  # set aside on each GPU for its buffers


class RankGroup:
    """The other ranks. They hold one model at a time, and end with this object or this process.

    `on_loss` comes from another thread. It should end the process, since a step may be stuck for good.
    """

    def __init__(
        self,
        placement: TensorParallel,
        model_dirs: ModelDirs,
        choice: BackendChoice,
        on_loss: Callable[[RankLost], None],
    ) -> None:
        self.processes: list[Popen[bytes]] = []  # those that it started
        heartbeats: list[Heartbeat] = []
        self.close = weakref.finalize(self, _shut_down, self.processes, heartbeats)
        try:
            own = placement.rank_info or self._start_here(placement.ranks, model_dirs, choice)
            self.peers = call_followers(own, self._require_alive)
        except BaseException:
            self.close()
            raise
        heartbeats.append(heartbeat := Heartbeat(self.peers, on_loss))
        self._heartbeat = heartbeat

    @contextmanager
    def naming_losses(self) -> Iterator[None]:
        """Names the lost rank in an error. A broken connection does not, but the heartbeat soon does."""
        try:
            yield
        except RankLost as error:
            self._heartbeat.ended.wait(4 * BEAT_SECONDS)
            raise self._heartbeat.loss or error from None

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

    def _start_here(self, ranks: int, model_dirs: ModelDirs, choice: BackendChoice) -> RankInfo:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")  # NCCL takes this in no other way
        self._store = host_store()
        own = RankInfo(
            ranks=ranks, local_ranks=ranks, address=LOOPBACK, store_host=LOOPBACK, store_port=self._store.port
        )
        for rank in range(1, ranks):
            self.processes.append(
                start_follower(replace(own, rank=rank, local_rank=rank), model_dirs, choice)
            )
        return own

    def _require_alive(self) -> None:
        for rank, process in enumerate(self.processes, 1):
            if process.poll() is not None:
                raise RankLost(f"Rank {rank} died as it started, with status {process.returncode}")


def _shut_down(processes: Sequence["Popen[bytes]"], heartbeats: Sequence[Heartbeat]) -> None:
    for heartbeat in heartbeats:
        heartbeat.close()
    for process in processes:
        end_follower(process)


class ParallelRunner:
    """The Runner for a model that is split among ranks.

    `spec` is the whole model's. Every rank has the same pages and slots, with its own heads in them.
    """

    def __init__(
        self, group: RankGroup, model: LazyModel, choice: BackendChoice, backend: Backend, capacity: Capacity
    ) -> None:
        self._group = group
        self._rank = rank = Rank(group.peers, model, backend)
        self.spec = model.decoder_spec("--tensor-parallel")
        opening = {"model": asdict(model.request), "kernels": choice.kernels, "cpu_only": choice.cpu_only}
        answers = group.ask({"open": opening}, lambda: asdict(rank.report()))
        reports = list(map(RankReport.from_dict, answers))
        for index, report in enumerate(reports):
            if report.model != reports[0].model:
                raise LoadError(f"rank {index} has another {model.name} than rank 0; copy one to all")
        nccl = uses_nccl(reports)
        spares = spare_memories(model.name, reports, NCCL_BYTES * nccl)
        memories = [
            Memory(
                cache, spare, one.weight_bytes, one.on_gpu, is_plain_torch=one.kernels.startswith("reference")
            )
            for (cache, spare), one in zip(spares, reports, strict=True)
        ]
        memories[0] = replace(memories[0], device=device_of(backend))  # the others' fill at the same pace
        # Without NCCL the ranks' sums and logits pass through the host, which then sets the pace.
        self.profile = combine_profiles([backend.profile], logits_on_gpu=True) if nccl else CPU_STEPS
        self.limits = fit_context(self.spec, capacity, self.profile, memories)
        limits = replace(self.limits, memories=())
        self.rank_bytes: list[int] = group.ask(
            {"limits": asdict(limits), "nccl": nccl}, lambda: rank.load(limits, nccl)
        )
        for index, report in enumerate(reports):
            logger.info("Rank %d: %.2f GiB of weights, %s", index, report.weight_bytes / GIB, report.kernels)
        self.kernels = f"{backend.description}, {len(reports)} ranks over {'NCCL' if nccl else 'gloo'}"
        self.weight_bytes = sum(self.rank_bytes)

    def forward(self, batch: Batch) -> Tensor:
        with self._group.naming_losses():
            self._group.peers.send_bytes(pack_batch(batch), self._group.peers.others)
            return self._rank.forward(batch)

    def transfer(self) -> JoinedTransfer:
        group = self._group
        _, *answers = group.ask({"transfer": True}, lambda: None)
        followers = (
            FollowerTransfer(group.peers, rank, group.naming_losses, **answer)
            for rank, answer in enumerate(answers, 1)
        )
        return JoinedTransfer([self._rank.transfer, *followers])


def uses_nccl(reports: Sequence[RankReport]) -> bool:
    """Whether the ranks can use NCCL, which wants each on a GPU of its own."""
    gpus = {report.memory for report in reports if report.on_gpu}
    nccl = len(gpus) == len(reports) and distributed.is_nccl_available()
    if gpus and not nccl:
        logger.warning(
            "%d ranks have %d GPU(s) between them, so they talk through host memory over gloo, which is "
            "slower than NCCL; give each rank a GPU of its own",
            len(reports),
            len(gpus),
        )
    return nccl


def spare_memories(
    name: str, reports: Sequence[RankReport], reserved_bytes: int = 0
) -> list[tuple[CacheShape, int]]:
    """For each memory, its ranks' part of the cache and the bytes that their weights leave for it."""
    weights, caches = Counter[str](), defaultdict[str, CacheShape](CacheShape)
    for report in reports:
        weights[report.memory] += report.weight_bytes + reserved_bytes
        caches[report.memory] += report.cache
    for rank, report in enumerate(reports):
        if weights[report.memory] > report.free_bytes:
            raise LoadError(
                f"{name} needs {weights[report.memory] / GIB:.2f} GiB of memory where rank {rank} runs, but "
                f"{report.free_bytes / GIB:.2f} GiB is free; use more devices, fewer bits or a smaller model"
            )
    return [(caches[one.memory], one.free_bytes - weights[one.memory]) for one in reports]
