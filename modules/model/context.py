"""Fits the context to the memory that the weights leave, and says why if it is less than the model's own."""

import logging
import mmap
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from halfbyte.kernels.backend import Limits, PageMemory
from halfbyte.kernels.batch import PAGE_TOKENS, pages_for
from halfbyte.kernels.gpu_memory import unclaimed_bytes
from halfbyte.kernels.host import GIB
from halfbyte.kernels.kv_growth import GROWTH_PAGES
from halfbyte.kernels.step_profile import StepProfile
from halfbyte.loaders.blocks import SelfAttention
from halfbyte.loaders.cache_shape import CacheShape
from halfbyte.loaders.spec import DecoderSpec, ModelShape
from halfbyte.loaders.task import Task
from halfbyte.modules.model.cache_size import cache_bytes, page_bytes, window_pages_for
from halfbyte.modules.model.memory import (
    Capacity,
    choose_context,
    context_bytes,
    fit_limits_across,
    least_limits,
    most_limits,
)

logger = logging.getLogger(__name__)

MOST_POSITIONS = 1 << 24  # past this, float32 angles no longer tell positions apart
CONTEXT_STEP = 1024  # a context that is cut is a multiple of this
# Left to other models and programs. On a GPU each further model brings a CUDA context and a workspace.
CPU_RESERVE_BYTES, GPU_RESERVE_BYTES = 2 * GIB, 4 * GIB
TABLE_POSITION_BYTES = 32  # a step's tables of pages
USUAL_HEADS, FEW_LAYERS = 32, 8  # for a model whose config is left to transformers


@dataclass(frozen=True, slots=True)
class Memory:
    """A GPU's memory or a machine's, with the part of a model's cache that lies in it."""

    cache: CacheShape
    free_bytes: int  # once the weights are there
    weight_bytes: int = 0
    on_gpu: bool = False
    allowed_bytes: int | None = None  # what a flag leaves for the cache
    is_plain_torch: bool = False  # its attention holds all of a step's scores at once
    device: torch.device | None = None  # if this process can see how much of it is free


def plan_capacity(
    spec: ModelShape,
    requested: int | None,
    steady_positions: int | None,
    max_rows: int | None,
    sequences: int,
    kv_bits: int = 16,
) -> Capacity:
    """Room for the context that was asked for, or for the usual one with leave to grow to the model's own."""
    own = own_context(spec, steady_positions) if requested is None else None
    return Capacity(choose_context(spec, requested, steady_positions), max_rows, sequences, own, kv_bits)


def choose_kv_bits(name: str, spec: ModelShape, requested: int, task: Task = "generate") -> int:
    """The bits of a model's KV cache. It warns if they cannot be those asked for, which any model may be."""
    if requested == 16 or (task == "generate" and isinstance(spec, DecoderSpec)):
        return requested
    reason = "runs through transformers" if task == "generate" else f"is a model to {task} with"
    logger.warning("--kv-bits %d has no effect: %s %s", requested, name, reason)
    return 16


def own_context(spec: ModelShape, steady_positions: int | None) -> int:
    """The default context, given enough memory."""
    return min(spec.max_position_embeddings, steady_positions or MOST_POSITIONS, MOST_POSITIONS)


def fit_context(
    spec: ModelShape, capacity: Capacity, profile: StepProfile, memories: Sequence[Memory]
) -> Limits:
    """The limits for a model whose layers have been placed, with the longest context that it may have.

    Windows and slots are sized as for the usual context, and pages get the rest.
    """
    cache = spec.cache
    memories = [_within_address_space(memory) for memory in memories]
    own = capacity.own_context
    if own is not None:
        capacity = replace(capacity, context_size=_first_context(cache, capacity, own, profile, memories))
    alone = most_limits(cache, least_limits(cache, capacity, profile), 1)
    usable = [(memory.cache, _usable_bytes(memory, alone, own)) for memory in memories]
    limits = fit_limits_across(cache, capacity, profile, usable)
    if own is not None and own > limits.max_positions:
        limits = _lengthen(spec, limits, own, capacity.sequences, memories, [size for _, size in usable])
    return replace(
        limits,
        promised_pages=pages_for(limits.max_positions if own is None else min(own, CONTEXT_STEP)),
        memories=tuple(_watched(spec, limits, each, each.device) for each in memories if each.device),
    )


def explain_cut(spec: ModelShape, capacity: Capacity, limits: Limits, caps: Sequence[str] = ()) -> str:
    """Why a default context is shorter than the model's own, and the way out. It is empty if it is not.

    `caps` are the flags that were given to limit the model's memory.
    """
    longest, context_size = spec.max_position_embeddings, limits.max_positions
    if capacity.own_context is None or context_size >= min(longest, MOST_POSITIONS):
        return ""
    cut = f"The context is {context_size:,} tokens, not the model's {longest:,}"
    if context_size == capacity.own_context:
        return f"{cut}: a longer one changes its replies to short prompts too. To have more, raise --ctx-size"

    def gib(tokens: int, kv_bits: int = limits.kv_bits) -> str:
        return f"{context_bytes(spec.cache, tokens, kv_bits=kv_bits) / GIB:.2f}"

    if caps:
        way_out = f"raise {' or '.join(caps)}, if that much is free"
    elif not any(memory.on_gpu for memory in limits.memories):
        way_out = "close other programs and load it again, or raise --ctx-size at the risk of running out"
    else:
        way_out = "raise --ctx-size, which leaves other models less room and may move layers off the GPU"
    sizes = f"its KV cache would take {gib(longest)} GiB, and there is room for {gib(context_size)}"
    if gib(longest, 8) != gib(longest):
        sizes += f". With --kv-bits 8 it would take {gib(longest, 8)}"
    return f"{cut}: {sizes}. To have more, {way_out}"


