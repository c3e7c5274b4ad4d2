"""Fits a model's weights, context and KV pages to the memory there is, before any weight is read."""

import logging
from dataclasses import dataclass
from itertools import starmap

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.batch import PAGE_TOKENS, pages_for
from halfbyte.kernels.step_profile import StepProfile
from halfbyte.loaders.checkpoints.checkpoint import Checkpoint, Quantization
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.formats.format import LazyLinear, LinearName
from halfbyte.loaders.spec import ModelShape
from halfbyte.modules.model.head import HEAD_BITS

logger = logging.getLogger(__name__)

DEFAULT_CONTEXT_CAP = 8192
ENGINE_OUTPUTS = 128  # the most rows of logits in a step of the engine: its streams, and scored prompt tokens
BLOCK_INPUTS = 32
GROUP_BYTES = 4  # a scale and a zero-point


def choose_context(spec: ModelShape, requested: int | None, usual_cap: int | None = None) -> int:
    longest = spec.max_position_embeddings
    if requested is None:
        return min(longest, DEFAULT_CONTEXT_CAP, usual_cap or longest)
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
    checkpoint: Checkpoint, rounding: Quantization | None = None, round_head: bool = False
) -> int:
    return checkpoint_footprint(checkpoint, rounding, round_head).total


def checkpoint_footprint(
    checkpoint: Checkpoint, rounding: Quantization | None, round_head: bool
) -> Footprint:
    """The memory that a checkpoint takes once loaded. `rounding` applies to a float model's layers."""
    blocks, sizes = set(checkpoint.block_linears()), {}
    for linear, found in checkpoint.linears.items():
        weights = linear.out_features * linear.in_features
        if rounding and linear in blocks:
            sizes[linear] = matrix_bytes(weights, rounding.bits, rounding.group_size)
        elif round_head and linear == checkpoint.head and found.group_size is None:
            sizes[linear] = matrix_bytes(weights, HEAD_BITS, 128)
        else:
            sizes[linear] = _stored_bytes(linear, found)
    layers = tuple(sum(sizes[linear] for linear in linears) for linears in checkpoint.linears_by_layer())
    return Footprint(
        inputs=checkpoint.plain_bytes() + sum(starmap(_stored_bytes, checkpoint.tables.items())),
        layers=layers,
        head=sum(sizes.values()) - sum(layers),
        shared=sizes[checkpoint.head] if checkpoint.shares_table and not rounding else 0,
    )


def _stored_bytes(linear: LinearName, found: LazyLinear) -> int:
    """A backend widens a table's codes to 4 bits, and holds its scales and offsets as they are."""
    weights = linear.out_features * linear.in_features
    if found.scale_bits is None:
        return matrix_bytes(weights, found.bits, found.group_size)
    return int(weights * (max(found.bits, 4) + found.scale_bits)) // 8


def matrix_bytes(weights: int, bits: int, group_size: int | None) -> int:
    """The memory of a matrix in a backend, which widens 2 and 3 bits to 4 and pads groups to whole blocks."""
    if group_size is None or group_size <= 0:
        return weights * max(bits, 4) // 8
    padded = group_size + -group_size % BLOCK_INPUTS
    return weights // group_size * (padded * max(bits, 4) // 8 + GROUP_BYTES)


def fit_limits(spec: ModelShape, capacity: Capacity, profile: StepProfile, spare_bytes: int) -> Limits:
    """Pages for all of `capacity`, or for what `spare_bytes` holds, but for one context at least."""
    context_size = capacity.context_size
    one_context = pages_for(context_size)
    affordable = spare_bytes // (spec.kv_bytes_per_token * PAGE_TOKENS)
    if affordable < one_context:
        logger.warning(
            "Memory may run out past %d tokens of the %d-token context; lower --ctx-size to be safe",
            affordable * PAGE_TOKENS,
            context_size,
        )
    pages = max(one_context, min(one_context * capacity.sequences, affordable))
    if capacity.max_rows:
        return Limits(capacity.max_rows, context_size, pages)
    return Limits(profile.max_rows, context_size, pages, ENGINE_OUTPUTS)
