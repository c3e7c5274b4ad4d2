"""The reference's 8-bit keys and values, against their description on `Attention`."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

from halfbyte.kernels.batch import PAGE_TOKENS
from halfbyte.kernels.reference import ReferenceBackend
from halfbyte.kernels.reference.kv_codes import decode, encode, hadamard
from halfbyte.kernels.reference.on_gpu import GpuReferenceBackend
from tests.kernels.cases import relative_error
from tests.kernels.test_cpu_attention import LIMITS, attend, attention_op

NARROW = replace(LIMITS, kv_bits=8)


def mixing_matrix(width, block):
    signs = [[(-1.0) ** (row & column).bit_count() for column in range(block)] for row in range(block)]
    return torch.block_diag(*[torch.tensor(signs) / block**0.5] * (width // block))


def rounded(x):
    """In float64, where a bfloat16 is a number with eight significant bits."""
    fraction, exponent = np.frexp((x.abs().amax(-1, keepdim=True) / 127).double().numpy())
    step = torch.from_numpy(np.ldexp(np.ceil(256 * fraction) / 256, exponent))
    return ((x / step).round() * step).float()


@pytest.mark.parametrize(("width", "block"), [(7, 1), (6, 2), (64, 64), (80, 16), (384, 128)])
def test_the_mixing_is_sylvesters_in_blocks(width, block):
    torch.testing.assert_close(hadamard(torch.eye(width)), mixing_matrix(width, block))


@settings(max_examples=40)
@given(st.integers(1, 70), st.integers(-60, 60), st.integers(0, 2**32))
def test_codes_times_their_step_are_the_rounded_head(head_dim, exponent, seed):
    x = torch.randn(3, head_dim, generator=torch.Generator().manual_seed(seed)) * 2.0**exponent
    stored = encode(x)
    assert (stored.dtype, stored.shape) == (torch.int8, (3, head_dim + 2))
    assert set(stored[:, :-2].abs().amax(-1).tolist()) <= {126, 127}
    assert torch.equal(decode(stored), rounded(x))


def test_a_head_of_zeros_stays_zeros():
    assert not decode(encode(torch.zeros(2, 8))).any()


@pytest.mark.parametrize("backend", [ReferenceBackend(), GpuReferenceBackend("cpu")])
def test_attention_reads_rounded_keys_and_values_from_pages_of_bytes(backend):
    op, mixing = attention_op(heads=2, kv_heads=2, head_dim=24), mixing_matrix(24, 8)
    qkv, program = torch.randn(50, op.qkv.width), backend.compile([op], NARROW)
    queries, keys, values = qkv.view(50, 3, 2, 24).permute(1, 2, 0, 3)
    keys = rounded(hadamard(keys)) @ mixing  # it is its own inverse
    expected = scaled_dot_product_attention(queries, keys, rounded(values), is_causal=True)
    assert relative_error(attend(program, op, [qkv], 17)[0], expected.transpose(0, 1).flatten(1)) < 1e-5
    [cache] = program._caches.values()
    assert cache.nbytes == NARROW.pages * PAGE_TOKENS * op.kv_heads * (2 * op.head_dim + 4)


def test_an_outlier_channel_of_the_keys_does_not_drown_the_others():
    """Unmixed, these keys would have steps of 0.8, and an error of over 0.1."""
    op = attention_op(heads=1, kv_heads=1, head_dim=128)
    qkv = torch.randn(100, op.qkv.width)
    qkv[:, op.head_dim] = 100
    narrow, wide = (
        attend(ReferenceBackend().compile([op], one), op, [qkv], 100)[0] for one in (NARROW, LIMITS)
    )
    assert 0 < (narrow - wide).norm() / wide.norm() < 0.04
