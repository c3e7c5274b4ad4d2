"""What a checkpoint is and what it needs, from its headers and zero-points alone."""

from dataclasses import dataclass
from pathlib import Path

from halfbyte.loaders.checkpoints.checkpoint import Checkpoint
from halfbyte.loaders.checkpoints.native import NativeCheckpoint
from halfbyte.loaders.checkpoints.selection import open_checkpoint
from halfbyte.loaders.ggml_types import TypeTotal
from halfbyte.loaders.sources.choice import ANY_WEIGHTS, WeightChoice
from halfbyte.modules.convert import marlin
from halfbyte.modules.convert.survey import survey
from halfbyte.modules.model.memory import choose_context, context_bytes, weight_memory


@dataclass(frozen=True, slots=True)
class MarlinVerdict:
    fits: bool
    reasons: list[str]


@dataclass(frozen=True, slots=True, kw_only=True)
class Inspection:
    """What `inspect` reports. The fields are its JSON's keys, so none may be renamed or removed."""

    name: str
    path: str  # the weight file, or the index of its shards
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
    weights_bytes: int
    kv_cache_bytes: int  # for one full context
    memory_bytes: int  # the sum of the last two
    marlin: MarlinVerdict
    file_type: str | None  # a GGUF's name for its mix of types
    tensor_types: tuple[TypeTotal, ...]  # a GGUF's, the most bytes first


def inspect_model(path: Path, choice: WeightChoice = ANY_WEIGHTS) -> Inspection:
    """Describes the model at `path`. The memory is what loading it with no other flags takes."""
    model = open_checkpoint(path, choice, rounds=False)
    found = model.quantization
    context_size = choose_context(model.spec, None, model.steady_positions)
    round_head = found.group_size is not None and not model.store.keeps_types
    weights_bytes = weight_memory(model, round_head=round_head)
    kv_cache_bytes = context_bytes(model.spec.cache, context_size)
    symmetric, mixed, reasons = _of_types(model) if found.format == "gguf" else _of_zero_points(model)
    return Inspection(
        name=model.name,
        path=str(model.store.path),
        family=model.spec.family,
        native=isinstance(model, NativeCheckpoint),
        format=model.format,
        bits=found.bits,
        group_size=found.group_size,
        act_order=found.act_order,
        symmetric=symmetric,
        mixed=mixed,
        parameters=model.parameters(),
        size_bytes=model.store.file_bytes,
        context_size=context_size,
        weights_bytes=weights_bytes,
        kv_cache_bytes=kv_cache_bytes,
        memory_bytes=weights_bytes + kv_cache_bytes,
        marlin=MarlinVerdict(not reasons, reasons),
        file_type=found.file_type,
        tensor_types=model.source.tensor_types,
    )


def _of_zero_points(model: Checkpoint) -> tuple[bool | None, bool, list[str]]:
    """Whether the layers are symmetric, whether they are mixed, and why Marlin cannot hold them."""
    bits, group_size, layers = model.quantization.bits, model.quantization.group_size, survey(model)
    if group_size is None:
        return None, False, marlin.obstacles(layers)
    mixed = not all(layer.bits == bits and layer.has_groups_of(group_size) for layer in layers)
    return all(layer.symmetric for layer in layers), mixed, marlin.obstacles(layers)


def _of_types(model: Checkpoint) -> tuple[None, bool, list[str]]:
    """The same for a quantized GGUF, which has no zero-points to be symmetric."""
    types = {model.store[f"{linear.name}.weight"].ggml_type for linear in model.block_linears()}
    reason = f"the weights are {model.quantization}, and would have to be quantized again"
    return None, len(types) > 1, [reason]
