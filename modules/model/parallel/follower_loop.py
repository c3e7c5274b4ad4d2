"""A follower's loop: it loads what rank 0 names, and runs each batch that rank 0 sends."""

import json
import logging
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.choice import KernelChoice, choose_backend
from halfbyte.kernels.errors import HalfbyteError
from halfbyte.loaders.sources.locate import ModelDirs
from halfbyte.modules.model.lazy_model import open_model
from halfbyte.modules.model.parallel.heartbeat import Heartbeat
from halfbyte.modules.model.parallel.peers import Peers, RankLost
from halfbyte.modules.model.parallel.rank import STEP, Rank, rank_gpu, unpack_batch
from halfbyte.modules.model.parallel.rendezvous import await_call
from halfbyte.modules.model.parallel.transfer import ITEM, move_item
from halfbyte.modules.model.plan import BackendChoice, ModelRequest
from halfbyte.modules.model.rank_info import RankInfo

logger = logging.getLogger(__name__)


def follow(
    rank_info: RankInfo, model_dirs: ModelDirs, choice: BackendChoice, on_loss: Callable[[RankLost], None]
) -> None:
    """Serves rank 0 until it has gone."""
    if choice.kernels in ("auto", "cuda") and not choice.cpu_only and torch.cuda.is_available():
        torch.cuda.set_device(rank_gpu(rank_info))  # now, since starting CUDA can hold up the beats
    peers = await_call(rank_info)
    heartbeat, follower = Heartbeat(peers, on_loss), _Follower(peers, model_dirs, choice)
    try:
        while True:
            follower.handle(peers.receive_bytes(0))
    except RankLost:
        heartbeat.ended.wait()  # if this rank left now, rank 0 might name it for another's death


class _Follower:
    def __init__(self, peers: Peers, model_dirs: ModelDirs, choice: BackendChoice) -> None:
        self._peers = peers
        self._model_dirs = model_dirs
        self._choice = choice
        self._rank: Rank | None = None
        self._native = False

    def handle(self, message: bytearray) -> None:
        if message.startswith(STEP):
            assert self._rank is not None
            self._rank.forward(unpack_batch(message))
            return
        if message.startswith(ITEM):
            assert self._rank is not None
            move_item(message, self._rank.transfer, self._peers)
            return
        try:
            reply = {"answer": self._answer(json.loads(message))}
        except Exception as error:
            logger.debug("Loading failed", exc_info=True)
            reply = {"error": str(error) if isinstance(error, HalfbyteError) else repr(error)}
        self._peers.send(reply, [0])

    def _answer(self, question: dict[str, Any]) -> Any:
        if "open" in question:
            self._rank = None
            self._rank = self._open(**question["open"])
            return asdict(self._rank.report())
        assert self._rank is not None
        if "transfer" in question:
            return self._rank.describe_transfer()
        weight_bytes = self._rank.load(Limits(**question["limits"]), question["nccl"])
        if self._native:
            torch.set_num_threads(1)  # the kernels have their own threads
        return weight_bytes

    def _open(self, model: dict[str, Any], kernels: KernelChoice, cpu_only: bool) -> Rank:
        """Opens what rank 0 names. This rank's own flags say where its models are, and narrow its kernels."""
        own = self._choice
        backend = choose_backend(
            kernels if own.kernels == "auto" else own.kernels, own.threads, own.cpu_only or cpu_only
        )
        self._native = backend.name == "cpu"
        opened = open_model(ModelRequest.from_dict(model), self._model_dirs, self._peers.size)
        return Rank(self._peers, opened, backend)
