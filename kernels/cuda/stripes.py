"""How a fused product is divided over a card's multiprocessors. csrc/tile.cuh says what a stripe is."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from halfbyte.kernels.cuda.gpu import Card
from halfbyte.kernels.cuda.variants import TILE, FusedKernel, fused_rows

LEAST_STAGES = 3  # in a stripe: fewer would not fill the pipeline
MOST_SHARERS = 16  # stripes in a tile,
MOST_SHARED_ROWS = 384  # and stripes times rows: one block adds up that many partial rows
EVEN_ENOUGH = 0.95


@dataclass(frozen=True, slots=True)
class Division:
    kernel: FusedKernel
    row_blocks: int
    stripes: int

    @property
    def partial_floats(self) -> int:
        """Each block has room for the sums of two tiles."""
        return 2 * self.row_blocks * self.stripes * self.kernel.rows * TILE


def divide(
    card: Card, kernel_for: Callable[[int], FusedKernel], tiles: int, stages: int, rows: int
) -> Division:
    """Gives every multiprocessor the same number of stripes, as far as the matrix is large enough."""
    sizes = fused_rows(card.capability)
    block_rows = next((size for size in sizes if size >= rows), sizes[-1])
    return _divide(card, kernel_for(block_rows), tiles, stages, -(-rows // block_rows))


def resident_blocks(card: Card, kernel: FusedKernel) -> int:
    """How many blocks a multiprocessor runs at once. The driver takes 1 KB of shared memory for each."""
    return min(kernel.blocks, card.processor_shared_bytes // (kernel.shared_bytes + 1024))


@cache
def _divide(card: Card, kernel: FusedKernel, tiles: int, stages: int, row_blocks: int) -> Division:
    processors = card.processors
    sharers = min(MOST_SHARERS, MOST_SHARED_ROWS // kernel.rows)
    most = max(1, min(tiles * stages // LEAST_STAGES, tiles * sharers))
    if most * row_blocks <= processors:
        return Division(kernel, row_blocks, most)

    def evenness(stripes: int) -> float:
        blocks = stripes * row_blocks
        return min(EVEN_ENOUGH, blocks / (-(-blocks // processors) * processors))

    # As many blocks as run at once. Where blocks of rows do not divide that number, more waves even it out.
    resident = min(resident_blocks(card, kernel), most * row_blocks // processors) * processors
    choices = (max(1, min(most, waves * resident // row_blocks)) for waves in (1, 2, 3))
    return Division(kernel, row_blocks, max(choices, key=evenness))
