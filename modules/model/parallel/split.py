"""Which part of each block, and which logits, each rank computes."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import assert_never

from halfbyte.loaders.blocks import Block, Mlp, SelfAttention
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.spec import DecoderSpec, LayerSpec

# A cut at a multiple of these leaves groups and the kernels' blocks whole.
ALIGNMENTS = (128, 32)
FEWEST_UNITS = 8  # for each rank, where they do not divide evenly: one more is then a small imbalance


@dataclass(frozen=True, slots=True)
class BlockShard:
    """One rank's part of a block."""

    block: Block  # as this rank sees it
    outputs: Mapping[str, range]  # of the column-parallel linears, by role
    inputs: Mapping[str, range]  # of the row-parallel ones, whose results the ranks add up
    any_order: bool = False  # the columns between those linears may be taken in any order


@dataclass(frozen=True, slots=True)
class Shard:
    """One rank's part of a model."""

    rank: int
    spec: DecoderSpec  # as this rank sees it
    layers: tuple[tuple[BlockShard, ...], ...]
    vocabulary: range


def split(spec: DecoderSpec, ranks: int, input_multiple: int = 1) -> list[Shard]:
    """Each rank's shard, with inputs cut only at multiples of `input_multiple`.

    Raises LoadError if that cannot be, or if some rank would have nothing to do.
    """
    by_block = {block: split_block(block, ranks, input_multiple) for block in dict.fromkeys(spec.blocks)}
    shards = []
    for rank, vocabulary in enumerate(_columns(spec.vocab_size, ranks, "tokens")):
        layers = tuple(tuple(by_block[block][rank] for block in layer) for layer in spec.layers)
        narrowed = tuple(LayerSpec(*(part.block for part in layer)) for layer in layers)
        own_spec = replace(spec, layers=narrowed, vocab_size=len(vocabulary))
        shards.append(Shard(rank, own_spec, layers, vocabulary))
    return shards


def split_block(block: Block, ranks: int, input_multiple: int = 1) -> list[BlockShard]:
    match block:
        case SelfAttention():
            _require_whole_groups(block, ranks, input_multiple)
            return [_attention_shard(block, *heads) for heads in _heads(block, ranks)]
        case Mlp():
            return [
                BlockShard(
                    replace(block, intermediate_size=len(columns)),
                    dict.fromkeys(block.expanding_roles, columns),
                    {"down": columns},
                    any_order=True,
                )
                for columns in _columns(block.intermediate_size, ranks, "MLP columns", input_multiple)
            ]
        case _:
            assert_never(block)


def _attention_shard(block: SelfAttention, heads: range, kv_heads: range) -> BlockShard:
    queries, keys = (
        range(own.start * block.head_dim, own.stop * block.head_dim) for own in (heads, kv_heads)
    )
    return BlockShard(
        replace(block, num_attention_heads=len(heads), num_key_value_heads=len(kv_heads)),
        {"query": queries, "key": keys, "value": keys},
        {"output": queries},
    )


def _heads(block: SelfAttention, ranks: int) -> list[tuple[range, range]]:
    """Each rank's query and KV heads: whole KV groups for each rank, or several ranks for each group."""
    _require_enough(block.num_attention_heads, ranks, "attention heads")
    groups = block.num_key_value_heads
    size = block.num_attention_heads // groups
    if ranks <= groups:
        return [(range(own.start * size, own.stop * size), own) for own in _cut(groups, ranks)]
    return [
        (range(group * size + own.start, group * size + own.stop), range(group, group + 1))
        for group, sharers in enumerate(_cut(ranks, groups))
        for own in _cut(size, len(sharers))
    ]


def _require_whole_groups(block: SelfAttention, ranks: int, input_multiple: int) -> None:
    def suits(count: int) -> bool:
        return all(heads.start * block.head_dim % input_multiple == 0 for heads, _ in _heads(block, count))

    if not suits(ranks):
        counts = ", ".join(map(str, filter(suits, range(1, block.num_attention_heads + 1))))
        raise LoadError(
            f"{ranks} ranks cannot share {block.num_attention_heads} attention heads of {block.head_dim} "
            f"dimensions, since these weights are cut only at multiples of {input_multiple} inputs; "
            f"use {counts} (--tensor-parallel)"
        )


def _columns(count: int, ranks: int, what: str, multiple: int = 1) -> list[range]:
    """Equal parts whenever there are such, as in a FasterTransformer export, and otherwise aligned ones."""
    _require_enough(-(-count // multiple), ranks, what if multiple == 1 else f"groups of {multiple} {what}")
    if count % (ranks * multiple) == 0:
        return _cut(count, ranks)
    aligned = (unit for unit in ALIGNMENTS if unit % multiple == 0 and count >= FEWEST_UNITS * unit * ranks)
    unit = next(aligned, multiple)
    return [range(own.start * unit, min(own.stop * unit, count)) for own in _cut(-(-count // unit), ranks)]


def _require_enough(count: int, ranks: int, what: str) -> None:
    if ranks > count:
        raise LoadError(
            f"{ranks} ranks cannot share a model with {count} {what}; "
            f"use from 1 to {count} (--tensor-parallel)"
        )


def _cut(count: int, parts: int) -> list[range]:
    """Consecutive parts. The first is never the larger, since rank 0 also embeds and samples."""
    return [range(*ends) for ends in pairwise(count * part // parts for part in range(parts + 1))]
