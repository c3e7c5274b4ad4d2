"""Arranges a float model's tensors as transformers has them, where a checkpoint presents them otherwise."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from halfbyte.loaders.blocks import DeltaNet, MixtureOfExperts
from halfbyte.loaders.blocks.experts import expert_roles
from halfbyte.loaders.checkpoints.native import NativeCheckpoint
from halfbyte.loaders.families.family import Stacks

Modules = Iterable[dict[str, Tensor]]  # each module's tensors, by full name

CYCLED = "linear_value_heads_cycled"  # the config's key, which transformers does not know
# The families whose experts transformers can read apart, and the name that it then expects of a gate.
READ_APART = {
    "glm4_moe": "gate_proj",
    "lfm2": "w1",
    "mixtral": "w1",
    "qwen3_5": "gate_proj",
    "qwen3_moe": "gate_proj",
    "qwen3_vl": "gate_proj",
}


@dataclass(frozen=True, slots=True)
class _Place:
    """Where an expert's linear lies in a stack."""

    stack: str
    shape: tuple[int, int, int]  # experts, outputs, inputs
    expert: int
    rows: slice


def with_heads_in_order(model: NativeCheckpoint, modules: Modules) -> Modules:
    """Puts the delta rule's value heads together by key head, if they take turns."""
    orders = dict(_head_orders(model))
    for tensors in modules:
        yield {name: t.index_select(*orders[name]) if name in orders else t for name, t in tensors.items()}


def with_experts_stacked(model: NativeCheckpoint, modules: Modules) -> Modules:
    """Stacks the experts if the source has them so, or if transformers reads them in no other way."""
    places = dict(_expert_places(model))
    missing = Counter(place.stack for place in places.values())
    is_gpt_oss = model.spec.family == "gpt_oss"  # its stacks are [experts, inputs, outputs], and have biases
    weights: dict[str, Tensor] = {}
    biases: dict[str, Tensor] = {}
    for tensors in modules:
        module = next(iter(tensors)).rpartition(".")[0]
        if (place := places.get(module)) is None:
            yield tensors
            continue
        weight, bias, name = tensors[f"{module}.weight"], tensors.get(f"{module}.bias"), place.stack
        if name not in weights:
            count, outputs, inputs = place.shape
            weights[name] = weight.new_empty((count, inputs, outputs) if is_gpt_oss else place.shape)
            biases[name] = weight.new_zeros(count, outputs)
        (weights[name].mT if is_gpt_oss else weights[name])[place.expert, place.rows] = weight
        if bias is not None:
            biases[name][place.expert, place.rows] = bias
        missing[name] -= 1
        if not missing[name]:
            bias = biases.pop(name)
            yield {name: weights.pop(name), **({f"{name}_bias": bias} if is_gpt_oss or bias.any() else {})}


def _prefix(model: NativeCheckpoint, index: int) -> str:
    return f"{model.base}{model.layout.layers}.{index}."


def _head_orders(model: NativeCheckpoint) -> Iterator[tuple[str, tuple[int, Tensor]]]:
    """Each tensor that has to move, with the dimension and the place in it that each entry comes from."""
    for index, layer in enumerate(model.spec.layers):
        block = layer.mixer
        if not (isinstance(block, DeltaNet) and block.cycled):
            continue
        heads = torch.arange(block.value_heads).view(-1, block.key_heads).T.flatten()
        values = torch.arange(block.value_heads * block.value_dim).view(len(heads), -1)[heads].flatten()
        first_value = block.convolved_width - len(values)
        channels = torch.cat([torch.arange(first_value), first_value + values])
        by_role = {"value": values, "gate": values, "write": heads, "forget": heads}
        for matrix in (*model.matrices(index, block), *model.small_matrices(index, block)):
            name, order = model.full_name(matrix.linear.name), torch.arange(matrix.linear.out_features)
            if "output" in matrix.outputs:
                yield f"{name}.weight", (1, values)
                continue
            for role, rows in matrix.rows().items():
                order[rows] = rows[by_role.get(role, slice(None))]
            yield from ((f"{name}.{suffix}", (0, order)) for suffix in ("weight", "bias"))
        for role, name in model.layout.blocks[DeltaNet].tensors.items():
            yield model.full_name(_prefix(model, index) + name), (0, channels if role == "taps" else heads)


def _expert_places(model: NativeCheckpoint) -> Iterator[tuple[str, _Place]]:
    for index, layer in enumerate(model.spec.layers):
        block, prefix = layer.feed_forward, _prefix(model, index)
        if not isinstance(block, MixtureOfExperts) or not (stacks := _stacks(model, prefix)):
            continue
        count, inner, hidden = block.num_experts, block.intermediate_size, model.spec.hidden_size
        turns, halves = (slice(0, None, 2), slice(1, None, 2)), (slice(inner), slice(inner, None))
        first = stacks.gate_up, (count, 2 * inner, hidden)
        parts = [(*first, rows) for rows in (turns if stacks.alternating else halves)]
        parts.append((stacks.down, (count, hidden, inner), slice(None)))
        for expert in range(count):
            for role, (stack, shape, rows) in zip(expert_roles(expert), parts, strict=True):
                module = model.full_name(prefix + model.layout.blocks[MixtureOfExperts].module(role))
                yield module, _Place(model.full_name(prefix + stack), shape, expert, rows)


def _stacks(model: NativeCheckpoint, prefix: str) -> Stacks | None:
    """The stacks to write for the layer at `prefix`, if any."""
    names = model.layout.blocks[MixtureOfExperts]
    if stored := [stacks for stacks in names.stacks if prefix + stacks.gate_up in model.source.tensors]:
        return stored[0]
    is_read_apart = names.linears["expert_gate"].rpartition(".")[2] == READ_APART.get(model.spec.family)
    return None if is_read_apart else names.stacks[0]
