"""Random weights with a table, in each arrangement that a GGUF type has."""

import torch

from halfbyte.kernels.packing import pack_bits
from halfbyte.kernels.weight import QuantizedWeight, counting_table

NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
FP4 = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)


def signed(*sizes):
    sizes += (0,) * (8 - len(sizes))
    return sizes + tuple(-size for size in sizes)


# `sub` is the range of the subscales.
FORMS = {
    "Q4_0": dict(table=counting_table(4, -8)),
    "Q4_1": dict(table=counting_table(4, 0), offsets=True),
    "Q5_0": dict(table=counting_table(5, -16)),
    "Q5_1": dict(table=counting_table(5, 0), offsets=True),
    "Q8_0": dict(table=counting_table(8, -128)),
    "Q2_K": dict(table=counting_table(2, 0), group_size=16, block_groups=16, sub=(0, 16), offsets=True),
    "Q3_K": dict(table=counting_table(3, -4), group_size=16, block_groups=16, sub=(-32, 32)),
    "Q4_K": dict(table=counting_table(4, 0), block_groups=8, sub=(0, 64), offsets=True),
    "Q5_K": dict(table=counting_table(5, 0), block_groups=8, sub=(0, 64), offsets=True),
    "Q6_K": dict(table=counting_table(6, -32), group_size=16, block_groups=16, sub=(-128, 128)),
    "IQ4_NL": dict(table=NONLINEAR),
    "IQ4_XS": dict(table=NONLINEAR, block_groups=8, sub=(-32, 32)),
    "MXFP4": dict(table=FP4, dtype=torch.bfloat16),
    "NVFP4": dict(table=FP4, group_size=16, dtype=torch.float8_e4m3fn, gain=0.003),
    "Q1_0": dict(table=(-1, 1), block_groups=4),
    "TQ2_0": dict(table=counting_table(2, -1), block_groups=8),
    "IQ3_XXS": dict(table=signed(2, 6, 10, 14, 18, 22, 26, 31), block_groups=8, sub=(1, 32), gain=0.5),
    "IQ3_S": dict(table=signed(1, 3, 5, 7, 9, 11, 13, 15), block_groups=8, sub=(1, 32)),
    "IQ2_XS": dict(table=signed(8, 25, 43), group_size=16, block_groups=16, sub=(1, 32), gain=0.125),
    "IQ1_M": dict(table=signed(1, 7, 9), group_size=16, block_groups=16, sub=(1, 16), gain=0.125),
}


def random_table_weight(form, outputs, inputs):
    """`inputs` is any multiple of 32, so the last block may be short."""
    return table_weight(outputs, inputs, **FORMS[form])


def table_weight(
    outputs, inputs, table, group_size=32, block_groups=1, sub=None, offsets=False, dtype=torch.half, gain=1.0
):
    bits, groups = len(table).bit_length() - 1, inputs // group_size
    shape = -(-groups // block_groups), outputs
    largest = max(map(abs, table))
    sizes = (0.5 + torch.rand(shape)) / (gain * largest * (sub[1] if sub else 1) * inputs**0.5)
    if not offsets and dtype != torch.float8_e4m3fn:
        sizes *= torch.randn(shape).sign()

    def integers():
        return torch.randint(*sub, (groups, outputs), dtype=torch.int8) if sub else None

    return QuantizedWeight(
        pack_bits(torch.randint(2**bits, (inputs, outputs)), bits),
        sizes.to(dtype),
        None,
        bits,
        inputs,
        group_size,
        table=table,
        block_groups=block_groups,
        subscales=integers(),
        offsets=(-sizes * largest * torch.rand(shape)).to(dtype) if offsets else None,
        suboffsets=integers() if offsets else None,
        gain=gain,
    )