def _first_context(
    cache: CacheShape, capacity: Capacity, own: int, profile: StepProfile, memories: Sequence[Memory]
) -> int:
    """The usual context, or less if that does not fit, or more if only then a window gives pages back."""

    def overflows(tokens: int) -> bool:
        least = least_limits(cache, replace(capacity, context_size=tokens), profile)
        return any(cache_bytes(each.cache, least) > max(0, _spare_bytes(each)) for each in memories)

    usual = capacity.context_size
    if overflows(usual):
        fitting = bisect_left(range(CONTEXT_STEP, usual, CONTEXT_STEP), True, key=overflows)
        return min(usual, max(1, fitting) * CONTEXT_STEP)
    past_window = (window_pages_for(cache.window, capacity.max_rows or profile.max_rows) + 1) * PAGE_TOKENS
    return past_window if usual < past_window <= own and not overflows(past_window) else usual


def _lengthen(
    spec: ModelShape, limits: Limits, own: int, sequences: int, memories: Sequence[Memory], usable: list[int]
) -> Limits:
    """With as much of the model's own context as each memory's usable bytes hold, and the pages for it."""

    def overflows(tokens: int, pages: int) -> bool:
        return any(
            cache_bytes(memory.cache, replace(limits, pages=pages))
            + (tokens - limits.max_positions) * _position_bytes(spec, limits, memory)
            > size
            for memory, size in zip(memories, usable, strict=True)
        )

    first = limits.max_positions
    longer = [first, *range(first - first % CONTEXT_STEP + CONTEXT_STEP, own, CONTEXT_STEP), own]
    fitting = bisect_left(longer, True, key=lambda tokens: overflows(tokens, pages_for(tokens)))
    context_size = longer[max(0, fitting - 1)]
    least = pages_for(context_size)
    further = range(least + 1, sequences * least + 1)
    pages = least + bisect_right(further, False, key=lambda pages: overflows(context_size, pages))
    return replace(limits, max_positions=context_size, pages=pages)


def _watched(spec: ModelShape, limits: Limits, memory: Memory, device: torch.device) -> PageMemory:
    page, free_bytes = page_bytes(memory.cache, limits), partial(unclaimed_bytes, device)
    if not memory.on_gpu and not memory.is_plain_torch:
        return PageMemory(page, free_bytes)
    layer = page // FEW_LAYERS
    if isinstance(spec, DecoderSpec):
        layer = min(page, max(page_bytes(each.mixer.cache, limits) for each in spec.layers))
    return PageMemory(page, free_bytes, memory.on_gpu, GROWTH_PAGES if memory.on_gpu else 1, layer)


def _position_bytes(spec: ModelShape, limits: Limits, memory: Memory) -> int:
    """What each position of the context takes beside its keys and values."""
    heads, pairs = USUAL_HEADS, 0
    if isinstance(spec, DecoderSpec):
        mixers = [layer.mixer for layer in spec.layers if isinstance(layer.mixer, SelfAttention)]
        heads = max((mixer.num_attention_heads for mixer in mixers), default=0)
        pairs = sum(len(rotary.frequencies) for rotary in {mixer.rotary for mixer in mixers} if rotary)
    # A step's float32 scores, before and after the softmax.
    score_bytes = 8 * heads * limits.max_rows if memory.is_plain_torch and memory.cache.full_bytes else 0
    return TABLE_POSITION_BYTES + 8 * pairs + score_bytes


def _spare_bytes(memory: Memory) -> int:
    return memory.free_bytes if memory.allowed_bytes is None else min(memory.free_bytes, memory.allowed_bytes)


def _usable_bytes(memory: Memory, alone: Limits, own: int | None) -> int:
    """What the cache may take. The reserve is at most half, and gives way to the needs of one sequence.

    A context that was asked for leaves none, nor does one that is the model's own already.
    """
    if own is None or own <= alone.max_positions:
        return _spare_bytes(memory)
    reserve = min(GPU_RESERVE_BYTES if memory.on_gpu else CPU_RESERVE_BYTES, memory.free_bytes // 2)
    return min(_spare_bytes(memory), max(memory.free_bytes - reserve, cache_bytes(memory.cache, alone)))


def _within_address_space(memory: Memory) -> Memory:
    """Pages that are never used still count against `ulimit -v`, and where the system does not overcommit."""
    if memory.on_gpu or _can_map(memory.weight_bytes + memory.free_bytes):
        return memory
    sizes = range(0, memory.free_bytes, 1 << 20)
    mappable = bisect_left(sizes, True, key=lambda size: not _can_map(memory.weight_bytes + size))
    return replace(memory, free_bytes=(mappable << 20) // 2)  # threads' stacks and heaps need some too


def _can_map(size: int) -> bool:
    try:
        mmap.mmap(-1, max(1, size), flags=mmap.MAP_PRIVATE).close()
    except OSError:
        return False
    return True
