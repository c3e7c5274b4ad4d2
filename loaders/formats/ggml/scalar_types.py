"""The GGML types that store a code for each weight. `d` and `m` are float16, as in ggml."""

from collections.abc import Callable, Mapping
from types import MappingProxyType

import numpy as np
import torch

from halfbyte.kernels.bit_moves import Bits, Record
from halfbyte.kernels.weight import counting_table
from halfbyte.loaders.formats.ggml.block import Block, centered, fields, joined, negated, unsigned

NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FP4_DOUBLED = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
TERNARY = counting_table(2, -1)


def _q4_0(record: Record) -> Block:
    d, codes = record.split(2, 16)
    return Block(counting_table(4, -8), fields(codes, 4, 16), d)


def _q4_1(record: Record) -> Block:
    d, m, codes = record.split(2, 2, 16)
    return Block(counting_table(4, 0), fields(codes, 4, 16), d, offsets=m)


def _q5_0(record: Record) -> Block:
    d, high, low = record.split(2, 4, 16)
    return Block(counting_table(5, -16), joined(fields(low, 4, 16), fields(high, 1)), d)


def _q5_1(record: Record) -> Block:
    d, m, high, low = record.split(2, 2, 4, 16)
    return Block(counting_table(5, 0), joined(fields(low, 4, 16), fields(high, 1)), d, offsets=m)


def _q8_0(record: Record) -> Block:
    d, codes = record.split(2, 32)
    return Block(counting_table(8, -128), centered(codes), d)  # in a byte, -128 and +128 are the same


def _q2_k(record: Record) -> Block:
    levels, codes, d, m = record.split(16, 64, 2, 2)
    scales, minima = unsigned(levels[:, :4]), unsigned(levels[:, 4:])
    return Block(counting_table(2, 0), fields(codes, 2, 32), d, scales, negated(m), minima, group_size=16)


def _q3_k(record: Record) -> Block:
    high, low, low_scales, high_scales, d = record.split(32, 64, 8, 4, 2)
    codes = joined(fields(low, 2, 32), fields(high, 1, 32))
    scales = centered(joined(fields(low_scales, 4, 8), fields(high_scales, 2, 4)))
    return Block(counting_table(3, -4), codes, d, scales, group_size=16)


def _q4_k(record: Record) -> Block:
    d, m, levels, codes = record.split(2, 2, 12, 128)
    scales, minima = _six_bit_levels(levels)
    return Block(counting_table(4, 0), fields(codes, 4, 32), d, scales, negated(m), minima)


def _q5_k(record: Record) -> Block:
    d, m, levels, high, low = record.split(2, 2, 12, 32, 128)
    scales, minima = _six_bit_levels(levels)
    codes = joined(fields(low, 4, 32), fields(high, 1, 32))
    return Block(counting_table(5, 0), codes, d, scales, negated(m), minima)


def _six_bit_levels(stored: Bits) -> tuple[Bits, Bits]:
    """Eight scales and eight minima. The last four of each keep their top bits above the first four's."""
    scales, minima, nibbles = np.split(stored, 3)
    return (
        unsigned(np.vstack([scales[:, :6], joined(nibbles[:, :4], scales[:, 6:])])),
        unsigned(np.vstack([minima[:, :6], joined(nibbles[:, 4:], minima[:, 6:])])),
    )


def _q6_k(record: Record) -> Block:
    low, high, scales, d = record.split(128, 64, 16, 2)
    codes = joined(fields(low, 4, 64), fields(high, 2, 32))
    return Block(counting_table(6, -32), codes, d, scales, group_size=16)


def _iq4_nl(record: Record) -> Block:
    d, codes = record.split(2, 16)
    return Block(NONLINEAR, fields(codes, 4, 16), d)


def _iq4_xs(record: Record) -> Block:
    d, high, low, codes = record.split(2, 2, 4, 128)
    return Block(NONLINEAR, fields(codes, 4, 16), d, centered(joined(fields(low, 4), fields(high, 2))))


def _mxfp4(record: Record) -> Block:
    exponent, codes = record.split(1, 16)
    powers = torch.tensor([*(2.0**power for power in range(-128, 127)), torch.nan])  # E8M0, halved
    scale = record.look_up(exponent, powers.bfloat16().view(torch.uint16).tolist())[:, :16]
    return Block(FP4_DOUBLED, fields(codes, 4, 16), scale, scale_type=torch.bfloat16)


def _nvfp4(record: Record) -> Block:
    stored, codes = record.split(4, 32)
    # ggml ignores a scale's sign, and takes E4M3's positive NaN for 0. The other stays NaN.
    scales = record.look_up(stored, [0 if byte == 0x7F else byte & 0x7F for byte in range(256)])[:, :8]
    return Block(
        FP4_DOUBLED, fields(codes, 4, 8), scales, group_size=16, scale_type=torch.float8_e4m3fn, gain=0.5
    )


def _q1_0(record: Record) -> Block:
    d, codes = record.split(2, 16)
    return Block((-1, 1), fields(codes, 1), d)


def _q2_0(record: Record) -> Block:
    d, codes = record.split(2, 16)
    return Block(TERNARY, fields(codes, 2), d)


def _tq1_0(record: Record) -> Block:
    """A byte is a fraction of 256 whose digits in base 3 are codes: five, or in the last bytes four."""
    *runs, d = record.split(32, 16, 4, 2)
    digits = [sum(byte * 3**place % 256 * 3 // 256 << 2 * place for place in range(5)) for byte in range(256)]
    codes = [
        record.look_up(run, digits).reshape(-1, 16, 2)[:, :places].swapaxes(0, 1).reshape(-1, 2)
        for run, places in zip(runs, (5, 5, 4), strict=True)
    ]
    return Block(TERNARY, np.vstack(codes), d)


def _tq2_0(record: Record) -> Block:
    codes, d = record.split(64, 2)
    return Block(TERNARY, fields(codes, 2, 32), d)


SCALAR_TYPES: Mapping[str, Callable[[Record], Block]] = MappingProxyType(
    {
        "Q4_0": _q4_0,
        "Q4_1": _q4_1,
        "Q5_0": _q5_0,
        "Q5_1": _q5_1,
        "Q8_0": _q8_0,
        "Q2_K": _q2_k,
        "Q3_K": _q3_k,
        "Q4_K": _q4_k,
        "Q5_K": _q5_k,
        "Q6_K": _q6_k,
        "IQ4_NL": _iq4_nl,
        "IQ4_XS": _iq4_xs,
        "MXFP4": _mxfp4,
        "NVFP4": _nvfp4,
        "Q1_0": _q1_0,
        "Q2_0": _q2_0,
        "TQ1_0": _tq1_0,
        "TQ2_0": _tq2_0,
    }
)
