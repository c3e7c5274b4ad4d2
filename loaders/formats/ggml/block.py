"""What a GGML type's block holds, as bits of the stored block, and the pieces that descriptions share."""

from dataclasses import dataclass

import numpy as np
import torch

from halfbyte.kernels.bit_moves import ZERO, Bits, inverse


@dataclass(frozen=True, slots=True, eq=False)
class Block:
    """QuantizedWeight's fields for one block of one row. Each tensor is its values' bits, in order."""

    table: tuple[int, ...]
    codes: Bits  # [weights, bits]
    scales: Bits
    subscales: Bits | None = None  # [groups, 8]
    offsets: Bits | None = None
    suboffsets: Bits | None = None
    group_size: int = 32
    scale_type: torch.dtype = torch.float16
    gain: float = 1.0

    @property
    def levels_fit_nibbles(self) -> bool:
        """Whether it has subscales and suboffsets, which are always from 0 to 15."""
        levels = self.subscales, self.suboffsets
        return all(level is not None and (level[:, 4:] == ZERO).all() for level in levels)

    def tensors(self) -> dict[str, tuple[Bits, torch.dtype]]:
        """The fields that it has, by name: the bits of each one's elements, and their type."""
        fields = {
            "codes": (self.codes, torch.int32),
            "scales": (self.scales, self.scale_type),
            "offsets": (self.offsets, self.scale_type),
            "subscales": (self.subscales, torch.int8),
            "suboffsets": (self.suboffsets, torch.int8),
        }
        return {
            name: (bits.reshape(-1, 8 * dtype.itemsize), dtype)
            for name, (bits, dtype) in fields.items()
            if bits is not None
        }


def fields(stored: Bits, width: int, run: int = 1) -> Bits:
    """Bytes as values of `width` bits: the lowest field of each of `run` bytes, then the next, and so on."""
    return stored.reshape(-1, run, 8 // width, width).swapaxes(1, 2).reshape(-1, width)


def joined(*parts: Bits) -> Bits:
    """Values from their low bits, and then their higher ones."""
    return np.hstack(parts)


def unsigned(values: Bits) -> Bits:
    """As bytes."""
    return joined(values, np.full((len(values), 8 - values.shape[1]), ZERO))


def centered(values: Bits) -> Bits:
    """As signed bytes, less half their range: that inverts the top bit and makes it the sign."""
    return joined(values[:, :-1], inverse(values[:, -1:]).repeat(9 - values.shape[1], 1))


def negated(half: Bits) -> Bits:
    """A float16 with its sign changed."""
    return np.append(half.ravel()[:-1], inverse(half.ravel()[-1:]))
