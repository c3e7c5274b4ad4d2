"""8-bit keys and values. Values are rounded alike; a key's code may differ by one where it is near a tie."""

from dataclasses import replace

import pytest
import torch

from halfbyte.kernels import kv_growth
from halfbyte.kernels.batch import PAGE_TOKENS, Batch, Span
from halfbyte.kernels.cuda import CudaBackend
from halfbyte.kernels.reference import ReferenceBackend
from tests.kernels.cases import random_norm, relative_error
from tests.kernels.cuda.test_attention import LIMITS, attend, largest_error
from tests.kernels.test_cpu_attention import attention_op, rotary

pytestmark = pytest.mark.slow

NARROW = replace(LIMITS, kv_bits=8)


@pytest.mark.parametrize(
    "options",
    [
        {"heads": 6, "kv_heads": 3, "head_dim": 7},
        {"heads": 2, "head_dim": 80, "rotary": rotary(10), "sinks": torch.tensor([0.0, 3])},
        {"heads": 5, "kv_heads": 1, "head_dim": 6, "rotary": rotary(2, interleaved=True), "window": 40},
        {"heads": 1, "kv_heads": 1, "head_dim": 256, "key_norm": random_norm("layer", 256)},
        {"heads": 1, "kv_heads": 1, "head_dim": 384, "softcap": 3.0},
    ],
)
def test_attention_matches_the_reference(any_gpu, options):
    steps = [(66, 1), (3, 17), (1, 1), (1, 1)]
    assert largest_error(any_gpu, attention_op(**options), steps, NARROW) < 2e-3


def test_pages_hold_the_references_codes_and_steps_and_keep_them_as_they_grow(gpu, monkeypatch):
    """Whole numbers are mixed exactly, and many are ties. One token is zeros, and another is tiny."""
    monkeypatch.setattr(kv_growth, "GROWTH_PAGES", 1)
    op = attention_op(heads=2, kv_heads=2, head_dim=16)
    qkv = torch.randint(-300, 300, (PAGE_TOKENS + 1, op.qkv.width)).float()
    qkv[3], qkv[4] = 0, qkv[4] * 2**-60
    ours, reference = (one.compile([op], NARROW) for one in (CudaBackend(gpu), ReferenceBackend()))
    for program in (ours, reference):
        for start, end in ((0, 24), (24, 32), (32, 33)):
            program.buffer(op.qkv)[: end - start] = qkv[start:end]
            program.run(Batch.of([Span([0] * (end - start), start, [0, 1][: (end - 1) // 32 + 1])]))
    cache = ours._ops[0]._cache.cpu()
    assert cache.nbytes == ours._ops[0].cache_bytes * 2 == 2 * PAGE_TOKENS * 2 * (2 * 16 + 4)
    codes, steps = cache[:PAGE_TOKENS].view(torch.int8).view(2, -1).split([PAGE_TOKENS * 32, 128], 1)
    stored = torch.cat([codes.view(2, PAGE_TOKENS, 2, 16), steps.view(2, PAGE_TOKENS, 2, 2)], -1)
    assert torch.equal(stored.transpose(0, 2), reference._caches[op][:, :PAGE_TOKENS])


def test_keys_and_values_beyond_float16_saturate(gpu):
    results = torch.cat(attend(CudaBackend(gpu), attention_op(), [(20,), (1,)], 1e6, NARROW))
    assert results.half().isfinite().all()


def test_small_values_keep_their_precision(gpu):
    op, steps = attention_op(heads=2, kv_heads=1), [(20,), (1,)]
    results = (attend(one, op, steps, 1e-3, NARROW) for one in (CudaBackend(gpu), ReferenceBackend()))
    assert relative_error(*map(torch.cat, results)) < 2e-3
