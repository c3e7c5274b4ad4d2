"""Whether Marlin can hold a model, and its tensors and config if it can."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from halfbyte.kernels.weight import QuantizedWeight
from halfbyte.loaders.checkpoints.checkpoint import Checkpoint
from halfbyte.loaders.formats import marlin
from halfbyte.modules.convert.output import ConvertError
from halfbyte.modules.convert.survey import LinearFacts, usual_group_size


def obstacles(layers: list[LinearFacts]) -> list[str]:
    """Every reason that Marlin cannot hold these layers, each with the layers that it applies to."""
    group_size = usual_group_size(layers)
    found: dict[str, list[str]] = defaultdict(list)
    for layer in layers:
        for reason in _reasons(layer, group_size):
            found[reason].append(layer.linear.name)
    return [
        f"{reason} ({names[0]}{f' and {len(names) - 1} more' * (len(names) > 1)})"
        for reason, names in found.items()
    ]


def planned_obstacles(model: Checkpoint, *, bits: int, group_size: int, symmetric: bool = True) -> list[str]:
    """The obstacles that there would be if the model's blocks were quantized with these settings."""
    return obstacles(
        [
            LinearFacts(
                linear, bits, -1 if group_size >= linear.in_features else group_size, symmetric=symmetric
            )
            for linear in model.block_linears()
        ]
    )


def _reasons(layer: LinearFacts, model_group_size: int) -> Iterator[str]:
    inputs, outputs = layer.linear.in_features, layer.linear.out_features
    if layer.group_size is None:
        yield "the weights are not quantized"
    elif layer.bits != marlin.BITS:
        yield f"the weights have {layer.bits} bits, not {marlin.BITS}"
    if layer.group_size not in (None, -1, marlin.GROUP_SIZE):
        yield f"the group size is {layer.group_size}, not {marlin.GROUP_SIZE} or -1"
    elif (
        layer.group_size
        and model_group_size == marlin.GROUP_SIZE
        and not layer.has_groups_of(model_group_size)
    ):
        yield f"some layers are per-channel, while others have group size {marlin.GROUP_SIZE}"
    if not layer.symmetric:
        yield "the zero-points are asymmetric, not symmetric"
    if layer.act_order:
        yield "act-order (desc_act) shuffles the groups"
    if inputs % marlin.INPUT_MULTIPLE:
        yield f"a width of {inputs} inputs is not a multiple of {marlin.INPUT_MULTIPLE}"
    if outputs % marlin.OUTPUT_MULTIPLE:
        yield f"a width of {outputs} outputs is not a multiple of {marlin.OUTPUT_MULTIPLE}"


def refuse(model: Checkpoint, reasons: list[str]) -> None:
    """Raises an error that lists the obstacles, if there are any."""
    if not reasons:
        return
    if planned_obstacles(model, bits=marlin.BITS, group_size=marlin.GROUP_SIZE):
        advice = "Marlin cannot hold these widths at all; the model runs as it is, and as GPTQ"
    else:
        advice = "The model runs as it is. For Marlin, run `quantize --format marlin` on the unquantized one"
    listing = "".join(f"\n  - {reason}" for reason in reasons)
    raise ConvertError(f"Marlin cannot hold {model.name}:{listing}\n{advice}.")


def settings(layers: list[LinearFacts]) -> dict[str, Any]:
    """The quantization config: as Marlin's own converter writes it, with the keys that GPTQ's readers use."""
    return {
        "quant_method": "marlin",
        "checkpoint_format": "marlin",
        "is_marlin_format": True,
        "bits": marlin.BITS,
        "group_size": usual_group_size(layers),
        "sym": True,
        "desc_act": False,
    }


def tensors(weight: QuantizedWeight) -> dict[str, Tensor]:
    return {"B": marlin.pack_codes(weight.codes), "s": marlin.swap_scales(weight.scales)}
