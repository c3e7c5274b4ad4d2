"""One attention layer after a long context, with 16-bit and with 8-bit keys and values."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.batch import Batch, Span, pages_for
from halfbyte.kernels.check_cases.inputs import attention_op
from halfbyte.kernels.cuda import CudaBackend
from halfbyte.kernels.cuda.gpu import Gpu

MOST_DIFFERENCE = 0.05  # far above the rounding to 8 bits, and far below any wrong sum


def time_attention(gpu: Gpu) -> dict[str, Any]:
    """Llama 3 8B's heads. A step has several layers, so that the host's part in it does not show."""
    real = gpu.device.type == "cuda"
    sizes = ((32, 8, 128), 8, 65536, 512) if real else ((2, 1, 64), 1, 40, 20)
    (wide, expected), (narrow, actual) = (_timings(gpu, kv_bits, *sizes) for kv_bits in (16, 8))
    difference = float((actual - expected).norm() / expected.norm())
    return {"passed": difference < MOST_DIFFERENCE, "difference": difference, "timings": [wide, narrow]}


def _timings(
    gpu: Gpu, kv_bits: int, heads: tuple[int, int, int], layers: int, tokens: int, rows: int
) -> tuple[dict[str, float], Tensor]:
    """A layer's times for the context's last chunk and for its last token, and that token's result."""
    op, pages, generator = attention_op(*heads), pages_for(tokens), torch.Generator(gpu.device).manual_seed(0)
    limits = Limits(rows, tokens, pages, promised_pages=pages, kv_bits=kv_bits)
    program = CudaBackend(gpu).compile([op] * layers, limits)

    def last(count: int, end: int = tokens) -> Batch:
        return Batch.of([Span([0] * count, end - count, range(pages_for(end)))])

    for end in range(rows, tokens + 1, rows):
        program.buffer(op.qkv)[:rows].normal_(generator=generator)
        program.run(last(rows, end))
    timing: dict[str, float] = {"kv_bits": kv_bits, "context": tokens}
    for name, count in ((f"prompt_of_{rows}_us", rows), ("decode_us", 1)):
        step = partial(program.run, last(count))
        timing[name] = 1000 * gpu.milliseconds(step, 9) / layers
    return timing, program.buffer(op.out)[0].clone()
