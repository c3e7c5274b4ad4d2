"""Fits a model's weights, context and cache to the memory there is, before any weight is read.

Sizes that are `narrow` are those in the CPU kernels, and the others are those on a GPU: see `held_bits`.
"""

import logging
import operator
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.batch import PAGE_TOKENS, pages_for
from halfbyte.kernels.step_profile import CPU_STEPS, StepProfile
from halfbyte.kernels.weight import held_bits
from halfbyte.loaders.cache_shape import CacheShape
from halfbyte.loaders.checkpoints.checkpoint import Checkpoint, Quantization
from halfbyte.loaders.checkpoints.native import NativeCheckpoint
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.formats.format import LazyLinear, LinearName
from halfbyte.loaders.spec import ModelShape
from halfbyte.loaders.table_rounding import table_bytes
from halfbyte.modules.model.cache_size import (
    TURN_SNAPSHOTS,
    USUAL_CONTEXT,
    cache_bytes,
    snapshot_budget,
    snapshot_bytes,
    window_pages_for,
)
from halfbyte.modules.model.head import HEAD_BITS
from halfbyte.modules.model.rounding.choice import extra_bits, gets_table

logger = logging.getLogger(__name__)

ENGINE_OUTPUTS = 128  # the most rows of logits in a step of the engine: its streams, and scored prompt tokens
GUESS_SLOTS = 7
BLOCK_INPUTS = 32
GROUP_BYTES = 4  # a scale and a zero-point


def choose_context(spec: ModelShape, requested: int | None, usual_cap: int | None = None) -> int:
    """The context that a model is placed for. `fit_context` lengthens one that was not requested."""
    longest = spec.max_position_embeddings
    if requested is None:
        return min(longest, USUAL_CONTEXT, usual_cap or longest)
    if not 1 <= requested <= longest:
        raise LoadError(
            f"--ctx-size {requested} does not suit a model with {longest} positions; give 1 to {longest}"
        )
    return requested


@dataclass(frozen=True, slots=True)
class Capacity:
    """What a runner is to have room for."""

    context_size: int
    max_rows: int | None  # tokens in a step, all with logits; None suits the engine and the backend
    sequences: int  # full contexts, if memory allows
    own_context: int | None = None  # what a context that nobody asked for becomes, as far as memory allows
    kv_bits: int = 16


@dataclass(frozen=True, slots=True, kw_only=True)
class Footprint:
    """About how many bytes the loaded weights take."""

    inputs: int
    layers: tuple[int, ...]
    head: int
    shared: int = 0  # of both `inputs` and `head`, which a device that has both holds once

    @property
    def total(self) -> int:
        return self.inputs + sum(self.layers) + self.head - self.shared


def weight_memory(
    checkpoint: Checkpoint,
    rounding: Quantization | None = None,
    round_head: bool = False,
    narrow: bool = False,
) -> int:
    return checkpoint_footprint(checkpoint, rounding, round_head, narrow).total


def linear_bytes(
    checkpoint: Checkpoint, rounding: Quantization | None, round_head: bool, narrow: bool
) -> dict[LinearName, int]:
    """The memory that each linear takes once loaded. `rounding` applies to the layers' floats."""
    blocks, sizes = set(checkpoint.block_linears()), {}
    split = dict(_outputs_by_extra_bits(checkpoint)) if rounding and rounding.table else {}
    for linear, found in checkpoint.linears.items():
        weights = linear.out_features * linear.in_features
        if rounding and linear in blocks and found.group_size is None:
            sizes[linear] = rounded_bytes(linear, rounding, narrow, split.get(linear))
        elif round_head and linear == checkpoint.head and found.group_size is None:
            sizes[linear] = matrix_bytes(weights, HEAD_BITS, 128, narrow)
        else:
            sizes[linear] = _stored_bytes(linear, found, narrow)
    return sizes


def rounded_bytes(
    linear: LinearName, rounding: Quantization, narrow: bool, parts: Sequence[tuple[int, int]] | None = None
) -> int:
    """`parts` are the counts of its outputs, each with its extra bits, if some have any."""
    inputs, bits = linear.in_features, rounding.bits
    if not gets_table(rounding, inputs):
        return matrix_bytes(linear.out_features * inputs, bits, rounding.group_size, narrow)
    parts = parts or [(linear.out_features, 0)]
    return sum(table_bytes(outputs, inputs, bits + extra, narrow) for outputs, extra in parts)


def _outputs_by_extra_bits(checkpoint: Checkpoint) -> Iterator[tuple[LinearName, list[tuple[int, int]]]]:
    if isinstance(checkpoint, NativeCheckpoint):
        for index, layer in enumerate(checkpoint.spec.layers):
            extra = extra_bits(layer, checkpoint.spec.hidden_size)
            for matrix in checkpoint.matrices(index, layer.mixer):
                yield matrix.linear, [(count, extra.get(role, 0)) for role, count in matrix.outputs.items()]


def checkpoint_footprint(
    checkpoint: Checkpoint, rounding: Quantization | None, round_head: bool, narrow: bool
) -> Footprint:
    sizes = linear_bytes(checkpoint, rounding, round_head, narrow)
    by_layer = checkpoint.linears_by_layer()
    if isinstance(checkpoint, NativeCheckpoint):
        by_layer = list(map(operator.add, by_layer, checkpoint.small_linears_by_layer()))
    layers = tuple(sum(sizes[linear] for linear in linears) for linears in by_layer)
    tables = sum(_stored_bytes(table, found, narrow) for table, found in checkpoint.tables.items())
    return Footprint(
        inputs=checkpoint.plain_bytes() + tables,
        layers=layers,
        head=sum(sizes.values()) - sum(layers),
        shared=sizes[checkpoint.head] if checkpoint.shares_table and not rounding else 0,
    )


