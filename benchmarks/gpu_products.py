"""One large 4-bit linear against cuBLAS in float16 and torch's own int4 kernel, all replayed as CUDA graphs.

The targets are judged on our whole op, from float32 to float32, though the peers start from 16 bits.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.cuda import CudaBackend
from halfbyte.kernels.cuda.gpu import Gpu
from halfbyte.kernels.ops import Buffer, Linear, Projection
from halfbyte.kernels.weight import QuantizedWeight

GROUP = 128
COPIES = 4  # of the weights, used in turn, so that none is still in L2 when it is read again


def target(gpu: Gpu, name: str, value: float, least: float) -> dict[str, Any]:
    return {
        "name": name,
        "value": value,
        "least": least,
        "met": value >= least if gpu.device.type == "cuda" else None,
    }


def microseconds(gpu: Gpu, work: Callable[[int], object]) -> float:
    """For one turn of `work`, which is told what copy to use."""

    def several() -> None:
        for turn in range(2 * COPIES if gpu.device.type == "cuda" else 1):
            work(turn % COPIES)

    return 1000 * gpu.milliseconds(gpu.record(several), 9) / (2 * COPIES)


def time_products(gpu: Gpu) -> dict[str, Any]:
    real = gpu.device.type == "cuda"
    narrow, wide, row_counts = (
        (8192, 28672, (1, 2, 4, 8, 16, 32, 64, 128, 512, 2048)) if real else (128, 256, (1, 65))
    )
    with gpu.active():
        timings = _timings(gpu, narrow, wide, row_counts) + _timings(gpu, wide, narrow, row_counts)

    def worst(peer: str, rows: range) -> float:
        return min(timing[peer] / timing["whole_op_us"] for timing in timings if timing["rows"] in rows)

    few, most = range(1, 17), range(row_counts[-1], row_counts[-1] + 1)
    targets = [
        target(gpu, "1-16 rows, over cuBLAS", worst("cublas_us", few), 3.5),
        target(gpu, "1-16 rows, over _weight_int4pack_mm", worst("int4pack_us", few), 1.2),
        target(gpu, f"{most[0]} rows, over cuBLAS", worst("cublas_us", most), 0.85),
    ]
    return {
        "passed": all(timing["error"] < 3e-3 for timing in timings),
        "timings": timings,
        "targets": targets,
    }


def _timings(gpu: Gpu, inputs: int, outputs: int, row_counts: tuple[int, ...]) -> list[dict[str, Any]]:
    weight = _random_weight(gpu.device, inputs, outputs)
    op = Linear(Buffer("x", inputs), Buffer("out", outputs), (Projection(weight),))
    program = CudaBackend(gpu).compile([op] * COPIES, Limits(row_counts[-1], 0, 0))
    halves = [weight.dequantize().half().contiguous() for _ in range(COPIES)]
    int4pack = [_torch_int4(weight) for _ in range(COPIES)]

    def timing(rows: int) -> dict[str, Any]:
        x = program.buffer(op.x)[:rows].normal_().half()
        x_bfloat, out = x.bfloat16(), x.new_empty(rows, outputs)
        products = program.products
        result = {
            "inputs": inputs,
            "outputs": outputs,
            "rows": rows,
            "path": "fused" if rows <= products[0].most_fused_rows else "dequantized",
            "whole_op_us": microseconds(
                gpu, lambda i: (products[i].prepare(rows), products[i].multiply(rows))
            ),
            "cublas_us": microseconds(gpu, lambda i: torch.mm(x, halves[i].T, out=out)),
            "product_alone_us": microseconds(gpu, lambda i: products[i].multiply(rows)),
            "int4pack_us": microseconds(gpu, lambda i: int4pack[i](x_bfloat)) if rows <= 64 else None,
        }
        return {**result, "error": float((program.buffer(op.out)[:rows] - out).abs().max() / out.abs().max())}

    return [timing(rows) for rows in row_counts]


def _random_weight(device: torch.device, inputs: int, outputs: int) -> QuantizedWeight:
    groups = (inputs // GROUP, outputs)
    codes = torch.randint(16, (inputs, outputs), dtype=torch.uint8, device=device)
    scales = (0.5 + torch.rand(groups, device=device)) / 8 / inputs**0.5
    return QuantizedWeight.from_codes(
        codes, scales.half(), torch.randint(7, 10, groups, device=device), 4, GROUP
    )


def _torch_int4(weight: QuantizedWeight) -> Callable[[Tensor], Tensor]:
    """torch's kernel takes bfloat16, and defines a weight as (code - 8) * scale + offset."""
    codes, scales = weight.unpack().T.contiguous(), weight.scales.float()
    groups = torch.stack([scales, (8 - weight.zeros.float()) * scales], -1).bfloat16()
    if not codes.is_cuda:
        packed = torch._convert_weight_to_int4pack_for_cpu(codes.int(), 1)
        return lambda x: torch._weight_int4pack_mm_for_cpu(x, packed, GROUP, groups)
    packed = torch._convert_weight_to_int4pack(codes[:, 0::2] << 4 | codes[:, 1::2], 8)
    return lambda x: torch._weight_int4pack_mm(x, packed, GROUP, groups)
