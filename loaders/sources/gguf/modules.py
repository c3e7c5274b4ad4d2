"""A GGUF's tensors by module: their Hugging Face names, their shapes, and what the converter did to them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

# It gives the stored position for each of Hugging Face's. It is called only once a tensor has that size.
Order = Callable[[], np.ndarray]
# What the converter made of the values: the transpose of floats, 1 + w, or -exp(w).
Change = Literal["transposed", "plus_one", "negative_exp"]


@dataclass(frozen=True, slots=True)
class Module:
    """What a GGUF's NAME.weight, NAME.bias and NAME.scale are."""

    name: str  # Hugging Face's, with {} for an expert's number; empty if the model has no use for it
    shape: tuple[int, ...]  # of the weight, or of one expert's
    kind: Literal["linear", "table", "floats"] = "floats"  # a linear may have a scale
    bias: Literal["never", "optional", "always"] = "never"
    experts: int = 0  # how many are stacked in each tensor
    row_order: Order | None = None
    column_order: Order | None = None  # of equal runs of columns, each of whole blocks
    change: Change | None = None
    optional: bool = False
    single: bool = False  # one tensor, and both names are its whole name


Modules = Mapping[str, Module]  # by the GGUF's name


@dataclass(frozen=True, slots=True)
class Fusion:
    """A tensor that holds several modules' rows: each of `runs` in order, and all of that `turns` times."""

    runs: tuple[tuple[str, int], ...]  # a module's name, and a number of rows
    turns: int = 1

    @property
    def rows(self) -> int:
        return self.turns * sum(count for _, count in self.runs)

    def rows_of(self, part: str) -> np.ndarray:
        """Where a module's rows lie: its first run of every turn, then its second."""
        ends = np.cumsum([count for _, count in self.runs])
        runs = np.split(np.arange(self.rows).reshape(self.turns, -1), ends[:-1], axis=1)
        return np.hstack(
            [run.ravel() for run, (name, _) in zip(runs, self.runs, strict=True) if name == part]
        )


def table(name: str, rows: int, width: int) -> Module:
    return Module(name, (rows, width), "table")


def head(name: str, tokens: int, width: int) -> Module:
    """The output head, which is absent when it is the token embeddings."""
    return Module(name, (tokens, width), "linear", "optional", optional=True)


def rms_norm(name: str, width: int) -> Module:
    return Module(name, (width,))


def layer_norm(name: str, width: int) -> Module:
    return Module(name, (width,), bias="always")


def linear(name: str, outputs: int, inputs: int, bias: Literal["optional", "always"] = "optional") -> Module:
    return Module(name, (outputs, inputs), "linear", bias)


def vector(name: str, length: int) -> Module:
    """A tensor that is no module's weight."""
    return Module(name, (length,), single=True)


def convolution(name: str, channels: int, taps: int) -> Module:
    return Module(name, (channels, 1, taps))


def unused(module: Module) -> Module:
    """A module that a file may have, and that the model never runs."""
    return replace(module, name="", optional=True)


def with_ones_added(modules: Modules) -> dict[str, Module]:
    """The same, for a family whose norms multiply by 1 + w, of which a file holds the sum."""
    return {
        role: replace(module, change="plus_one") if role.endswith("_norm") else module
        for role, module in modules.items()
    }
