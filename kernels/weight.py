"""The one weight type that every checkpoint format decodes to and every backend repacks from."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from halfbyte.kernels.packing import pack_bits, packed_length, unpack_bits

SUPPORTED_BITS = (2, 3, 4, 8)  # with zero-points
TABLE_BITS = (1, 2, 3, 4, 5, 6, 8)
TABLE_GROUP_SIZES = (16, 32)
TABLE_INPUTS = 32  # a weight with a table has a multiple of this many inputs
LONGEST_BLOCK = 256  # inputs
TABLE_SCALE_TYPES = (torch.float16, torch.bfloat16, torch.float8_e4m3fn)
BY_OUTPUT = ("codes", "scales", "zeros", "offsets", "subscales", "suboffsets")  # the tensors [..., outputs]


@dataclass(frozen=True, slots=True, eq=False)
class QuantizedWeight:
    """W[n, k] = scale[g, n] * table[code[k, n]] + offset[g, n], where g is the group of input k.

    With zero-points (GPTQ and its kin), the table is the identity and offset = -scale * zeros. Groups may
    have any size and order.

    With a table (GGUF), groups are 16 or 32 inputs in order, and scales and offsets have two levels: a float
    for each block of `block_groups` groups, times a small integer for each group, which is 1 if left out.

        scale[g] = gain * scales[g // block_groups] * subscales[g]
        offset[g] = gain * offsets[g // block_groups] * suboffsets[g]

    Raises ValueError if the tensors do not fit together: native code relies on these checks.
    """

    codes: Tensor  # int32 [packed_length(in_features, bits), out_features], packed along the inputs
    scales: Tensor  # float [blocks, out_features]; the last block may be short
    zeros: Tensor | None  # uint8 [groups, out_features]; None with a table
    bits: int
    in_features: int
    group_size: int  # in_features when per-channel; with zero-points, the last group may be short
    group_index: Tensor | None = None  # integer [in_features] (act-order); None means k // group_size

    table: tuple[int, ...] | None = None  # 2**bits values that fit int8, consecutive above 4 bits
    block_groups: int = 1
    subscales: Tensor | None = None  # int8 [groups, out_features]
    offsets: Tensor | None = None  # like `scales`
    suboffsets: Tensor | None = None  # like `subscales`
    gain: float = 1.0

    def __post_init__(self) -> None:
        allowed = SUPPORTED_BITS if self.table is None else TABLE_BITS
        if self.bits not in allowed:
            widths = f"{', '.join(map(str, allowed[:-1]))} and {allowed[-1]}"
            raise ValueError(f"{self.bits}-bit weights are not supported (only {widths})")
        if self.scales.ndim != 2 or self.in_features < 1 or self.group_size < 1:
            raise ValueError(f"scales of shape {list(self.scales.shape)} do not describe a matrix")
        _expect(
            "codes", self.codes, torch.int32, packed_length(self.in_features, self.bits), self.out_features
        )
        _expect_finite("scales", self.scales)
        if self.table is None:
            self._check_zero_points()
        else:
            self._check_table(self.table)
            self._check_levels()

    def _check_zero_points(self) -> None:
        levels = self.subscales, self.offsets, self.suboffsets
        if any(level is not None for level in levels) or self.block_groups != 1 or self.gain != 1:
            raise ValueError("two-level scales, offsets and a gain need a table")
        groups = len(self.scales)
        _expect("zero-points", self.zero_points, torch.uint8, groups, self.out_features)
        if self.group_index is None:
            if groups != -(-self.in_features // self.group_size):
                raise ValueError(f"{self.in_features} inputs are not {groups} groups of {self.group_size}")
        elif self.group_index.shape != (self.in_features,) or self.group_index.is_floating_point():
            raise ValueError(f"g_idx should be {self.in_features} integers")
        elif self.group_index.min() < 0 or self.group_index.max() >= groups:
            raise ValueError(f"g_idx names a group outside 0 to {groups - 1}")

    def _check_table(self, table: tuple[int, ...]) -> None:
        if self.zeros is not None or self.group_index is not None:
            raise ValueError("a weight with a table has neither zero-points nor act-order")
        if len(table) != 2**self.bits or min(table) < -128 or max(table) > 127:
            raise ValueError(f"a table for {self.bits} bits is {2**self.bits} values from -128 to 127")
        if self.bits > 4 and table != counting_table(self.bits, table[0]):
            raise ValueError("a table for more than 4 bits must count up in ones")
        if self.group_size not in TABLE_GROUP_SIZES or self.in_features % TABLE_INPUTS:
            raise ValueError(
                f"a table needs groups of 16 or 32 and a multiple of {TABLE_INPUTS} inputs, "
                f"not {self.group_size} and {self.in_features}"
            )

    def _check_levels(self) -> None:
        if self.block_groups < 1 or LONGEST_BLOCK % (self.block_groups * self.group_size):
            raise ValueError(f"a block of {self.block_groups} groups does not divide {LONGEST_BLOCK} inputs")
        if self.scales.dtype not in TABLE_SCALE_TYPES or not math.isfinite(self.gain):
            raise ValueError(f"a table cannot have {self.scales.dtype} scales with a gain of {self.gain}")
        if self.suboffsets is not None and self.offsets is None:
            raise ValueError("suboffsets need offsets")
        blocks = -(-self.groups // self.block_groups)
        for name, floats in (("scales", self.scales), ("offsets", self.offsets)):
            if floats is not None:
                _expect(name, floats, self.scales.dtype, blocks, self.out_features)
        for name, integers in (("subscales", self.subscales), ("suboffsets", self.suboffsets)):
            if integers is not None:
                _expect(name, integers, torch.int8, self.groups, self.out_features)
        if self.offsets is not None:
            _expect_finite("offsets", self.offsets)

    @classmethod
    def from_codes(
        cls,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor,
        bits: int,
        group_size: int,
        group_index: Tensor | None = None,
    ) -> Self:
        """Builds a weight with zero-points from unpacked codes, [in_features, out_features]."""
        packed = pack_bits(codes, bits)
        return cls(packed, scales, zeros.to(torch.uint8), bits, len(codes), group_size, group_index)

    @property
    def out_features(self) -> int:
        return self.scales.shape[1]

    @property
    def shape(self) -> tuple[int, int]:
        """As a float weight's: outputs, then inputs."""
        return self.out_features, self.in_features

    @property
    def groups(self) -> int:
        return len(self.scales) if self.table is None else self.in_features // self.group_size

    @property
    def zero_points(self) -> Tensor:
        """`zeros`, for code that takes no other kind of weight."""
        if self.zeros is None:
            raise ValueError("the weight has no zero-points")
        return self.zeros

    @property
    def layout(self) -> tuple[object, ...]:
        """Equal for weights whose outputs can lie side by side in one, if their inputs' groups agree too."""
        scale_type = None if self.table is None else self.scales.dtype
        return self.bits, self.groups, self.table, self.block_groups, self.gain, scale_type, *self.tensors()

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors().values())

    def tensors(self) -> dict[str, Tensor]:
        """Those that have a column for each output, by field."""
        return {name: tensor for name in BY_OUTPUT if (tensor := getattr(self, name)) is not None}

    def input_groups(self) -> Tensor:
        """The group of each input, int64 [in_features]."""
        if self.group_index is not None:
            return self.group_index.long()
        return torch.arange(self.in_features, device=self.codes.device) // self.group_size

    def unpack(self) -> Tensor:
        """The codes, uint8 [in_features, out_features]."""
        return unpack_bits(self.codes, self.bits, self.in_features)

    def dequantize(self) -> Tensor:
        """W, float32 [out_features, in_features]."""
        if self.table is None:
            groups = self.input_groups()
            return self.unpack().float().sub_(self.zero_points[groups]).mul_(self.scales[groups]).T
        table = torch.tensor(self.table, dtype=torch.float32, device=self.codes.device)
        values = table.index_select(0, self.unpack().flatten().int()).view(self.groups, self.group_size, -1)
        values *= self._by_group(self.scales, self.subscales)[:, None]
        if self.offsets is not None:
            values += self._by_group(self.offsets, self.suboffsets)[:, None]
        return values.flatten(0, 1).mul_(self.gain).T

    def _by_group(self, floats: Tensor, integers: Tensor | None) -> Tensor:
        values = floats.float().repeat_interleave(self.block_groups, 0)[: self.groups]
        return values if integers is None else values * integers

    def select_outputs(self, outputs: Tensor | slice) -> Self:
        """The weight of some outputs alone, still packed."""
        return self.with_tensors({name: tensor[:, outputs] for name, tensor in self.tensors().items()})

    def with_tensors(self, tensors: dict[str, Tensor]) -> Self:
        """A weight of this layout with other `tensors()`."""
        return replace(self, **tensors)  # type: ignore[arg-type]


Weight = QuantizedWeight | Tensor  # a Tensor is a float matrix, [out_features, in_features]


def counting_table(bits: int, first: int) -> tuple[int, ...]:
    """The table in which code c stands for first + c."""
    return tuple(range(first, first + 2**bits))


def held_bits(bits: int, narrow: bool, table: tuple[int, ...] | None = None) -> int:
    """The bits that a code takes in a backend. The CPU kernels are `narrow`, and CUDA's widen to 4.

    No CPU kernel reads 1 bit, or looks up 3.
    """
    if not narrow or (bits == 3 and table and table != counting_table(bits, table[0])):
        return max(bits, 4)
    return max(bits, 2)


def _expect(name: str, tensor: Tensor, dtype: torch.dtype, *shape: int) -> None:
    if tensor.dtype != dtype or tensor.shape != shape:
        raise ValueError(f"the {name} are {tensor.dtype} {list(tensor.shape)}, not {dtype} {list(shape)}")


def _expect_finite(name: str, tensor: Tensor) -> None:
    # Every float8 fits float16, and torch has few operations for it.
    values = tensor.half() if tensor.dtype == torch.float8_e4m3fn else tensor
    if not values.is_floating_point() or (
        values.numel() and not torch.stack(values.aminmax()).isfinite().all()
    ):
        raise ValueError(f"the {name} are not all finite floats")
