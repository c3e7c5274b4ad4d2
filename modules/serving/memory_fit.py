"""Turns an amount of memory into the bits a weight of a GGUF that runs within it."""

import math
import re
from dataclasses import dataclass
from typing import Self

from halfbyte.kernels.host import GIB, may_have_gpu
from halfbyte.loaders.sources.hub.offers import USUAL_GROWTH
from halfbyte.modules.library.errors import ActionError
from halfbyte.modules.serving.catalog import CatalogEntry

FEWEST_BITS = 2.63  # the smallest type's
FEWEST_GPU_BITS = 4.25  # a smaller file takes no less of a GPU, which widens its codes to 4 bits
FULL_BITS = 8.5  # the largest type's
MOST_BITS = 32  # that --target-bits takes
TOO_SMALL = re.compile(r"--target-bits (\d+(?:\.\d+)?) or more")  # in the command's refusal


@dataclass(frozen=True, slots=True)
class MemoryFit:
    """`entry` is of the unquantized model."""

    name: str
    entry: CatalogEntry
    bits: float  # for --target-bits

    @classmethod
    def within(cls, name: str, entry: CatalogEntry, typed_gib: object) -> Self:
        """Raises ActionError for a model that cannot be quantized, or cannot be made so small."""
        if entry.task != "generate" or not entry.native:
            kind = "runs through transformers" if entry.task == "generate" else "does not generate text"
            raise ActionError(f"{name} {kind}, so it cannot be quantized")
        if entry.group_size is not None:
            raise ActionError(f"{name} is already quantized; choose the unquantized model")
        file_bytes = (_parse_gib(typed_gib) * GIB - entry.kv_cache_bytes) / USUAL_GROWTH
        fit = cls(name, entry, math.floor(100 * min(8 * file_bytes / entry.parameters, MOST_BITS)) / 100)
        if fit.bits < (fewest := FEWEST_GPU_BITS if may_have_gpu() else FEWEST_BITS):
            raise fit.too_small(fewest)
        return fit

    @property
    def file_bytes(self) -> int:
        """About how large the file will be."""
        return int(min(self.bits, FULL_BITS) * self.entry.parameters / 8)

    def too_small(self, least_bits: float) -> ActionError:
        entry = self.entry
        weights = USUAL_GROWTH * least_bits * entry.parameters / 8
        return ActionError(
            f"{self.name} needs at least {_gib(weights + entry.kv_cache_bytes)} GiB, for "
            f"{least_bits:g} bits a weight and a context of {entry.context_size:,} tokens"
        )

    def reworded(self, error: ActionError) -> ActionError:
        """A model's widths may rule out the smallest types, which only the command knows."""
        return self.too_small(float(found[1])) if (found := TOO_SMALL.search(str(error))) else error


def _parse_gib(typed: object) -> float:
    try:
        gib = float(str(typed).lower().strip().removesuffix("gib").replace(",", "."))
    except ValueError:
        gib = math.nan
    if not 0 < gib < 2**30:
        raise ActionError("Give the memory as a number of GiB, such as 6 or 0.5")
    return gib


def _gib(count: float) -> str:
    """Rounded up to three digits, so that it is enough when it is typed."""
    gib = max(count, 1) / GIB
    places = max(0, 2 - math.floor(math.log10(gib)))
    return f"{(math.floor(gib * 10**places) + 1) / 10**places:.{places}f}"
