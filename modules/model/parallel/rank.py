"""What every rank does, rank 0 included: size up its shard, load it, and run steps."""

import io
import socket
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from halfbyte.kernels.backend import Backend, Limits
from halfbyte.kernels.batch import Batch, PictureRows
from halfbyte.kernels.choice import device_of
from halfbyte.kernels.transfer import Kept, Transfer
from halfbyte.loaders.cache_shape import CacheShape
from halfbyte.modules.model.device_runner import DeviceRunner
from halfbyte.modules.model.fingerprint import fingerprint
from halfbyte.modules.model.lazy_model import LazyModel
from halfbyte.modules.model.parallel.collectives import Collectives, GlooCollectives, NcclCollectives
from halfbyte.modules.model.parallel.peers import Peers
from halfbyte.modules.model.parallel.shard import ShardedGraph, ShardedWeights
from halfbyte.modules.model.parallel.split import split
from halfbyte.modules.model.rank_info import RankInfo

STEP = b"step"  # starts a batch's message; any but that and ITEM is JSON


@dataclass(frozen=True, slots=True, kw_only=True)
class RankReport:
    """What a rank tells rank 0 before any weight is read."""

    model: str  # the same on every rank, if they have the same model
    kernels: str
    on_gpu: bool
    memory: str  # ranks that have the same one share their `free_bytes`
    free_bytes: int
    weight_bytes: int
    cache: CacheShape

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        """The reverse of `dataclasses.asdict`."""
        return replace(cls(**values), cache=CacheShape(**values["cache"]))


class Rank:
    def __init__(self, peers: Peers, model: LazyModel, backend: Backend) -> None:
        self._peers, self._model, self._backend = peers, model, backend
        self._spec = model.decoder_spec("--tensor-parallel")
        shards = split(self._spec, peers.size, model.input_multiple)
        self._shard = shards[peers.rank]
        self._widths = [len(shard.vocabulary) for shard in shards]

    def report(self) -> RankReport:
        spec, own, device = self._spec, self._shard.spec, device_of(self._backend)
        whole = self._model.footprint(self._backend)
        layers = sum(whole.layers) * own.layer_parameters / spec.layer_parameters
        held = layers + (0 if self._shard.rank else whole.inputs)
        on_gpu = device.type == "cuda"
        return RankReport(
            model=self._model.identity,
            kernels=self._backend.description,
            on_gpu=on_gpu,
            memory=f"GPU {torch.cuda.get_device_properties(device).uuid}" if on_gpu else socket.gethostname(),
            free_bytes=self._backend.free_bytes(),
            weight_bytes=int(held + whole.head * own.vocab_size / spec.vocab_size),
            cache=own.cache,
        )

    def load(self, limits: Limits, nccl: bool) -> int:
        """Reads this rank's weights, and gives the bytes of them that a step reads."""
        peers, backend, model = self._peers, self._backend, self._model
        collectives: Collectives = (
            NcclCollectives.open(peers, device_of(backend)) if nccl else GlooCollectives(peers)
        )
        spec = self._spec.for_context(limits.max_positions)
        shard = split(spec, peers.size, model.input_multiple)[peers.rank]
        weights = ShardedWeights(model.weights(peers.rank, peers.size), shard)
        graph = ShardedGraph(shard, collectives.broadcast, collectives.all_reduce)
        self._runner = DeviceRunner(graph, model.with_head_for(backend, weights), backend, limits)
        self._collectives = collectives
        return self._runner.weight_bytes

    def forward(self, batch: Batch) -> Tensor:
        """The logits, on rank 0."""
        own = self._runner.forward(batch)
        return (
            self._collectives.gather(own, self._widths) if len(own) else torch.empty(0, self._spec.vocab_size)
        )

    @cached_property
    def transfer(self) -> Transfer:
        return self._runner.transfer()

    def describe_transfer(self) -> dict[str, Any]:
        """For a FollowerTransfer. Another machine has files and kernels of its own."""
        limits = self._runner.limits
        own = fingerprint(self._model.origin(limits.max_positions), self._backend.description, limits)
        return {"layout": f"{self.transfer.layout} {own}", "sizes": list(map(self.transfer.size, Kept))}


def rank_gpu(rank_info: RankInfo) -> int:
    return rank_info.local_rank % max(1, torch.cuda.device_count())


def pack_batch(batch: Batch) -> bytes:
    pictures = _pack_pictures(batch.pictures)
    sizes = np.array([len(batch.tokens), *batch.page_table.shape, len(pictures)], np.int32)
    by_row, tables = (batch.tokens, batch.positions, batch.saves), (batch.page_table, batch.window_table)
    arrays = sizes, *by_row, batch.starts, batch.slots, *map(np.ravel, tables), batch.output_rows
    return STEP + np.concatenate(arrays).tobytes() + pictures


def unpack_batch(message: bytearray) -> Batch:
    rows, sequences, columns, picture_bytes = np.frombuffer(message, np.int32, 4, len(STEP)).tolist()
    cut = len(message) - picture_bytes
    words = np.frombuffer(memoryview(message)[len(STEP) : cut], np.int32)
    pictures = PictureRows(**np.load(io.BytesIO(message[cut:]))) if picture_bytes else PictureRows()
    ends = list(accumulate([rows, rows, rows, sequences + 1, sequences, 2 * sequences * columns]))
    tokens, positions, saves, starts, slots, tables, output_rows = np.split(words[4:], ends)
    page_table, window_table = tables.reshape(2, sequences, columns)
    return Batch(
        tokens, positions, starts, page_table, output_rows, window_table, slots, saves, pictures=pictures
    )


def _pack_pictures(pictures: PictureRows) -> bytes:
    arrays = {field.name: getattr(pictures, field.name) for field in fields(pictures)}
    packed = io.BytesIO()
    if present := {name: array for name, array in arrays.items() if array is not None}:
        np.savez(packed, **present)
    return packed.getvalue()
