"""Rounds a float matrix to a table of values, with the scales that leave the least weighted error."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from halfbyte.kernels.weight import LONGEST_BLOCK, QuantizedWeight, counting_table, held_bits
from halfbyte.loaders.rtn import CHUNK_WEIGHTS, as_stored, pack_rows

# Denser near zero, as weights are, and lopsided, so that a scale's sign is a second choice of grid. Within
# 32 of zero, AVX2 sums a whole group in 16 bits.
TABLES = {
    2: (-32, -11, 4, 22),
    3: (-32, -20, -12, -5, 0, 6, 13, 23),
    4: (-32, -25, -20, -16, -12, -9, -6, -3, 0, 3, 6, 10, 14, 18, 23, 32),
    5: counting_table(5, -16),
    6: counting_table(6, -32),
}
GROUP_SIZE = 32
BLOCK_GROUPS = LONGEST_BLOCK // GROUP_SIZE
LARGEST_SUBSCALE = 127
LARGEST_WEIGHT = 2.0**24
TINY = 1e-30  # keeps a group of zeros from being divided by
# The search puts a group's largest weight at these multiples of the table's end, with either sign.
REACHES = {2: (0.7, 1.6), 3: (0.7, 1.3), 4: (0.78, 1.15), 5: (0.85, 1.08), 6: (0.88, 1.04)}
TRIES = 8  # for each sign
BINS = 512  # for each sign, that a weight's share of its group's largest is sorted into

Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]  # `map`, or a pool's


def table_bytes(outputs: int, inputs: int, bits: int, narrow: bool) -> int:
    """The memory of such a matrix in a backend. `narrow` is as for `held_bits`."""
    code_bytes = inputs * held_bits(bits, narrow, TABLES[bits]) // 8
    return outputs * (code_bytes + inputs // GROUP_SIZE + 2 * -(-inputs // LONGEST_BLOCK))


def round_to_table(
    weight: Tensor, bits: int, importance: Tensor | None = None, each: Map = map
) -> QuantizedWeight:
    """Quantizes [outputs, a multiple of 32 inputs]. `importance` [inputs] weighs each one's squared error.

    Raises ValueError if the weights are not finite, or are far too large.
    """
    inputs = weight.shape[1]
    chunks = weight.detach().split(max(1, CHUNK_WEIGHTS // inputs))
    importance = torch.ones(inputs) if importance is None else importance
    importance = importance.repeat(len(chunks[0])).view(-1, GROUP_SIZE)
    rounded = each(partial(_round_rows, bits=bits, importance=importance), chunks)
    codes, scales, subscales = (torch.cat(pieces, dim=1) for pieces in zip(*rounded, strict=True))
    return QuantizedWeight(
        codes,
        scales,
        None,
        bits,
        inputs,
        GROUP_SIZE,
        table=TABLES[bits],
        block_groups=BLOCK_GROUPS,
        subscales=subscales,
    )


def _round_rows(rows: Tensor, bits: int, importance: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, scales and subscales, each with a column for each row."""
    values = rows.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    values = values.view(len(rows), -1, GROUP_SIZE)
    scales, subscales, stored = _in_two_levels(_best_scales(values, bits, importance))
    # Halfway between two of the table's integers is a multiple of a half, so halves decide the code.
    table, codes = TABLES[bits], _codes_by_halves(bits)
    halves = values.mul_(torch.where(stored == 0, 0, 2 / stored)[..., None])
    halves = halves.sub_(2 * table[0]).clamp_(0, len(codes) - 1).int()
    return pack_rows(codes.index_select(0, halves.flatten()).view(len(rows), -1), bits), scales.T, subscales.T


def _best_scales(values: Tensor, bits: int, importance: Tensor) -> Tensor:
    """[rows, groups]: for each group, the least-squares scale of the try that then has the least error.

    With weights w, importance h and a try's table values q, that scale is sum(h w q) / sum(h q q). Those sums
    for all tries at once are one weighted sum of rows of a small matrix, which `embedding_bag` computes.
    """
    largest = torch.maximum(values.amax(2, keepdim=True), -values.amin(2, keepdim=True))
    if not largest.max() < LARGEST_WEIGHT:
        raise ValueError("the weights are not finite, or are far too large")
    bins = (values * (BINS / largest.clamp(min=TINY))).add_(BINS + 0.5).int().flatten(0, 1)
    sums = functional.embedding_bag(
        bins, _terms(bits), mode="sum", per_sample_weights=importance[: len(bins)]
    )
    products, squares = sums.chunk(2, dim=1)
    scales = products / (squares + TINY)
    best = (products * scales).numpy().argmax(1)  # by what each takes off the error; torch's is far slower
    return scales.gather(1, torch.from_numpy(best)[:, None]).view(values.shape[:2]) * largest[..., 0]


def _in_two_levels(wanted: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A float16 for each block, an int8 for each group, and their products, which are near `wanted`."""
    groups = wanted.shape[1]
    blocks = functional.pad(wanted, (0, -groups % BLOCK_GROUPS)).view(len(wanted), -1, BLOCK_GROUPS)
    scales = as_stored(blocks.abs().amax(2, keepdim=True) / LARGEST_SUBSCALE)
    # Never 0 for a group that has weights, however large its neighbours are.
    subscales = (blocks / scales).abs_().round_().clamp_(1, LARGEST_SUBSCALE).mul_(blocks.sign())
    stored = (subscales * scales).flatten(1)[:, :groups]
    return scales[..., 0].half(), subscales.flatten(1)[:, :groups].to(torch.int8), stored


def _nearest_codes(values: Tensor, bits: int) -> Tensor:
    table = torch.tensor(TABLES[bits], dtype=torch.float32)
    return torch.bucketize(values, (table[1:] + table[:-1]) / 2)


@cache
def _codes_by_halves(bits: int) -> Tensor:
    """uint8: the nearest code for each half step from the table's first value to its last."""
    table = TABLES[bits]
    return _nearest_codes(torch.arange(table[0], table[-1], 0.5) + 0.25, bits).to(torch.uint8)


@cache
def _terms(bits: int) -> Tensor:
    """[bins, 4 * TRIES]: for a weight w in each bin, w q for each try, and then q q."""
    table = TABLES[bits]
    reaches = torch.linspace(*REACHES[bits], TRIES) * table[0]
    weights = torch.linspace(-1, 1, 2 * BINS + 1)[:, None]
    codes = _nearest_codes(weights * torch.cat([reaches, -reaches]), bits)
    values = torch.tensor(table, dtype=torch.float32)[codes]
    return torch.cat([weights * values, values.square()], dim=1)
