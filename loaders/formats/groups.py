"""Which inputs of a layer share a scale."""

from functools import lru_cache

import numpy as np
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
        try:
            size, in_order = _group_size(index.long().numpy().tobytes(), groups)
        except ValueError as error:
            raise LoadError(f"{store.path}: {name} {error}; download it again") from None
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


@lru_cache(maxsize=16)  # thousands of experts may have the same index
def _group_size(data: bytes, groups: int) -> tuple[int, bool]:
    """The largest group of an int64 index, and whether its groups are consecutive runs of that size."""
    index = np.frombuffer(data, np.int64)
    if index.min() < 0 or index.max() >= groups:
        raise ValueError(f"names a group outside 0 to {groups - 1}")
    sizes = np.bincount(index)
    if (used := np.count_nonzero(sizes)) < groups:
        raise ValueError(f"uses {used} of the {groups} groups")
    size = int(sizes.max())
    return size, np.array_equal(index, np.arange(len(index)) // size)
