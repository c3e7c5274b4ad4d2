"""Presents experts that a file holds stacked as ordinary linears, each read on its own."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor

from halfbyte.loaders.blocks.experts import EXPERT_PARTS, MixtureOfExperts
from halfbyte.loaders.families.family import BlockNames, Stacks
from halfbyte.loaders.formats import mxfp4
from halfbyte.loaders.formats.format import FLOAT_TYPES
from halfbyte.loaders.tensors import LazyTensor, TensorStore, tensor_at


def unstack(
    store: TensorStore, names: BlockNames, blocks: Mapping[str, MixtureOfExperts], hidden_size: int
) -> TensorStore:
    """The store with each stack replaced by its experts. `blocks` goes by the layers' prefixes."""
    removed, added = set(), {}
    for prefix, block in blocks.items():
        for stacks in names.stacks:
            for name, suffix, parts, transposed in _stacked(store, prefix, stacks, block, hidden_size):
                removed.add(name)
                for part, rows in parts.items():
                    for index, tensor in enumerate(_experts(store[name], rows, transposed)):
                        added[f"{prefix}{names.linears[part].format(index)}.{suffix}"] = tensor
    return store.replacing(removed, added) if removed else store


def _stacked(
    store: TensorStore, prefix: str, stacks: Stacks, block: MixtureOfExperts, hidden_size: int
) -> Iterator[tuple[str, str, Mapping[str, slice], bool]]:
    """For each stack: its name, its suffix in a linear, its parts' rows, and whether it is transposed."""
    (gate, up, down), count, inner = EXPERT_PARTS, block.num_experts, block.intermediate_size
    halves = (
        (slice(0, None, 2), slice(1, None, 2)) if stacks.alternating else (slice(inner), slice(inner, None))
    )
    matrices = {
        prefix + stacks.gate_up: (2 * inner, hidden_size, dict(zip((gate, up), halves, strict=True))),
        prefix + stacks.down: (hidden_size, inner, {down: slice(None)}),
    }
    # At most one of the two matrices is square, so their shapes say which way both lie.
    transposed = any(
        name in store and outputs != inputs and store[name].shape == (count, inputs, outputs)
        for name, (outputs, inputs, _) in matrices.items()
    )
    for name, (outputs, inputs, parts) in matrices.items():
        if name in store:
            shape = (inputs, outputs) if transposed else (outputs, inputs)
            store.expect(name, count, *shape, dtypes=FLOAT_TYPES)
            yield name, "weight", parts, transposed
        elif f"{name}_blocks" in store:
            for suffix, packed in mxfp4.shapes(outputs, inputs).items():
                store.expect(f"{name}_{suffix}", count, *packed, dtypes=[torch.uint8])
                yield f"{name}_{suffix}", f"weight_{suffix}", parts, False
        if f"{name}_bias" in store:
            store.expect(f"{name}_bias", count, outputs, dtypes=FLOAT_TYPES)
            yield f"{name}_bias", "bias", parts, False


def _experts(stack: LazyTensor, rows: slice, transposed: bool) -> Iterator[LazyTensor]:
    """Some rows of each expert's matrix."""

    def select(expert: Tensor) -> Tensor:
        return (expert.T if transposed else expert)[rows]

    whole = torch.empty(stack.shape[1:], dtype=stack.dtype, device="meta")
    part = select(whole)
    start = int(part.storage_offset()) * part.element_size()
    for index in range(stack.shape[0]):
        if stack.location:
            path, offset = stack.location
            yield tensor_at(path, offset + index * whole.nbytes + start, part)
        else:
            yield LazyTensor(stack.dtype, tuple(part.shape), partial(_read_part, stack, index, select))


def _read_part(stack: LazyTensor, index: int, select: Callable[[Tensor], Tensor]) -> Tensor:
    return select(stack.read()[index]).clone(memory_format=torch.contiguous_format)
