"""Every compiled variant of the sources in csrc/, with the sizes that its launches must agree on."""

import re
from dataclasses import dataclass
from functools import cache
from importlib.resources import files

THREADS = 128  # in a block of a product or of attention
TILE = 128  # outputs in a tile, and inputs in a stage (csrc/weights.cuh)
SPAN_BYTES = 3 * TILE  # a tile's scales and zero-points
BITS = (4, 8)
KV_BITS = (8, 16)
MMA_ROWS = (8, 16, 32, 64)
GEMV_ROWS = (1, 4)
EXPERT_ROWS = (8, 64)
EXPERT_BITS = (*BITS, 16, None)  # None is a table
HEAD_WIDTHS = (64, 128, 256, 512)  # that attention for prompts is compiled for
OLDEST_CAPABILITY = 75
MMA_CAPABILITY = 80
MOST_SHARED_BYTES = 99 * 1024  # for one block, on the smallest cards with mma (sm_86, sm_89, sm_120)
COMPILER_OPTIONS = ("--std=c++17",)


@dataclass(frozen=True, slots=True)
class Variant:
    file: str
    macros: tuple[tuple[str, int], ...] = ()

    def __str__(self) -> str:
        return " ".join([self.file, *(f"{name}={value}" for name, value in self.macros)])

    def source(self) -> str:
        """One text with its headers inlined, because CuPy's cache does not notice a change in a header."""
        definitions = "".join(f"#define {name} {value}\n" for name, value in self.macros)
        return definitions + _inlined(self.file, set())


ROWS = Variant("rows.cu")
TABLE_ROWS = Variant("table_rows.cu")
RECURRENT = Variant("recurrent.cu")
LOW_RANK = Variant("low_rank.cu")
CHOICES = Variant("experts/choices.cu")


@dataclass(frozen=True, slots=True)
class FusedKernel:
    """A product that dequantizes in registers."""

    variant: Variant
    rows: int  # in a block
    shared_bytes: int
    blocks: int  # that the registers of a multiprocessor hold
    name: str = "product"
    settings: tuple[int, ...] = ()  # arguments that follow the matrix's
    most_shared_bytes: int = 0  # of any launch of this variant, if they differ


def fused_rows(capability: int) -> tuple[int, ...]:
    """The row counts that the fused products of a card are compiled for."""
    return MMA_ROWS if capability >= MMA_CAPABILITY else GEMV_ROWS


@cache
def fused_kernel(bits: int, rows: int) -> FusedKernel:
    """For weights with zero-points."""
    blocks = _register_blocks(rows)
    macros = (("BITS", bits), ("ROWS", rows), ("BLOCKS", blocks))
    if rows in GEMV_ROWS:
        return FusedKernel(Variant("gemv.cu", macros), rows, _gemv_bytes(rows), blocks)
    slots, shared_bytes = _pipeline(zero_point_stage_bytes(bits), rows, _header_bytes(rows))
    return FusedKernel(Variant("mma.cu", (*macros, ("SLOTS", slots))), rows, shared_bytes, blocks)


@cache
def table_kernel(stage_bytes: int, rows: int) -> FusedKernel:
    """For weights with a table. One variant takes every form, so the size of a stage is not compiled in."""
    blocks = _register_blocks(rows)
    macros = (("ROWS", rows), ("BLOCKS", blocks))
    if rows in GEMV_ROWS:
        return FusedKernel(Variant("table_gemv.cu", macros), rows, _gemv_bytes(rows), blocks, "table_product")
    slots, shared_bytes = _pipeline(stage_bytes, rows, _header_bytes(rows))
    variant = Variant("table_mma.cu", macros)
    return FusedKernel(variant, rows, shared_bytes, blocks, "table_product", (slots,), MOST_SHARED_BYTES)


@cache
def expert_kernel(bits: int | None, stage_bytes: int, rows: int, capability: int) -> FusedKernel:
    """For a stack of experts. On sm_75 too it uses the tensor cores, with one slot of shared memory."""
    blocks, plain = _register_blocks(rows), capability < MMA_CAPABILITY
    macros = (("ROWS", rows), ("PLAIN", int(plain)), ("BLOCKS", blocks))
    slots, slot_bytes = (1, _slot_bytes(stage_bytes, rows)) if plain else _pipeline(stage_bytes, rows, 0)
    shared_bytes = max(slot_bytes, 6 * rows * TILE)  # in the end it holds the sums
    if bits is None:
        variant, most = Variant("experts/table_mma.cu", macros), 0 if plain else MOST_SHARED_BYTES
        return FusedKernel(variant, rows, shared_bytes, blocks, "expert_table_product", (slots,), most)
    variant = Variant("experts/mma.cu", (("BITS", bits), *macros))
    return FusedKernel(variant, rows, shared_bytes, blocks, "expert_product", (slots,))


