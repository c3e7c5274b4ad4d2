"""What a kind of weight can hold, and the scales and offsets that the search tries for each of its groups.

Values are [inputs, outputs], so that one input's weights are contiguous.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from halfbyte.kernels.weight import QuantizedWeight, counting_table
from halfbyte.loaders.rtn import as_stored
from halfbyte.modules.quantize.settings import Scheme

# The least and the most of a group's range that the search tries. Fewer levels gain more from clipping.
RANGE_SHARES = {2: (0.4, 1.0), 3: (0.68, 1.06), 4: (0.86, 1.08), 8: (0.98, 1.04)}
FIXED_REACH = 0.7  # a grid that is fixed beforehand may span inputs that hardly matter, or a whole row


class Rounded(NamedTuple):
    """Some outputs' weights: scales[group] * table[code] + offsets[group]."""

    codes: Tensor  # uint8 [inputs, outputs]
    scales: Tensor  # [groups, outputs]
    offsets: Tensor  # [groups, outputs]
    units: Tensor  # [blocks, outputs] for the scales and then for the offsets, or no rows


class Grid(Protocol):
    """A block is a run of groups, whose scales and offsets are whole multiples of its two units."""

    @property
    def table(self) -> tuple[int, ...]: ...

    @property
    def block_groups(self) -> int: ...

    @property
    def regroups(self) -> bool:
        """Whether any inputs may share a group, and not only neighbours."""

    def group_inputs(self, inputs: int) -> int: ...

    def units(self, block: Tensor) -> Tensor:
        """[2, outputs], or no rows if a block is one group."""

    def trials(self, group: Tensor, units: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Scales and offsets, each [count, outputs], exactly as they can be stored."""

    def weight(self, rounded: Rounded, group_index: Tensor | None) -> QuantizedWeight: ...


@dataclass(frozen=True, slots=True)
class GptqGrid:
    """A 16-bit scale and a whole zero-point for each group."""

    scheme: Scheme
    block_groups = 1

    @property
    def table(self) -> tuple[int, ...]:
        return counting_table(self.scheme.bits, 0)

    @property
    def regroups(self) -> bool:
        return self.scheme.act_order and not self.scheme.static_groups

    def group_inputs(self, inputs: int) -> int:
        return self.scheme.group_inputs(inputs)

    def is_fixed(self, inputs: int) -> bool:
        """Whether the grids are chosen before any input is rounded."""
        return self.scheme.static_groups or self.group_inputs(inputs) == inputs

    def units(self, block: Tensor) -> Tensor:
        return block[:0]

    def trials(self, group: Tensor, units: Tensor, count: int, reach: float = 1.0) -> tuple[Tensor, Tensor]:
        top, symmetric = 2**self.scheme.bits - 1, self.scheme.symmetric
        low, high = group.amin(0).clamp_(max=0), group.amax(0).clamp_(min=0)
        least, most = RANGE_SHARES[self.scheme.bits]
        shares = torch.linspace(least * reach, most, count, device=group.device)[:, None]
        scales = as_stored(shares * ((2 * torch.maximum(-low, high) if symmetric else high - low) / top))
        if symmetric:  # negative scales would save a tenth of the error, but some kernels misread them
            return scales, scales * (-(top + 1) / 2)
        # By turns, the zero-points below and above the one that centres the grid on the range. None is 0,
        # which GPTQ v1 cannot hold.
        above = torch.arange(count, device=group.device)[:, None] % 2
        zeros = (top / 2 - (high + low) / 2 / scales).floor_().add_(above).clamp_(1, top)
        return scales, -zeros * scales

    def weight(self, rounded: Rounded, group_index: Tensor | None) -> QuantizedWeight:
        zeros, size = (-rounded.offsets / rounded.scales).round_(), self.group_inputs(len(rounded.codes))
        return QuantizedWeight.from_codes(
            rounded.codes, rounded.scales.half(), zeros, self.scheme.bits, size, group_index
        )
