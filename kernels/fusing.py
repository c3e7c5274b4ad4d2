"""Splits a Linear into runs of parts that can share a matrix and a quantized input. Each is one product."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

from halfbyte.kernels.adapter import Site
from halfbyte.kernels.ops import Activation, Linear, Projection
from halfbyte.kernels.weight import QuantizedWeight, Weight

# Both backends' sources number the activations and the ways to combine in these orders.
ACTIVATIONS = (None, "relu", "gelu", "gelu_tanh", "silu")


class Combine(IntEnum):
    """What a product does to the output buffer."""

    STORE = 0
    ADD = 1
    MULTIPLY = 2


@dataclass(frozen=True, slots=True)
class Run:
    parts: Sequence[Projection]
    activation: Activation | None
    combine: Combine
    first_column: int = 0
    gated: bool = False  # the parts are the gates, and the values that they multiply

    @property
    def outputs(self) -> int:
        return sum(part.weight.shape[0] for part in self.parts) // (2 if self.gated else 1)

    @property
    def sites(self) -> list[Site]:
        return [Site(part.site, part.weight.shape[0]) for part in self.parts]

    def biases(self) -> list[Tensor]:
        """One in float32 for each part, or none if no part has any."""
        if all(part.bias is None for part in self.parts):
            return []
        return [
            torch.zeros(part.weight.shape[0]) if part.bias is None else part.bias.float().cpu()
            for part in self.parts
        ]


def gated_runs(gate: Projection, up: Projection, activation: Activation | None) -> list[Run]:
    """activation(gate) * up, as one run if it can be."""
    if _same_layout(gate.weight, up.weight):
        return [Run([gate, up], activation, Combine.STORE, gated=True)]
    return [Run([gate], activation, Combine.STORE), Run([up], None, Combine.MULTIPLY)]


def runs_of(op: Linear) -> Iterator[Run]:
    if op.gated:
        yield from gated_runs(op.parts[0], op.parts[1], op.activation)
        return
    neighbours = [[op.parts[0]]]
    for part in op.parts[1:]:
        if _same_layout(neighbours[-1][0].weight, part.weight):
            neighbours[-1].append(part)
        else:
            neighbours.append([part])
    column = 0
    for parts in neighbours:
        run = Run(parts, op.activation, Combine.ADD if op.accumulate else Combine.STORE, column)
        yield run
        column += run.outputs


def _same_layout(first: Weight, second: Weight) -> bool:
    if isinstance(first, QuantizedWeight) and isinstance(second, QuantizedWeight):
        return first.layout == second.layout and _same_groups(first, second)
    return isinstance(first, Tensor) and isinstance(second, Tensor)


def _same_groups(first: QuantizedWeight, second: QuantizedWeight) -> bool:
    if first.group_index is None and second.group_index is None and first.group_size == second.group_size:
        return True
    return torch.equal(first.input_groups(), second.input_groups())
