"""What every rank does, rank 0 included: size up its share, load it, and run steps."""

import socket
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from halfbyte.kernels.backend import Backend, Limits
from halfbyte.kernels.batch import Batch
from halfbyte.kernels.choice import device_of
from halfbyte.kernels.host import default_threads
from halfbyte.modules.model.graph import Decoder
from halfbyte.modules.model.lazy_model import LazyModel
from halfbyte.modules.model.options import LoadOptions, RankInfo
from halfbyte.modules.model.parallel.collectives import Collectives, GlooCollectives, NcclCollectives
from halfbyte.modules.model.parallel.peers import Peers
from halfbyte.modules.model.parallel.shard import ShardedGraph, ShardedWeights
from halfbyte.modules.model.parallel.split import split

STEP = b"step"  # starts a batch's message; any other is JSON


@dataclass(frozen=True, slots=True, kw_only=True)
class RankReport:
    """What a rank tells rank 0 before any weight is read."""

    model: str  # the same on every rank, if they have the same model
    kernels: str
    on_gpu: bool
    memory: str  # ranks that have the same one share their `free_bytes`
    free_bytes: int
    weight_bytes: int
    kv_bytes_per_token: int


class Rank:
    def __init__(self, peers: Peers, blueprint: LazyModel, backend: Backend) -> None:
        self._peers, self._blueprint, self._backend = peers, blueprint, backend
        self._spec = blueprint.decoder_spec("--tensor-parallel")
        shares = split(self._spec, peers.size)
        self._share = shares[peers.rank]
        self._widths = [len(share.vocabulary) for share in shares]

    def offer(self) -> RankReport:
        spec, share, device = self._spec, self._share, device_of(self._backend)
        whole = self._blueprint.footprint(self._backend)
        held = sum(whole.layers) * share.layer_fraction(spec) + (0 if share.rank else whole.inputs)
        on_gpu = device.type == "cuda"
        return RankReport(
            model=self._blueprint.identity,
            kernels=self._backend.description,
            on_gpu=on_gpu,
            memory=f"GPU {torch.cuda.get_device_properties(device).uuid}" if on_gpu else socket.gethostname(),
            free_bytes=self._backend.free_bytes(),
            weight_bytes=int(held + whole.head * len(share.vocabulary) / spec.vocab_size),
            kv_bytes_per_token=share.narrow(spec).kv_bytes_per_token,
        )

    def load(self, limits: Limits, nccl: bool) -> int:
        """Gives the bytes of weights that a step reads on this rank."""
        peers, backend, blueprint = self._peers, self._backend, self._blueprint
        together: Collectives = (
            NcclCollectives.open(peers, device_of(backend)) if nccl else GlooCollectives(peers)
        )
        spec = self._share.narrow(self._spec)
        weights = ShardedWeights(blueprint.weights(peers.rank, peers.size), self._share, spec.head_dim)
        graph = ShardedGraph(spec, peers.rank, together.broadcast, together.all_reduce)
        self._decoder = Decoder(spec, blueprint.with_head_for(backend, weights), backend, limits, graph)
        self._together = together
        return self._decoder.weight_bytes

    def forward(self, batch: Batch) -> Tensor:
        """The logits, on rank 0."""
        own = self._decoder.forward(batch)
        return self._together.gather(own, self._widths) if len(own) else torch.empty(0, self._spec.vocab_size)


def rank_threads(options: LoadOptions) -> int | None:
    """Unless --threads says otherwise, the ranks on a machine share its cores."""
    local_ranks = options.seat.local_ranks if options.seat else options.tensor_parallel
    return options.threads or (max(1, default_threads() // local_ranks) if local_ranks > 1 else None)


def rank_gpu(seat: RankInfo) -> int:
    return seat.local_rank % max(1, torch.cuda.device_count())


def pack_batch(batch: Batch) -> bytes:
    sizes = np.array([len(batch.tokens), *batch.page_table.shape], np.int32)
    arrays = sizes, batch.tokens, batch.positions, batch.starts, batch.page_table.ravel(), batch.output_rows
    return STEP + np.concatenate(arrays).tobytes()


def unpack_batch(message: bytearray) -> Batch:
    words = np.frombuffer(message, np.int32, offset=len(STEP))
    rows, sequences, columns = words[:3].tolist()
    ends = list(accumulate([rows, rows, sequences + 1, sequences * columns]))
    tokens, positions, starts, page_table, output_rows = np.split(words[3:], ends)
    return Batch(tokens, positions, starts, page_table.reshape(sequences, columns), output_rows)
