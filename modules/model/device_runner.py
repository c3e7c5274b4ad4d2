"""The Runner for a model that is on one device."""

from torch import Tensor

from halfbyte.kernels.backend import Backend, Limits
from halfbyte.kernels.batch import Batch
from halfbyte.kernels.transfer import Transfer
from halfbyte.loaders.spec import WeightReader
from halfbyte.modules.model.graph import DecoderGraph


class DeviceRunner:
    """A graph compiled into one program."""

    def __init__(self, graph: DecoderGraph, weights: WeightReader, backend: Backend, limits: Limits) -> None:
        self.spec = graph.spec
        self.limits = limits
        self.profile = backend.profile
        self.kernels = backend.description
        self._logits = graph.logits
        self._program = backend.compile(graph.ops(weights), limits)
        self.weight_bytes = self._program.weight_bytes

    def forward(self, batch: Batch) -> Tensor:
        self._program.run(batch)
        return self._program.buffer(self._logits)[: len(batch.output_rows)]

    def transfer(self) -> Transfer:
        return self._program.transfer()
