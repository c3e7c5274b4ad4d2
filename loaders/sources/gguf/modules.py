"""A GGUF's tensors by module: their Hugging Face names, their shapes, and how the converter moved rows."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from halfbyte.loaders.sources.gguf.settings import Sizes

# Given a tensor's number of rows, it gives the stored row for each of Hugging Face's.
RowOrder = Callable[[int, Sizes], np.ndarray]


def from_adjacent_pairs(rows: int, sizes: Sizes) -> np.ndarray:
    """Rows that rotate together are stored side by side, and belong half a head apart."""
    return np.arange(rows).reshape(-1, sizes.pairs, 2).swapaxes(1, 2).flatten()


def from_whole_qkv(rows: int, sizes: Sizes) -> np.ndarray:
    """All queries are stored first, then keys, then values, and each head's three belong together."""
    return np.arange(rows).reshape(3, sizes.heads, -1).swapaxes(0, 1).flatten()


@dataclass(frozen=True, slots=True)
class Module:
    """What a GGUF's NAME.weight and NAME.bias are."""

    name: str  # Hugging Face's
    shape: tuple[str, ...]  # of the weight, as attributes of `Sizes`
    bias: Literal["never", "optional", "always"] = "never"
    linear: bool = False  # it may have a NAME.scale
    row_order: RowOrder | None = None
    transposed: bool = False  # Hugging Face holds its floats as [inputs, outputs]
    optional: bool = False


Modules = Mapping[str, Module]  # by the GGUF's name


def table(name: str, rows: str = "tokens") -> Module:
    return Module(name, (rows, "hidden"))


def head(name: str) -> Module:
    """The output head, which is absent when it is the token embeddings."""
    return Module(name, ("tokens", "hidden"), "optional", linear=True, optional=True)


def rms_norm(name: str, width: str = "hidden") -> Module:
    return Module(name, (width,))


def layer_norm(name: str) -> Module:
    return Module(name, ("hidden",), "always")


def linear(
    name: str,
    outputs: str,
    inputs: str = "hidden",
    *,
    bias: Literal["optional", "always"] = "optional",
    row_order: RowOrder | None = None,
    transposed: bool = False,
) -> Module:
    return Module(name, (outputs, inputs), bias, linear=True, row_order=row_order, transposed=transposed)
