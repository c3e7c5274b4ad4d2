"""The GGML types that store an index into a grid for each 4 or 8 weights.

A type's grid holds at most 8 magnitudes, so each weight widens without loss to a 4-bit code: which magnitude,
and above that the sign.
"""

from collections.abc import Callable, Mapping
from types import MappingProxyType

import numpy as np
from numpy.typing import NDArray

from halfbyte.kernels.bit_moves import ONE, Bits, Record
from halfbyte.loaders.formats.ggml.block import Block, fields, joined, unsigned

Table = tuple[int, ...]


def _iq2_xxs(record: Record) -> Block:
    d, groups = record.split(2, 64)
    indices, signs, scales = np.split(groups.reshape(8, 64), [32, 60], axis=1)
    table, codes = _signed_codes(record, _grid("IQ2_XXS"), indices.reshape(-1, 8), signs.reshape(-1, 7))
    return Block(table, codes, d, _odd(scales), gain=1 / 8)


def _iq2_xs(record: Record) -> Block:
    d, entries, scales = record.split(2, 64, 8)
    table, codes = _signed_codes(record, _grid("IQ2_XS"), *np.split(entries.reshape(-1, 16), [9], axis=1))
    return Block(table, codes, d, _odd(fields(scales, 4)), group_size=16, gain=1 / 8)


def _iq2_s(record: Record) -> Block:
    d, low, signs, high, scales = record.split(2, 32, 32, 8, 8)
    table, codes = _signed_codes(record, _grid("IQ2_S"), joined(low, fields(high, 2)), signs)
    return Block(table, codes, d, _odd(fields(scales, 4)), group_size=16, gain=1 / 8)


def _iq3_xxs(record: Record) -> Block:
    d, indices, groups = record.split(2, 64, 32)
    signs, scales = np.split(groups.reshape(8, 32), [28], axis=1)
    table, codes = _signed_codes(record, _grid("IQ3_XXS") // 2, indices, signs.reshape(-1, 7))
    return Block(table, codes, d, _odd(scales), gain=1 / 2)


def _iq3_s(record: Record) -> Block:
    d, low, high, signs, scales = record.split(2, 64, 8, 32, 4)
    table, codes = _signed_codes(record, _grid("IQ3_S"), joined(low, fields(high, 1)), signs)
    return Block(table, codes, d, _odd(fields(scales, 4)))


def _iq1_s(record: Record) -> Block:
    d, low, groups = record.split(2, 32, 16)
    high, scales, lowered = np.split(groups.reshape(8, 16), [12, 15], axis=1)
    table, codes = _shifted_codes(record, joined(low, high.reshape(-1, 3), lowered.repeat(4, 0)))
    return Block(table, codes, d, _odd(scales), gain=1 / 8)


def _iq1_m(record: Record) -> Block:
    low, high, levels = record.split(32, 16, 8)
    scales, d = np.split(levels.reshape(4, 16), [12], axis=1)  # a quarter of d tops each four scales
    table, codes = _shifted_codes(record, joined(low, fields(high, 4)))
    return Block(table, codes, d, _odd(scales.reshape(-1, 3)), group_size=16, gain=1 / 8)


def _grid(name: str) -> NDArray[np.int64]:
    """[entries, 4 or 8 values]."""
    from gguf import quants  # it takes a fifth of a second, and most files have no grid

    described = getattr(quants, name)
    described.init_grid()
    return np.asarray(described.grid, np.int64).reshape(described.grid_shape)


def _signed_codes(record: Record, grid: NDArray[np.int64], indices: Bits, signs: Bits) -> tuple[Table, Bits]:
    """`signs` has a row for each 8 weights. If it has 7 bits, the eighth makes the negative weights even."""
    table, magnitudes = _codes(record, grid, indices)
    negative = np.arange(2 ** signs.shape[1])[:, None] >> np.arange(8) & 1
    if signs.shape[1] == 7:
        negative[:, 7] = negative.sum(1) % 2
    # Each sign is looked up where its code wants it, so that all eight move at once.
    return table, joined(magnitudes[:, :3], _look_up_nibbles(record, signs, 8 * negative)[:, 3:])


def _shifted_codes(record: Record, indices: Bits) -> tuple[Table, Bits]:
    """IQ1's grid has -1, 0 and 1, to which an eighth is added, or with an index's top bit subtracted."""
    eighths = 8 * _grid("IQ1_S")
    return _codes(record, np.vstack([eighths + 1, eighths - 1]), indices)


def _codes(record: Record, grid: NDArray[np.int64], indices: Bits) -> tuple[Table, Bits]:
    sizes = np.unique(abs(grid))
    half = np.pad(sizes, (0, 8 - len(sizes))).tolist()
    codes = np.searchsorted(sizes, abs(grid)) + 8 * (grid < 0)
    return (*half, *(-size for size in half)), _look_up_nibbles(record, indices, codes)


def _look_up_nibbles(record: Record, indices: Bits, entries: NDArray[np.int64]) -> Bits:
    """The nibbles of [entries, 4 or 8] at these indices, as [nibbles, 4 bits]."""
    count = entries.shape[1]
    return record.look_up(indices, entries @ 16 ** np.arange(count))[:, : 4 * count].reshape(-1, 4)


def _odd(values: Bits) -> Bits:
    """2 * values + 1, as bytes."""
    return unsigned(joined(np.full((len(values), 1), ONE), values))


GRID_TYPES: Mapping[str, Callable[[Record], Block]] = MappingProxyType(
    {
        "IQ1_S": _iq1_s,
        "IQ1_M": _iq1_m,
        "IQ2_XXS": _iq2_xxs,
        "IQ2_XS": _iq2_xs,
        "IQ2_S": _iq2_s,
        "IQ3_XXS": _iq3_xxs,
        "IQ3_S": _iq3_s,
    }
)
