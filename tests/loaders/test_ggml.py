"""Each GGML type as a QuantizedWeight, against the `gguf` package's decoding of the same bytes."""

import logging
from dataclasses import replace

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from halfbyte.kernels.errors import BackendError
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.formats.ggml import decoder
from halfbyte.loaders.formats.ggml.decoder import decoder_of
from halfbyte.loaders.ggml_types import GGML_TYPES
from halfbyte.loaders.tensors import LazyTensor

TYPES = {one.name: one for one in GGML_TYPES.values() if one.quantized}


def oracle(stored, name):
    """float32 [rows, inputs]. The package lacks Q1_0 and Q2_0: a float16, and then codes in order."""
    if name not in ("Q1_0", "Q2_0"):
        with np.errstate(all="ignore"):
            return gguf.dequantize(stored, gguf.GGMLQuantizationType[name])
    blocks = stored.reshape(-1, 18)
    bits = np.unpackbits(blocks[:, 2:], axis=1, bitorder="little").astype(np.float32)
    values = 2 * bits - 1 if name == "Q1_0" else bits[:, 0::2] + 2 * bits[:, 1::2] - 1
    with np.errstate(all="ignore"):
        return (blocks[:, :2].copy().view(np.float16).astype(np.float32) * values).reshape(len(stored), -1)


def random_blocks(name, count, seed=0):
    """Random bytes as blocks: those whose weights are finite, and the others."""
    blocks = np.random.default_rng(seed).integers(256, size=(count, TYPES[name].block_bytes), dtype=np.uint8)
    sound = np.isfinite(oracle(blocks, name)).all(1)
    if name == "MXFP4":  # the package takes E8M0's NaN for a number, and smaller scales may overflow
        return blocks[sound & (blocks[:, 0] != 0xFF)], blocks[blocks[:, 0] == 0xFF]
    if name == "NVFP4":  # and so it does E4M3's negative NaN
        sound &= (blocks[:, :4] != 0xFF).all(1)
    return blocks[sound], blocks[~sound]


def random_rows(name, rows, blocks, seed=0):
    return random_blocks(name, 2 * rows * blocks + 20, seed)[0][: rows * blocks].reshape(rows, -1)


def lazy(stored, name):
    shape = len(stored), stored.shape[1] // TYPES[name].block_bytes * TYPES[name].block_values
    return LazyTensor(torch.uint8, shape, lambda: torch.from_numpy(stored), ggml_type=TYPES[name])


def assert_same_bits(weight, expected):
    assert np.array_equal(weight.dequantize().contiguous().numpy().view(np.int32), expected.view(np.int32))


@pytest.mark.parametrize("name", TYPES)
@settings(max_examples=6, deadline=None, derandomize=True)
@given(rows=st.integers(1, 70), blocks=st.integers(1, 4), seed=st.integers(0, 1000))
def test_random_bytes_decode_to_the_oracles_bits(name, rows, blocks, seed):
    stored = random_rows(name, rows, blocks, seed)
    assert_same_bits(decoder_of(TYPES[name]).read(lazy(stored, name)), oracle(stored, name))


@pytest.mark.parametrize("name", TYPES)
@pytest.mark.slow
def test_both_ways_to_decode_agree_over_every_entry_of_a_grid(name, monkeypatch):
    stored, found = random_rows(name, 600, 3), decoder_of(TYPES[name])
    native = found.read(lazy(stored, name))
    assert_same_bits(native, oracle(stored, name))
    assert 8 * native.nbytes == (found.bits + found.scale_bits) * 600 * native.in_features
    monkeypatch.setattr(decoder, "native_module", lambda: None)
    for key, tensor in found.read(lazy(stored, name)).tensors().items():
        assert torch.equal(tensor.view(torch.uint8), native.tensors()[key].view(torch.uint8))


def test_decoding_without_the_native_module_says_so_once(monkeypatch, caplog):
    def missing():
        raise BackendError("the native CPU kernels are not built")

    monkeypatch.setattr(decoder, "load_native", missing)
    monkeypatch.setattr(decoder, "native_module", decoder.cache(decoder.native_module.__wrapped__))
    for name in ("Q4_0", "Q6_K"):
        stored = random_rows(name, 3, 1)
        assert_same_bits(decoder_of(TYPES[name]).read(lazy(stored, name)), oracle(stored, name))
    (record,) = caplog.records
    assert record.levelno == logging.WARNING and "slower: the native CPU kernels" in record.message


@pytest.mark.parametrize("name", TYPES)
def test_a_scale_that_is_not_finite_is_refused(name):
    sound, damaged = random_blocks(name, 1500)
    for block in damaged[:8]:
        with pytest.raises(ValueError, match=r"the (scales|offsets) are not all finite"):
            decoder_of(TYPES[name]).read(lazy(np.vstack([sound[:40], block]), name))
    assert len(damaged)


def test_a_file_is_read_in_chunks_and_may_end_too_soon(tmp_path, monkeypatch):
    monkeypatch.setattr(decoder, "CHUNK_BYTES", 1)
    stored, path = random_rows("Q6_K", 300, 2), tmp_path / "rows"
    path.write_bytes(b"header" + stored.tobytes())
    tensor, found = replace(lazy(stored, "Q6_K"), read=None, location=(path, 6)), decoder_of(TYPES["Q6_K"])
    assert_same_bits(found.read(tensor), oracle(stored, "Q6_K"))
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(LoadError, match="ends inside a tensor"):
        found.read(tensor)
    path.unlink()
    with pytest.raises(LoadError, match=r"cannot read .*rows: No such file"):
        found.read(tensor)
