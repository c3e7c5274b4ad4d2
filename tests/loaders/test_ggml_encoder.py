"""QuantizedWeights as GGML blocks, against the `gguf` package's decoding of them."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from halfbyte.loaders.formats.ggml import encoder
from halfbyte.loaders.formats.ggml.decoder import decoder_of
from halfbyte.loaders.formats.ggml.encoder import ENCODED_TYPES, encoder_of
from tests.loaders.test_ggml import TYPES, assert_same_bits, lazy, oracle, random_rows


def random_weight(name, rows, blocks, seed=0):
    return decoder_of(TYPES[name]).read(lazy(random_rows(name, rows, blocks, seed), name))


@pytest.mark.parametrize("name", ENCODED_TYPES)
@settings(max_examples=5)
@given(rows=st.integers(1, 70), blocks=st.integers(1, 4), seed=st.integers(0, 1000))
def test_a_weight_is_encoded_as_the_bytes_that_it_came_from(name, rows, blocks, seed):
    stored = random_rows(name, rows, blocks, seed)
    weight = decoder_of(TYPES[name]).read(lazy(stored, name))
    encoded = encoder_of(TYPES[name]).encode(weight)
    assert_same_bits(weight, oracle(encoded, name))
    assert np.array_equal(encoded, stored)


@pytest.mark.parametrize("name", ["Q5_0", "Q3_K"])
def test_chunks_strides_and_numpy_change_nothing(name, monkeypatch):
    weight = random_weight(name, 150, 2).select_outputs(slice(None, None, 2))
    monkeypatch.setattr(encoder, "CHUNK_BYTES", 1)
    monkeypatch.setattr(encoder, "native_module", lambda: None)
    assert_same_bits(weight, oracle(encoder_of(TYPES[name]).encode(weight), name))


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("Q4_K", "subscales", 64),
        ("Q4_K", "suboffsets", -1),
        ("Q2_K", "subscales", 16),
        ("Q3_K", "subscales", 32),
        ("IQ4_XS", "subscales", -33),
    ],
)
def test_a_level_that_its_bits_cannot_hold_is_refused(name, field, value):
    weight = random_weight(name, 2, 1)
    getattr(weight, field)[0, 0] = value
    with pytest.raises(ValueError, match=f"the {field} of {name} must be from"):
        encoder_of(TYPES[name]).encode(weight)


@pytest.mark.parametrize(("own", "other"), [("Q4_0", "IQ4_NL"), ("Q4_1", "Q4_K"), ("IQ4_NL", "IQ4_XS")])
def test_another_types_weight_is_refused(own, other):
    with pytest.raises(ValueError, match=f"does not have the table, groups and scales of {other}"):
        encoder_of(TYPES[other]).encode(random_weight(own, 2, 8))


def test_mxfp4_takes_only_powers_of_two():
    weight = random_weight("MXFP4", 2, 1)
    with pytest.raises(ValueError, match="powers of two"):
        encoder_of(TYPES["MXFP4"]).encode(replace(weight, scales=torch.full_like(weight.scales, 3)))
