"""Whole models on torch's meta device, where the real code allocates and launches but computes nothing."""

import gc
from contextlib import nullcontext
from functools import cache

import torch

from benchmarks.gpu_tables import MixedWeights
from halfbyte.kernels.cuda import CudaBackend
from halfbyte.kernels.cuda.gpu import Gpu
from halfbyte.kernels.ops import Projection
from halfbyte.kernels.packing import packed_length
from halfbyte.kernels.weight import QuantizedWeight
from halfbyte.loaders.random_weights import RandomWeights
from halfbyte.loaders.spec import InputWeights, OutputWeights
from halfbyte.modules.model.device_runner import DeviceRunner
from halfbyte.modules.model.graph import DecoderGraph
from tests.kernels.cuda.emulator import H100
from tests.kernels.table_weights import random_table_weight


class CountingGpu(Gpu):
    def __init__(self, card=H100):
        super().__init__(torch.device("meta"), card)
        self.launches = []

    def active(self):
        return nullcontext()

    def upload(self, values, to):
        pass

    def multiply(self, x, weights, out):
        self.launches.append("cuBLAS")

    def record(self, work):
        work()
        return work

    def is_faster(self, first, second):
        return False

    def _start(self, launch, scalars):
        self.launches.append(launch.kernel)


def held_bytes():
    """Of every tensor on the meta device, however it was made, each rounded up as torch's allocator does."""
    gc.collect()
    tensors = (one for one in gc.get_objects() if type(one) is torch.Tensor and one.is_meta)
    storages = {one.untyped_storage()._cdata: one.untyped_storage().nbytes() for one in tensors}
    return sum(size + -size % 512 for size in storages.values())


def hollow(*shape, dtype):
    """A tensor that takes no memory."""
    return torch.ones((), dtype=dtype).expand(shape)


def hollow_weight(outputs, inputs, bits=4, act_order=False):
    groups = (inputs // 128, outputs)
    return QuantizedWeight(
        hollow(packed_length(inputs, bits), outputs, dtype=torch.int32),
        hollow(*groups, dtype=torch.float16),
        hollow(*groups, dtype=torch.uint8),
        bits,
        inputs,
        128,
        torch.arange(inputs) % groups[0] if act_order else None,
    )


class HollowWeights(RandomWeights):
    """With the 8-bit head that loading gives a quantized model."""

    def inputs(self):
        spec = self.spec
        tokens = hollow(spec.vocab_size, spec.hidden_size, dtype=torch.float16)
        return InputWeights(tokens=tokens, positions=tokens[:2048] if spec.family == "opt" else None)

    def outputs(self):
        head = hollow_weight(self.spec.vocab_size, self.spec.hidden_size, 8)
        return OutputWeights(norm=self._norm(self.spec.hidden_size), head=Projection(head))

    def _projection(self, outputs, inputs, random):
        bias = torch.ones(outputs) if self.spec.norm_kind == "layer" else None
        return Projection(hollow_weight(outputs, inputs, self.bits, self.act_order), bias)


def hollow_runner(gpu, spec, limits, act_order=False):
    return DeviceRunner(
        DecoderGraph(spec), HollowWeights(spec, act_order=act_order), CudaBackend(gpu), limits
    )


def hollow_table_weight(form, outputs, inputs):
    one = random_table_weight(form, 1, inputs)
    return one.with_tensors({name: column.expand(-1, outputs) for name, column in one.tensors().items()})


def hollow_mixed_runner(gpu, spec, limits):
    """With the types of a Q4_K_M file."""
    weights = MixedWeights(spec, cache(hollow_table_weight))
    return DeviceRunner(DecoderGraph(spec), weights, CudaBackend(gpu), limits)
