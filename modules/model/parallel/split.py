"""Which part of each block, and which logits, each rank computes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import assert_never

from halfbyte.loaders.blocks import (
    Block,
    DeltaNet,
    LayerInput,
    MixtureOfExperts,
    Mlp,
    SelfAttention,
    ShortConvolution,
)
from halfbyte.loaders.blocks.experts import expert_roles
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.spec import DecoderSpec, LayerSpec

# A cut at a multiple of these leaves groups and the kernels' blocks whole.
ALIGNMENTS = (128, 32)
FEWEST_UNITS = 8  # for each rank, where they do not divide evenly: one more is then a small imbalance


@dataclass(frozen=True, slots=True)
class BlockShard:
    """One rank's part of a block."""

    block: Block  # as this rank sees it
    outputs: Mapping[str, Sequence[int]]  # of the column-parallel linears, by role
    inputs: Mapping[str, Sequence[int]]  # of the row-parallel ones, whose results the ranks add up
    rows: Mapping[str, Sequence[int]] = field(default_factory=dict)  # of its other tensors
    # By a row-parallel linear, those that feed it, if the columns between them may be taken in any order.
    any_order: Mapping[str, tuple[str, ...]] = field(default_factory=dict)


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
            heads = block.num_attention_heads, "attention heads", block.head_dim
            return _by_heads(partial(_attention_shards, block), *heads, ranks, input_multiple)
        case DeltaNet():
            heads = block.key_heads, "DeltaNet key heads", block.value_dim
            return _by_heads(partial(_delta_net_shards, block), *heads, ranks, input_multiple)
        case ShortConvolution():
            channels = _columns(block.channels, ranks, "convolution channels", input_multiple)
            return [_convolution_shard(block, own) for own in channels]
        case Mlp():
            columns = _columns(block.intermediate_size, ranks, "MLP columns", input_multiple)
            return [_mlp_shard(block, own) for own in columns]
        case MixtureOfExperts():
            columns = _columns(block.intermediate_size, ranks, "columns in an expert", input_multiple)
            shared = split_block(block.shared, ranks, input_multiple) if block.shared else [None] * ranks
            return [_experts_shard(block, *own) for own in zip(columns, shared, strict=True)]
        case LayerInput():  # it is so small that a sum over the ranks would cost more than it does
            return [BlockShard(block, {}, {})] * ranks
        case _:
            assert_never(block)


def _attention_shards(block: SelfAttention, ranks: int) -> list[BlockShard]:
    """A layer that borrows keys and values has as many KV heads as its lender, and so gets the same ones."""
    shards = []
    for heads, kv_heads in _heads(block, ranks):
        queries, keys = (_dimensions(own, block.head_dim) for own in (heads, kv_heads))
        outputs = {"query": queries, "gate": queries, "key": keys, "value": keys}
        shards.append(
            BlockShard(
                replace(block, num_attention_heads=len(heads), num_key_value_heads=len(kv_heads)),
                {role: outputs[role] for role in block.linear_shapes(1) if role != "output"},
                {"output": queries},
                {"sinks": heads} if block.sinks else {},
            )
        )
    return shards


def _delta_net_shards(block: DeltaNet, ranks: int) -> list[BlockShard]:
    """Each rank has some key heads, and the value heads that read them."""
    shards, group = [], block.value_heads // block.key_heads
    all_keys = block.key_heads * block.key_dim
    for key_heads in _cut(block.key_heads, ranks):
        heads = [
            head
            for head in range(block.value_heads)
            if (head % block.key_heads if block.cycled else head // group) in key_heads
        ]
        keys = _dimensions(key_heads, block.key_dim)
        values = [index for head in heads for index in _dimensions(range(head, head + 1), block.value_dim)]
        channels = [*keys, *(all_keys + key for key in keys), *(2 * all_keys + value for value in values)]
        shards.append(
            BlockShard(
                replace(block, key_heads=len(key_heads), value_heads=len(heads)),
                {
                    "query": keys,
                    "key": keys,
                    "value": values,
                    "gate": values,
                    "write": heads,
                    "forget": heads,
                },
                {"output": values},
                {"taps": channels, "log_decay": heads, "decay_bias": heads},
            )
        )
    return shards


def _convolution_shard(block: ShortConvolution, channels: range) -> BlockShard:
    return BlockShard(
        replace(block, channels=len(channels)),
        {role: channels for role in block.linear_shapes(1) if role != "output"},
        {"output": channels},
        dict.fromkeys(block.tensor_shapes(1), channels),
    )


def _mlp_shard(block: Mlp, columns: range) -> BlockShard:
    return BlockShard(
        replace(block, intermediate_size=len(columns)),
        dict.fromkeys(block.expanding_roles, columns),
        {"down": columns},
        any_order={"down": block.expanding_roles},
    )


def _experts_shard(block: MixtureOfExperts, columns: range, shared: BlockShard | None) -> BlockShard:
    """Every rank routes, and has some columns of every expert. So all have equal work, whatever is chosen."""
    feeding = {down: (gate, up) for gate, up, down in map(expert_roles, range(block.num_experts))}
    own = BlockShard(
        replace(block, intermediate_size=len(columns)),
        {role: columns for roles in feeding.values() for role in roles},
        dict.fromkeys(feeding, columns),
        any_order=feeding,
    )
    if shared is None:
        return own
    assert isinstance(shared.block, Mlp)
    return BlockShard(
        replace(block, intermediate_size=len(columns), shared=shared.block),
        {**own.outputs, **shared.outputs},
        {**own.inputs, **shared.inputs},
        any_order={**own.any_order, **shared.any_order},
    )


def _dimensions(heads: range, head_dim: int) -> range:
    return range(heads.start * head_dim, heads.stop * head_dim)


def _heads(block: SelfAttention, ranks: int) -> list[tuple[range, range]]:
    """Each rank's query and KV heads: whole KV groups for each rank, or several ranks for each group."""
    groups = block.num_key_value_heads
    size = block.num_attention_heads // groups
    if ranks <= groups:
        return [(range(own.start * size, own.stop * size), own) for own in _cut(groups, ranks)]
    return [
        (range(group * size + own.start, group * size + own.stop), range(group, group + 1))
        for group, sharers in enumerate(_cut(ranks, groups))
        for own in _cut(size, len(sharers))
    ]


def _by_heads(
    shards_for: Callable[[int], list[BlockShard]],
    heads: int,
    what: str,
    head_dim: int,
    ranks: int,
    multiple: int,
) -> list[BlockShard]:
    """A mixer's shards for so many ranks, if they cut the inputs of its last linear at whole multiples."""

    def suits(count: int) -> bool:
        inputs = (shard.inputs["output"] for shard in shards_for(count))
        starts = (new for own in inputs for old, new in pairwise([-1, *own]) if new != old + 1)
        return all(start % multiple == 0 for start in starts)

    _require_enough(heads, ranks, what)
    if not suits(ranks):
        counts = ", ".join(map(str, filter(suits, range(1, heads + 1))))
        raise LoadError(
            f"{ranks} ranks cannot share {heads} {what} of {head_dim} dimensions, since these weights are "
            f"cut only at multiples of {multiple} inputs; use {counts} (--tensor-parallel)"
        )
    return shards_for(ranks)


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
