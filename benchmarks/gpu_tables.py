"""Weights with a table, as GGUF files have: one large linear of each kind, and a model that mixes two."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from benchmarks.gpu_products import COPIES, microseconds
from halfbyte.kernels.backend import Limits
from halfbyte.kernels.cuda import CudaBackend
from halfbyte.kernels.cuda.gpu import Gpu
from halfbyte.kernels.ops import Buffer, Linear, Norm, Projection
from halfbyte.kernels.weight import QuantizedWeight
from halfbyte.loaders.blocks import Block
from halfbyte.loaders.blocks.block import BlockWeights
from halfbyte.loaders.spec import DecoderSpec, InputWeights, LayerWeights, OutputWeights
from tests.kernels.table_weights import random_table_weight

FORMS = ("Q4_0", "Q4_K", "IQ4_XS", "NVFP4", "Q5_K", "Q6_K", "Q8_0")


@dataclass(frozen=True, slots=True)
class MixedWeights:
    """A WeightReader like Q4_K_M: Q6_K for the head, and in half the layers for values and `down`."""

    spec: DecoderSpec
    make: Callable[[str, int, int], QuantizedWeight]  # from a form, outputs and inputs

    def inputs(self) -> InputWeights:
        return InputWeights(tokens=self.make("Q4_K", self.spec.vocab_size, self.spec.hidden_size))

    def layer(self, index: int) -> LayerWeights:
        wider = ("value", "down") if index % 2 else ()
        return LayerWeights(*(self._block(block, wider) for block in self.spec.layers[index]))

    def outputs(self) -> OutputWeights:
        head = self.make("Q6_K", self.spec.vocab_size, self.spec.hidden_size)
        return OutputWeights(norm=self._norm(), head=Projection(head))

    def _block(self, block: Block, wider: tuple[str, ...]) -> BlockWeights:
        linears = {
            role: Projection(self.make("Q6_K" if role in wider else "Q4_K", *shape))
            for role, shape in block.linear_shapes(self.spec.hidden_size).items()
        }
        return BlockWeights(self._norm(), linears, {})

    def _norm(self) -> Norm:
        return Norm("rms", torch.ones(self.spec.hidden_size), None, 1e-5)


def weight_on(gpu: Gpu, form: str, outputs: int, inputs: int) -> QuantizedWeight:
    with gpu.device:
        return random_table_weight(form, outputs, inputs)


def time_tables(gpu: Gpu) -> dict[str, Any]:
    real = gpu.device.type == "cuda"
    inputs, outputs, row_counts = (8192, 28672, (1, 8, 16, 32, 64, 2048)) if real else (256, 128, (1, 65))
    with gpu.active():
        timings = [one for form in FORMS for one in _timings(gpu, form, inputs, outputs, row_counts)]
    return {"passed": all(timing["error"] < 3e-3 for timing in timings), "timings": timings}


def _timings(
    gpu: Gpu, form: str, inputs: int, outputs: int, row_counts: tuple[int, ...]
) -> list[dict[str, Any]]:
    weight = weight_on(gpu, form, outputs, inputs)
    op = Linear(Buffer("x", inputs), Buffer("out", outputs), (Projection(weight),))
    program = CudaBackend(gpu).compile([op] * COPIES, Limits(row_counts[-1], 0, 0))
    products, halves = program.products, weight.dequantize().half().contiguous()  # far larger than L2

    def timing(rows: int) -> dict[str, Any]:
        x = program.buffer(op.x)[:rows].normal_().half()
        out = x.new_empty(rows, outputs)
        whole = microseconds(gpu, lambda i: (products[i].prepare(rows), products[i].multiply(rows)))
        return {
            "form": form,
            "rows": rows,
            "path": "fused" if rows <= products[0].most_fused_rows else "dequantized",
            "whole_op_us": whole,
            "weight_gb_per_second": products[0].matrix.nbytes / whole / 1000,
            "cublas_us": microseconds(gpu, lambda _: torch.mm(x, halves.T, out=out)),
            "error": float((program.buffer(op.out)[:rows] - out).abs().max() / out.abs().max()),
        }

    return [timing(rows) for rows in row_counts]
