"""What the cases are made of: seeded weights, norms and steps."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from halfbyte.kernels.batch import Span
from halfbyte.kernels.ops import (
    Attention,
    Buffer,
    Norm,
    NormKind,
    Op,
    Projection,
    Rotary,
)
from halfbyte.kernels.packing import packed_length
from halfbyte.kernels.weight import QuantizedWeight, counting_table

ENTRIES = 128  # in each table, and so the most positions
PAGES = 20
SLOTS = 4
UNEVEN = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@dataclass(frozen=True, slots=True)
class TableForm:
    table: tuple[int, ...]
    group_size: int = 32
    block_groups: int = 1  # above 1, there are subscales
    offsets: bool = False
    scale_type: torch.dtype = torch.float16
    gain: float = 1.0


# Between them they have each kind of code, and each way to hold scales.
TABLE_FORMS = {
    "4-bit table": TableForm(counting_table(4, 0), 32, 8, offsets=True),
    "5-bit table": TableForm(counting_table(5, 0), offsets=True),
    "6-bit table": TableForm(counting_table(6, -32), 16, 16),
    "8-bit table": TableForm(counting_table(8, -128)),
    "uneven table": TableForm(UNEVEN, 16, scale_type=torch.float8_e4m3fn, gain=1e-4),
}


@dataclass(frozen=True, slots=True)
class Case:
    name: str
    ops: Sequence[Op]
    out: Buffer
    steps: Sequence[Sequence[Span]]
    kv_bits: int = 16


class Random:
    """The same on every machine."""

    def __init__(self) -> None:
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self._generator)

    def tokens(self, count: int) -> list[int]:
        return self.integers(0, ENTRIES, count).tolist()

    def norm(self, kind: NormKind, width: int) -> Norm:
        return Norm(
            kind, 1 + self.normal(width) / 4, self.normal(width) / 4 if kind == "layer" else None, 1e-5
        )

    def projection(self, inputs: int, outputs: int, bits: int, act_order: bool) -> Projection:
        bias = self.normal(outputs) / 2
        if bits == 16:
            return Projection((self.normal(outputs, inputs) / inputs**0.5).half(), bias)
        group_size = 128 if inputs % 128 == 0 else 32
        groups = (inputs // group_size, outputs)
        weight = QuantizedWeight(
            self.integers(-(2**31), 2**31, packed_length(inputs, bits), outputs).int(),
            (self.integers(100, 300, *groups) / 100 / 2**bits / inputs**0.5).half(),
            self.integers(0, 2**bits, *groups).byte(),
            bits,
            inputs,
            group_size,
            torch.arange(inputs) * 37 % inputs // group_size if act_order else None,
        )
        return Projection(weight, bias)

    def table_weight(self, inputs: int, outputs: int, form: TableForm) -> QuantizedWeight:
        bits, groups = len(form.table).bit_length() - 1, inputs // form.group_size
        largest, two_levels = max(map(abs, form.table)), form.block_groups > 1
        size = 1 / (form.gain * largest * (32 if two_levels else 1) * inputs**0.5)
        scales = self.integers(100, 300, -(-groups // form.block_groups), outputs) / 400 * size
        subscales = self.integers(0 if form.offsets else -64, 64, groups, outputs).char()
        return QuantizedWeight(
            self.integers(-(2**31), 2**31, packed_length(inputs, bits), outputs).int(),
            scales.to(form.scale_type),
            None,
            bits,
            inputs,
            form.group_size,
            table=form.table,
            block_groups=form.block_groups,
            subscales=subscales if two_levels else None,
            offsets=(-scales * largest / 2).to(form.scale_type) if form.offsets else None,
            suboffsets=subscales.flip(0) if two_levels and form.offsets else None,
            gain=form.gain,
        )

    def steps(self, *row_counts: int) -> list[list[Span]]:
        return [[Span(self.tokens(rows), 0, [], rows)] for rows in row_counts]

    def conversation(self, steps: Sequence[Sequence[int]]) -> list[list[Span]]:
        """Sequences that start empty and grow by these counts of tokens, on scattered pages."""
        pages = torch.randperm(PAGES, generator=self._generator).view(-1, 4).tolist()

        def cached(done: int, index: int) -> int:
            return sum(step[index] for step in steps[:done])

        return [
            [
                Span(self.tokens(count), cached(done, index), pages[index], count, slot=index)
                for index, count in enumerate(counts)
                if count
            ]
            for done, counts in enumerate(steps)
        ]


def attention_op(heads: int, kv_heads: int, head_dim: int) -> Attention:
    qkv, out = Buffer("qkv", (heads + 2 * kv_heads) * head_dim), Buffer("attended", heads * head_dim)
    rotary = Rotary(tuple(0.75**pair for pair in range(32)))
    return Attention(qkv, out, heads, kv_heads, head_dim, head_dim**-0.5, rotary)
