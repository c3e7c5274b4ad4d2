"""What the self-check runs: small programs that between them take every path of a real model."""

from collections.abc import Iterator, Sequence

from halfbyte.kernels.check_cases.blocks import block_cases, replayed_blocks
from halfbyte.kernels.check_cases.dense import dense_cases, replayed_layer
from halfbyte.kernels.check_cases.inputs import ENTRIES, PAGES, SLOTS, Case

__all__ = ["ENTRIES", "PAGES", "SLOTS", "Case", "cases", "replay_cases"]


def cases(row_counts: Sequence[int]) -> Iterator[Case]:
    yield from dense_cases(row_counts)
    yield from block_cases()


def replay_cases() -> list[Case]:
    return [replayed_layer(), replayed_blocks()]
