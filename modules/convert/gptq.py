"""The tensors and config of a standard GPTQ folder."""

import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from halfbyte.kernels.packing import pack_bits
from halfbyte.kernels.weight import QuantizedWeight
from halfbyte.loaders.checkpoints.checkpoint import Checkpoint, usual
from halfbyte.loaders.checkpoints.native import NativeCheckpoint
from halfbyte.modules.convert.survey import LinearFacts, usual_group_size
from halfbyte.modules.convert.towers import unused_prefixes, unused_tensors


def settings(layers: list[LinearFacts], model: Checkpoint) -> dict[str, Any]:
    """The quantization config.

    It says v1, which more programs read, unless a zero-point is 0: v1's readers disagree about those.
    """
    quantized = [layer for layer in layers if layer.group_size is not None]
    bits, group_size = usual([layer.bits for layer in quantized]), usual_group_size(quantized)
    exceptions: dict[str, dict[str, int]] = {}
    for layer in layers:
        pattern = f"{re.escape(model.full_name(layer.linear.name))}$"
        if layer.group_size is None:
            exceptions[f"-:{pattern}"] = {}
        elif layer.bits != bits or not layer.has_groups_of(group_size):
            exceptions[f"+:{pattern}"] = {"bits": layer.bits, "group_size": layer.group_size}
    exceptions |= {f"-:{pattern}": {} for pattern in _other_floats(model)}
    return {
        "quant_method": "gptq",
        "checkpoint_format": "gptq_v2" if any(layer.has_zero_point_0 for layer in layers) else "gptq",
        "bits": bits,
        "group_size": group_size,
        "sym": all(layer.symmetric for layer in layers),
        "desc_act": any(layer.act_order for layer in layers),
        **({"dynamic": exceptions} if exceptions else {}),
    }


def _other_floats(model: Checkpoint) -> Iterator[str]:
    """Patterns for the float linears that other programs might take for quantized: routers and towers."""
    if isinstance(model, NativeCheckpoint):
        for layer in model.small_linears_by_layer():
            floats = (linear for linear in layer if model.linears[linear].group_size is None)
            yield from (f"{re.escape(model.full_name(linear.name))}$" for linear in floats)
        if names := model.layout.layer_inputs:
            yield f"{re.escape(model.full_name(model.base + names.projection))}$"
    unused = unused_tensors(model)
    for prefix in unused_prefixes(model):
        own = [name for name in unused if name.startswith(prefix)]
        if own and not any(name.endswith(".qweight") for name in own):
            yield re.escape(model.full_name(prefix))


def tensors(weight: QuantizedWeight, checkpoint_format: str) -> dict[str, Tensor]:
    fields = weight.zero_points if checkpoint_format == "gptq_v2" else weight.zero_points - 1
    return {
        "qweight": weight.codes,
        "qzeros": pack_bits(fields.T, weight.bits).T,
        "scales": weight.scales,
        "g_idx": weight.input_groups().int(),
    }
