"""Which inputs of a layer share a scale."""

import torch
from torch import Tensor

from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.formats.format import LinearName, QuantizeConfig
from halfbyte.loaders.tensors import TensorStore


def find_groups(
    store: TensorStore, linear: LinearName, groups: int, config: QuantizeConfig, scales: str, order: str = ""
) -> tuple[int, Tensor | None]:
    """The group size, and each input's group unless the groups are consecutive runs of that size.

    `scales` and `order` are the format's names for those tensors.
    """
    name, inputs = f"{linear.name}.{order}", linear.in_features
    if name in store:
        index = store.expect(name, inputs, dtypes=[torch.int32, torch.int64]).read()
        if index.min() < 0 or index.max() >= groups:
            raise LoadError(
                f"{store.path}: {name} names a group outside 0 to {groups - 1}; download it again"
            )
        sizes = index.bincount()
        if (used := int(sizes.count_nonzero())) < groups:
            raise LoadError(f"{store.path}: {name} uses {used} of the {groups} groups; download it again")
        size = int(sizes.max())
        in_order = -(-inputs // size) == groups and torch.equal(index.long(), torch.arange(inputs) // size)
        return size, None if in_order else index
    if groups == 1:
        return inputs, None
    if order and order in store.suffixes:
        store.expect(name, inputs, dtypes=[torch.int32])  # raises: one layer has lost its order
    # The last group may be short, so several sizes can give this many groups.
    even_size = -(-inputs // groups)
    for size in (config.group_size or -1, 1 << (even_size - 1).bit_length(), inputs // groups):
        if size > 0 and -(-inputs // size) == groups:
            return size, None
    raise store.mismatch(f"{linear.name}.{scales}", f"a scale for each group of {inputs} inputs")
