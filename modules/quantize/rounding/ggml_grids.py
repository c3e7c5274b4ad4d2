"""The grids of the GGML types that are written."""

from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType

import torch
from torch import Tensor

from halfbyte.kernels.packing import pack_bits
from halfbyte.kernels.weight import QuantizedWeight, counting_table
from halfbyte.loaders.formats.ggml.scalar_types import NONLINEAR
from halfbyte.loaders.rtn import as_stored
from halfbyte.modules.quantize.rounding.grids import Rounded

# By bits, the least and the most that the search tries of the scale whose grid just spans a group.
SPAN_SHARES = {2: (0.55, 1.1), 3: (0.65, 1.1), 4: (0.8, 1.12), 5: (0.9, 1.1), 6: (0.95, 1.1), 8: (0.99, 1.1)}
NONLINEAR_SHARES = (0.85, 1.25)  # its outermost steps are the widest, and may be better left unused
OFFSET_REACH = 0.6  # in steps, either way from the offset that centres the grid
UNIT_SHARE = 1.05  # of the unit with which the block's widest group is just spanned
GOLDEN = 0.618034  # its multiples spread evenly between 0 and 1


@dataclass(frozen=True, slots=True)
class GgmlGrid:
    table: tuple[int, ...]  # the type's, less any first entries that must not be used
    group_size: int = 32
    block_groups: int = 1
    level_bits: int = 0  # of a group's multiples of the units; they are signed unless there are offsets
    has_offsets: bool = False
    regroups = False

    @property
    def bits(self) -> int:
        return (len(self.table) - 1).bit_length()

    def group_inputs(self, inputs: int) -> int:
        return self.group_size

    def units(self, block: Tensor) -> Tensor:
        if not self.level_bits:
            return block[:0]
        groups = block.unflatten(0, (-1, self.group_size))
        low, high = groups.amin(1), groups.amax(1)
        if self.has_offsets:
            sizes = torch.stack([(high - low.clamp(max=0)).amax(0) / self.table[-1], -low.amin(0)])
            return as_stored(sizes * (UNIT_SHARE / (2**self.level_bits - 1)))
        size = self._spanning(low, high).amin(0).amax(0)
        return as_stored(size * (UNIT_SHARE / (2 ** (self.level_bits - 1) - 1))).expand(2, -1)

    def trials(self, group: Tensor, units: Tensor, count: int) -> tuple[Tensor, Tensor]:
        low, high = group.amin(0), group.amax(0)
        if self.has_offsets:
            return self._with_offsets(low.clamp(max=0) if self.level_bits else low, high, units, count)
        # Most tables have more on one side of 0, and a negative scale turns them round.
        spanning = self._spanning(low, high)
        spanning[1].neg_()
        signs = 1 if self.table[0] == -self.table[-1] else 2
        scales = (self._shares(count // signs, group)[:, None] * spanning[:signs]).flatten(0, 1)
        if self.level_bits:
            most = 2 ** (self.level_bits - 1)
            scales = scales.div_(units[0]).round_().clamp_(-most, most - 1).mul_(units[0])
        else:
            scales = scales.half().float()
        return scales, torch.zeros_like(scales)

    def weight(self, rounded: Rounded, group_index: Tensor | None) -> QuantizedWeight:
        scales, offsets, levels = rounded.scales, rounded.offsets, {}
        if self.level_bits:
            scales, offsets = rounded.units[0::2], -rounded.units[1::2]
            levels["subscales"] = self._levels(rounded.scales, scales)
            if self.has_offsets:
                levels["suboffsets"] = self._levels(rounded.offsets, offsets)
        unused = 2**self.bits - len(self.table)
        return QuantizedWeight(
            pack_bits(rounded.codes + unused, self.bits),
            scales.half(),
            None,
            self.bits,
            len(rounded.codes),
            self.group_size,
            table=(*range(self.table[0] - unused, self.table[0]), *self.table),
            block_groups=self.block_groups,
            subscales=levels.get("subscales"),
            offsets=offsets.half() if self.has_offsets else None,
            suboffsets=levels.get("suboffsets"),
        )

    def _levels(self, by_group: Tensor, units: Tensor) -> Tensor:
        return (by_group / units.repeat_interleave(self.block_groups, 0)).round_().to(torch.int8)

    def _spanning(self, low: Tensor, high: Tensor) -> Tensor:
        """The least scale whose grid spans the range, and the same for the table turned round."""
        first, last = self.table[0], self.table[-1]
        return torch.stack(
            [torch.maximum(low / first, high / last), torch.maximum(-low / last, -high / first)]
        )

    def _shares(self, count: int, like: Tensor) -> Tensor:
        shares = NONLINEAR_SHARES if self.table == NONLINEAR else SPAN_SHARES[self.bits]
        return torch.linspace(*shares, count, device=like.device)[:, None]

    def _with_offsets(self, low: Tensor, high: Tensor, units: Tensor, count: int) -> tuple[Tensor, Tensor]:
        top, most = self.table[-1], 2**self.level_bits - 1
        scales = self._shares(count, low) * ((high - low) / top)
        if self.level_bits:
            scales = scales.div_(units[0]).round_().clamp_(0, most).mul_(units[0])
        else:
            scales = scales.half().float()
        shifts = (torch.arange(count, device=low.device)[:, None] * GOLDEN).frac_().sub_(0.5)
        offsets = torch.addcmul((high + low) / 2, scales, shifts * (2 * OFFSET_REACH) - top / 2)
        if self.level_bits:  # the offsets are never positive
            return scales, offsets.div_(units[1]).round_().clamp_(-most, 0).mul_(units[1])
        return scales, offsets.half().float()


GGML_GRIDS: Mapping[str, GgmlGrid] = MappingProxyType(
    {
        "Q2_K": GgmlGrid(counting_table(2, 0), 16, 16, 4, has_offsets=True),
        "Q3_K": GgmlGrid(counting_table(3, -4), 16, 16, 6),
        "IQ4_XS": GgmlGrid(NONLINEAR, 32, 8, 6),
        "Q4_K": GgmlGrid(counting_table(4, 0), 32, 8, 6, has_offsets=True),
        "IQ4_NL": GgmlGrid(NONLINEAR),
        "Q4_0": GgmlGrid(counting_table(4, -8)),
        "Q4_1": GgmlGrid(counting_table(4, 0), has_offsets=True),
        "Q5_K": GgmlGrid(counting_table(5, 0), 32, 8, 6, has_offsets=True),
        "Q5_0": GgmlGrid(counting_table(5, -16)),
        "Q5_1": GgmlGrid(counting_table(5, 0), has_offsets=True),
        "Q6_K": GgmlGrid(counting_table(6, -32), 16, 16, 8),
        # llama.cpp never writes -128, and ik_llama.cpp's AVX-512 kernels would read it as 128.
        "Q8_0": GgmlGrid(counting_table(8, -128)[1:]),
    }
)