def _stored_bytes(linear: LinearName, found: LazyLinear, narrow: bool) -> int:
    weights = linear.out_features * linear.in_features
    if found.scale_bits is None:
        return matrix_bytes(weights, found.bits, found.group_size, narrow)
    if narrow and found.narrow_bits:
        return int(weights * found.narrow_bits) // 8
    return int(weights * (held_bits(found.bits, narrow) + found.scale_bits)) // 8


def matrix_bytes(weights: int, bits: int, group_size: int | None, narrow: bool) -> int:
    """The memory of a matrix of floats or with zero-points. A backend pads its groups to whole blocks."""
    held = held_bits(bits, narrow)
    if group_size is None or group_size <= 0:
        return weights * held // 8
    padded = group_size + -group_size % BLOCK_INPUTS
    return weights // group_size * (padded * held // 8 + GROUP_BYTES)


def least_limits(cache: CacheShape, capacity: Capacity, profile: StepProfile) -> Limits:
    """Room for one context, which a model always gets. Windows that save nothing keep all their pages."""
    rows, pages = capacity.max_rows or profile.max_rows, pages_for(capacity.context_size)
    window_pages = window_pages_for(cache.window, rows)
    return Limits(
        rows,
        capacity.context_size,
        pages,
        None if capacity.max_rows else ENGINE_OUTPUTS,
        window_pages if cache.window_bytes and window_pages < pages else None,
        1 + TURN_SNAPSHOTS if cache.state_bytes else 1,
        kv_bits=capacity.kv_bits,
    )


def context_bytes(
    cache: CacheShape, context_size: int, profile: StepProfile = CPU_STEPS, kv_bits: int = 16
) -> int:
    """What a whole model's cache takes for one context."""
    return cache_bytes(cache, least_limits(cache, Capacity(context_size, None, 1, kv_bits=kv_bits), profile))


def fit_limits(spec: ModelShape, capacity: Capacity, profile: StepProfile, spare_bytes: int) -> Limits:
    """Room for all of `capacity`, or for what `spare_bytes` holds, but for one context at least."""
    return fit_limits_across(spec.cache, capacity, profile, [(spec.cache, spare_bytes)])


def fit_limits_across(
    cache: CacheShape, capacity: Capacity, profile: StepProfile, memories: Sequence[tuple[CacheShape, int]]
) -> Limits:
    """The same over several memories, each with its part of the cache and its spare bytes.

    One context's snapshots and guesses come before a second context. Otherwise pages, window pages and slots
    all get the same share of what they could use.
    """
    least = least_limits(cache, capacity, profile)
    alone, most = most_limits(cache, least, 1), most_limits(cache, least, capacity.sequences)
    is_short = any(cache_bytes(part, alone) > max(0, spare_bytes) for part, spare_bytes in memories)
    low, high = (least, alone) if is_short else (alone, most)
    share, safe_tokens = Fraction(1), capacity.context_size
    for part, spare_bytes in memories:
        needed, wanted = cache_bytes(part, low), cache_bytes(part, high)
        if needed and spare_bytes < needed:
            share, safe_tokens = Fraction(0), min(safe_tokens, _tokens_within(part, least, spare_bytes))
        elif needed <= spare_bytes < wanted:
            share = min(share, Fraction(spare_bytes - needed, wanted - needed))
    if safe_tokens < capacity.context_size:
        logger.warning(
            "Memory may run out past %d tokens of the %d-token context; lower --ctx-size to be safe",
            safe_tokens,
            capacity.context_size,
        )

    def between(fewest: int, wanted: int) -> int:
        return fewest + int(share * (wanted - fewest))

    pages_are_free = not cache.full_bytes and (least.window_pages or not cache.window_bytes)
    return replace(
        least,
        pages=most.pages if pages_are_free else between(low.pages, high.pages),
        window_pages=low.window_pages and between(low.window_pages, high.pages_of(cache.window)),
        slots=between(low.slots, high.slots),
    )


def most_limits(cache: CacheShape, least: Limits, sequences: int) -> Limits:
    """Room for so many contexts, and for their snapshots."""
    most = replace(least, pages=least.pages * sequences)
    affordable = snapshot_budget(cache, least) // max(1, snapshot_bytes(cache, least))
    snapshots = min(affordable, (TURN_SNAPSHOTS + 1) * sequences)
    if least.window_pages:
        more = (sequences - 1 + snapshots) * window_pages_for(cache.window, 1)
        most = replace(most, window_pages=min(most.pages, least.window_pages + more))
    if cache.state_bytes:  # a step that may be taken back writes to a second slot, and each guess to another
        most = replace(most, slots=2 * sequences + GUESS_SLOTS + snapshots)
    return most


def _tokens_within(cache: CacheShape, limits: Limits, spare_bytes: int) -> int:
    """The longest sequence, in whole pages, whose cache fits."""

    def taken(pages: int) -> int:
        window_pages = min(pages, limits.pages_of(cache.window))
        return cache_bytes(cache, replace(limits, pages=pages, window_pages=window_pages))

    return bisect_right(range(1, limits.pages + 1), spare_bytes, key=taken) * PAGE_TOKENS
