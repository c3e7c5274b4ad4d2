"""What a checkpoint is and what it needs, from its headers and zero-points alone."""

from dataclasses import dataclass
from pathlib import Path

from halfbyte.loaders.checkpoints.native import NativeCheckpoint
from halfbyte.loaders.checkpoints.selection import open_checkpoint
from halfbyte.loaders.sources.choice import ANY_WEIGHTS, WeightChoice
from halfbyte.modules.convert import marlin
from halfbyte.modules.convert.survey import survey
from halfbyte.modules.model.memory import choose_context, weight_memory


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


def inspect_model(path: Path, choice: WeightChoice = ANY_WEIGHTS) -> Inspection:
    """Describes the model at `path`. The memory is what loading it with no other flags takes."""
    model = open_checkpoint(path, choice, rounds=False)
    found, layers = model.quantization, survey(model)
    context_size = choose_context(model.spec, None, model.steady_positions)
    weights_bytes = weight_memory(model, round_head=found.group_size is not None)
    kv_cache_bytes = context_size * model.spec.kv_bytes_per_token
    reasons = marlin.obstacles(layers)
    return Inspection(
        name=model.name,
        path=str(model.store.path),
        family=model.spec.family,
        native=isinstance(model, NativeCheckpoint),
        format=model.format,
        bits=found.bits,
        group_size=found.group_size,
        act_order=found.act_order,
        symmetric=None if found.group_size is None else all(layer.symmetric for layer in layers),
        mixed=found.group_size is not None
        and not all(layer.bits == found.bits and layer.has_groups_of(found.group_size) for layer in layers),
        parameters=model.parameters(),
        size_bytes=model.store.file_bytes,
        context_size=context_size,
        weights_bytes=weights_bytes,
        kv_cache_bytes=kv_cache_bytes,
        memory_bytes=weights_bytes + kv_cache_bytes,
        marlin=MarlinVerdict(not reasons, reasons),
    )
