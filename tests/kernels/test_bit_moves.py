"""Compiled lists of bit moves, run natively and by numpy, against moving each bit alone."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from halfbyte.kernels.bit_moves import ONE, ZERO, Record, inverse
from halfbyte.kernels.cpu.backend import load_native


@pytest.mark.parametrize("native", [True, False])
@settings(max_examples=25, deadline=None, derandomize=True)
@given(size=st.integers(1, 40), rows=st.integers(1, 70), records=st.integers(1, 3), seed=st.integers(0, 99))
def test_each_output_bit_is_the_one_that_was_named(native, size, rows, records, seed):
    random = np.random.default_rng(seed)
    stored = random.integers(256, size=(rows, records * size), dtype=np.uint8)
    values = np.unpackbits(stored.reshape(rows, records, size), axis=-1, bitorder="little")
    record = Record(size)
    names = record.split(size)[0].ravel()

    table, index = random.integers(2**32, size=8, dtype=np.uint32), random.integers(8 * size, size=3)
    names = np.concatenate([names, record.look_up(names[index][None], table)[0], [ZERO]])
    entries = table[values[..., index] @ [1, 2, 4]]
    values = np.dstack([values, entries[..., None] >> np.arange(32) & 1, np.zeros_like(entries)])
    names, values = np.concatenate([names, inverse(names)]), np.dstack([values, 1 - values])
    assert names[-1] == ONE

    picks = [random.integers(len(names), size=(count, bits)) for count, bits in [(3, 32), (1, 16), (2, 8)]]
    moves = record.compile([names[pick] for pick in picks])
    outputs = moves.empty_outputs(records, rows + 5)
    for output in outputs:
        output.fill(7)
    moves.run(stored, outputs, 2, load_native() if native else None)
    for output, pick in zip(outputs, picks, strict=True):
        expected = (values[..., pick] << np.arange(pick.shape[1])).sum(-1).reshape(rows, -1).T
        assert np.array_equal(output[:, 2:-3], expected.astype(output.dtype))
        assert (output[:, :2] == 7).all() and (output[:, -3:] == 7).all()


def test_bits_that_travel_together_share_a_move():
    record = Record(8)
    assert len(record.compile([record.split(8)[0][2:6].reshape(1, 32)]).moves) == 2


@pytest.mark.parametrize(
    ("change", "first", "message"),
    [
        (dict(moves=[[2, 0, 1]]), 0, "a move is out of range"),
        (dict(moves=[[0, 32, 1]]), 0, "a move is out of range"),
        (dict(steps=[[0, 2, 0, 0]]), 0, "a step lacks its moves"),
        (dict(steps=[[0, 1, 0, 4]]), 0, "a table is out of range"),
        (dict(steps=[]), 0, "an output lacks its steps"),
        (dict(record_bytes=3), 0, "wrong size of the rows"),
        (dict(outputs=((2, 1),)), 0, "wrong size of an output"),
        ({}, 1, "the rows do not fit"),
    ],
)
def test_native_code_refuses_a_list_that_does_not_fit(change, first, message):
    record = Record(4)
    moves = record.compile([record.split(4)[0].reshape(1, 32)])
    outputs = moves.empty_outputs(1, 2)
    change = {key: np.uint32(value) if isinstance(value, list) else value for key, value in change.items()}
    with pytest.raises(ValueError, match=message):
        replace(moves, **change).run(np.zeros((2, 4), np.uint8), outputs, first, load_native())