def zero_point_stage_bytes(bits: int) -> int:
    """In shared memory, where there is room for four spans."""
    return TILE * TILE * bits // 8 + 4 * SPAN_BYTES


def _register_blocks(rows: int) -> int:
    return {4: 3, 32: 3, 64: 2}.get(rows, 4)


def _header_bytes(rows: int) -> int:
    return -(-(16 * rows + 16) // 128) * 128


def _gemv_bytes(rows: int) -> int:
    return _header_bytes(rows) + 2 * rows * TILE * 4


def _slot_bytes(stage_bytes: int, rows: int) -> int:
    return stage_bytes + rows * (2 * TILE + 16)


def _pipeline(stage_bytes: int, rows: int, header_bytes: int) -> tuple[int, int]:
    """How many stages a block holds in shared memory, and all its bytes there."""
    slot_bytes, room = _slot_bytes(stage_bytes, rows), MOST_SHARED_BYTES - header_bytes
    # A fourth slot only where two blocks still fit on any card.
    slots = 4 if 8 * slot_bytes < MOST_SHARED_BYTES else min(3, room // slot_bytes)
    return slots, header_bytes + slots * slot_bytes


def dequantize_variant(bits: int) -> Variant:
    return Variant("dequantize.cu", (("BITS", bits),))


def append_variant(kv_bits: int = 16) -> Variant:
    return Variant("append.cu", (("KV_BITS", kv_bits),))


@dataclass(frozen=True, slots=True)
class DecodeKernel:
    """Attention for single rows."""

    variant: Variant
    heads: int  # in a block
    lanes: int  # that share a token
    shared_bytes: int


def decode_kernel(width: int, grouped: bool, kv_bits: int = 16) -> DecodeKernel:
    heads, dimensions = (4, 16) if width > 256 else (4 if grouped else 1, 8)
    lanes = max(4, 1 << ((width - 1) // dimensions).bit_length())
    variant = Variant("attend.cu", (("HEADS", heads), ("DIMS", dimensions), ("KV_BITS", kv_bits)))
    return DecodeKernel(variant, heads, lanes, heads * (2 * width + THREADS // lanes * 4 * (width + 4)))


@dataclass(frozen=True, slots=True)
class PromptKernel:
    """Attention for many rows of a sequence."""

    variant: Variant
    queries: int  # in a block
    shared_bytes: int


def prompt_kernel(width: int, capability: int, kv_bits: int = 16) -> PromptKernel:
    """The tiles are as large as registers allow, and on sm_75 as its 64 KB of shared memory does."""
    width, plain = min(size for size in HEAD_WIDTHS if size >= width), capability < MMA_CAPABILITY
    if plain:
        tokens, slices = {64: (64, 1), 128: (32, 1), 256: (32, 2), 512: (16, 4)}[width]
    else:
        tokens, slices = {64: (64, 1), 128: (64, 1), 256: (32, 1), 512: (32, 2)}[width]
    macros = (("WIDTH", width), ("TOKENS", tokens), ("SLICES", slices), ("PLAIN", int(plain)))
    variant = Variant("prompt.cu", (*macros, ("KV_BITS", kv_bits)))
    return PromptKernel(variant, 64 // slices, 2 * width * (64 // slices + 2 * tokens))


def variants_for(capability: int) -> list[Variant]:
    """All that a card of this compute capability (86 for sm_86) may launch."""
    fused = [fused_kernel(bits, rows).variant for bits in BITS for rows in fused_rows(capability)]
    tables = [table_kernel(TILE * TILE, rows).variant for rows in fused_rows(capability)]
    shapes = (128, False), (128, True), (512, True)
    decode = [decode_kernel(*shape, bits).variant for shape in shapes for bits in KV_BITS]
    prompts = [prompt_kernel(width, capability, bits).variant for width in HEAD_WIDTHS for bits in KV_BITS]
    experts = [
        expert_kernel(bits, TILE * TILE, rows, capability).variant
        for bits in EXPERT_BITS
        for rows in EXPERT_ROWS
    ]
    others = [TABLE_ROWS, ROWS, *map(append_variant, KV_BITS), RECURRENT, LOW_RANK, CHOICES]
    return [*map(dequantize_variant, BITS), *tables, *fused, *decode, *prompts, *experts, *others]


def _inlined(name: str, seen: set[str]) -> str:
    if name in seen:
        return ""
    seen.add(name)
    text = (files(__package__) / "csrc" / name).read_text(encoding="utf-8")
    return re.sub(r'^#include "(.+)"$', lambda match: _inlined(match[1], seen), text, flags=re.MULTILINE)
