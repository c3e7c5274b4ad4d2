"""A rank other than 0: it loads what rank 0 names, and runs each batch that rank 0 sends."""

import json
import logging
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

import torch

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.choice import choose_backend
from halfbyte.kernels.errors import HalfbyteError
from halfbyte.modules.model.lazy_model import CheckpointModel, LazyModel
from halfbyte.modules.model.options import LoadOptions
from halfbyte.modules.model.parallel.heartbeat import Heartbeat
from halfbyte.modules.model.parallel.peers import Peers, RankLost
from halfbyte.modules.model.parallel.rank import STEP, Rank, rank_gpu, rank_threads, unpack_batch
from halfbyte.modules.model.parallel.rendezvous import await_call
from halfbyte.modules.model.random_model import RandomModel

logger = logging.getLogger(__name__)


def follow(options: LoadOptions, on_loss: Callable[[RankLost], None]) -> None:
    """Returns when rank 0 has gone."""
    assert options.seat is not None
    if options.kernels in ("auto", "cuda") and not options.cpu_only and torch.cuda.is_available():
        torch.cuda.set_device(rank_gpu(options.seat))  # now, since starting CUDA can hold up the beats
    peers = await_call(options.seat)
    watch, orders = Heartbeat(peers, on_loss), _Orders(peers, options)
    try:
        while True:
            orders.obey(peers.receive_bytes(0))
    except RankLost:
        watch.ended.wait()  # if this rank left now, rank 0 might name it for another's death


class _Orders:
    def __init__(self, peers: Peers, options: LoadOptions) -> None:
        self._peers = peers
        self._options = options
        self._rank: Rank | None = None
        self._native = False

    def obey(self, message: bytearray) -> None:
        if message.startswith(STEP):
            assert self._rank is not None
            self._rank.forward(unpack_batch(message))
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
            return asdict(self._rank.offer())
        assert self._rank is not None
        weight_bytes = self._rank.load(Limits(**question["limits"]), question["nccl"])
        if self._native:
            torch.set_num_threads(1)  # the kernels have their own threads
        return weight_bytes

    def _open(self, options: dict[str, Any], shape: dict[str, Any] | None = None) -> Rank:
        """Rank 0 says what to load. This rank's flags say where its models are, and narrow its kernels."""
        own, chosen = self._options, replace(self._options, **options)
        kernels = chosen.kernels if own.kernels == "auto" else own.kernels
        backend = choose_backend(kernels, rank_threads(own), own.cpu_only or chosen.cpu_only)
        self._native = backend.name == "cpu"
        blueprint: LazyModel = RandomModel(chosen, **shape) if shape else CheckpointModel.find(chosen)
        return Rank(self._peers, blueprint, backend)
