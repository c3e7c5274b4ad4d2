"""What a checkpoint is and what it needs, from its headers and zero-points alone."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from halfbyte.kernels.host import may_have_gpu
from halfbyte.loaders.blocks import MixtureOfExperts
from halfbyte.loaders.checkpoints.checkpoint import Checkpoint
from halfbyte.loaders.checkpoints.encoder import EncoderCheckpoint
from halfbyte.loaders.checkpoints.native import NativeCheckpoint
from halfbyte.loaders.checkpoints.selection import open_checkpoint
from halfbyte.loaders.ggml_types import TypeTotal
from halfbyte.loaders.sources.choice import ANY_WEIGHTS, WeightChoice
from halfbyte.loaders.task import Task
from halfbyte.modules.convert import marlin
from halfbyte.modules.convert.survey import kind_of, survey
from halfbyte.modules.convert.towers import unused_tensors
from halfbyte.modules.model.context import choose_kv_bits
from halfbyte.modules.model.memory import checkpoint_footprint, choose_context, context_bytes, weight_memory


@dataclass(frozen=True, slots=True)
class MarlinVerdict:
    fits: bool
    reasons: list[str]


@dataclass(frozen=True, slots=True)
class ExpertCounts:
    count: int  # routed experts in a layer
    chosen: int  # for each token
    layers: int


@dataclass(frozen=True, slots=True)
class Windows:
    tokens: int
    layers: int


@dataclass(frozen=True, slots=True)
class RecurrentState:
    size_bytes: int  # for one sequence, however long
    layers: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Inspection:
    """What `inspect` reports. The fields are its JSON's keys, so none may be renamed or removed."""

    name: str
    path: str  # the weight file, or the index of its shards
    task: Task
    family: str
    native: bool  # False: it runs through transformers
    format: str
    bits: int
    group_size: int | None
    act_order: bool
    symmetric: bool | None
    mixed: bool  # some layers differ in bits or group size, or are floats
    parameters: int
    size_bytes: int
    context_size: int
    max_context_size: int
    weights_bytes: int
    kv_cache_bytes: int  # for one full context, with its recurrent state
    memory_bytes: int  # the sum of the last two
    marlin: MarlinVerdict
    file_type: str | None  # a GGUF's name for its mix of types
    tensor_types: tuple[TypeTotal, ...]  # a GGUF's, the most bytes first
    # These are None for a model that runs through transformers, and the last three for one that has none.
    layers: int | None = None
    active_parameters: int | None = None  # less the experts that a token does not choose, and the towers
    experts: ExpertCounts | None = None
    windows: Windows | None = None
    state: RecurrentState | None = None


def inspect_model(path: Path, choice: WeightChoice = ANY_WEIGHTS, kv_bits: int = 16) -> Inspection:
    """Describes the model at `path`. The memory is what loading it here with no other flags takes."""
    model = open_checkpoint(path, choice, rounds=False)
    found = model.quantization
    context_size = choose_context(model.spec, None, model.steady_positions)
    round_head = found.group_size is not None and not model.store.keeps_types
    narrow = not may_have_gpu()
    weights_bytes = weight_memory(model, round_head=round_head, narrow=narrow)
    longest = model.spec.max_position_embeddings
    if (task := model.source.task) != "generate":
        longest = min(longest, model.source.recipe().max_tokens or longest)
        context_size = min(context_size, longest)
        footprint = checkpoint_footprint(model, None, round_head=False, narrow=narrow)
        weights_bytes = footprint.inputs + sum(footprint.layers)  # it runs without its head
    kv_bits = choose_kv_bits(model.name, model.spec, kv_bits, task)
    kv_cache_bytes = context_bytes(model.spec.cache, context_size, kv_bits=kv_bits)
    has_tables = found.format in ("gguf", "mxfp4")
    symmetric, mixed, reasons = _of_types(model) if has_tables else _of_zero_points(model)
    inspection = Inspection(
        name=model.name,
        path=str(model.store.path),
        task=task,
        family=model.spec.family,
        native=isinstance(model, NativeCheckpoint | EncoderCheckpoint),
        format=model.format,
        bits=found.bits,
        group_size=found.group_size,
        act_order=found.act_order,
        symmetric=symmetric,
        mixed=mixed,
        parameters=model.parameters(),
        size_bytes=model.store.file_bytes,
        context_size=context_size,
        max_context_size=longest,
        weights_bytes=weights_bytes,
        kv_cache_bytes=kv_cache_bytes,
        memory_bytes=weights_bytes + kv_cache_bytes,
        marlin=MarlinVerdict(not reasons, reasons),
        file_type=found.file_type,
        tensor_types=model.source.tensor_types,
    )
    if isinstance(model, EncoderCheckpoint):
        return replace(
            inspection, layers=model.spec.num_hidden_layers, active_parameters=inspection.parameters
        )
    return _with_blocks(inspection, model) if isinstance(model, NativeCheckpoint) else inspection


def _with_blocks(found: Inspection, model: NativeCheckpoint) -> Inspection:
    spec, cache = model.spec, model.spec.cache
    sparse = [block for block in spec.blocks if isinstance(block, MixtureOfExperts)]
    idle = sum(math.prod(model.store[name].shape) for name in unused_tensors(model))
    for block in sparse:
        idle += (
            (block.num_experts - block.num_experts_per_tok) * 3 * block.intermediate_size * spec.hidden_size
        )
    windowed = sum(block.cache.window > 0 for block in spec.blocks)
    recurrent = sum(block.cache.state_bytes > 0 for block in spec.blocks)
    counts = (ExpertCounts(one.num_experts, one.num_experts_per_tok, len(sparse)) for one in sparse)
    return replace(
        found,
        layers=len(spec.layers),
        active_parameters=found.parameters - idle,
        experts=next(counts, None),
        windows=Windows(cache.window, windowed) if windowed else None,
        state=RecurrentState(cache.state_bytes, recurrent) if recurrent else None,
    )


def _of_zero_points(model: Checkpoint) -> tuple[bool | None, bool, list[str]]:
    """Whether the layers are symmetric, whether they are mixed, and why Marlin cannot hold them."""
    bits, group_size, layers = model.quantization.bits, model.quantization.group_size, survey(model)
    if group_size is None:
        return None, False, marlin.obstacles(layers)
    mixed = not all(layer.bits == bits and layer.has_groups_of(group_size) for layer in layers)
    return all(layer.symmetric for layer in layers), mixed, marlin.obstacles(layers)


def _of_types(model: Checkpoint) -> tuple[None, bool, list[str]]:
    """The same for a quantized GGUF or MXFP4, which have no zero-points to be symmetric."""
    types = {
        model.store[name].ggml_type if name in model.store else "mxfp4"
        for name in (f"{linear.name}.weight" for linear in model.block_linears())
    }
    reason = f"the weights are {kind_of(model)}, and would have to be quantized again"
    return None, len(types) > 1, [reason]
