"""From a text's final hidden states to its vector or its score. Each text is worked on alone."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from halfbyte.loaders.sources.recipe import PoolingMode

Floats = NDArray[np.float32]

ACTIVATIONS: Mapping[str, Callable[[Floats], Floats]] = {  # by torch's class
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "ReLU": lambda x: np.maximum(x, 0),
}


@dataclass(frozen=True, slots=True, eq=False)
class Dense:
    weight: Floats  # [outputs, inputs]
    bias: Floats
    activation: str

    def __call__(self, x: Floats) -> Floats:
        # Unlike `@`, einsum wakes no BLAS threads, which would spin on the kernels' cores.
        return ACTIVATIONS[self.activation](np.einsum("oi,i->o", self.weight, x) + self.bias)


@dataclass(frozen=True, slots=True)
class Readout:
    hidden_size: int
    pooling: tuple[PoolingMode, ...]  # their results are joined
    linears: tuple[Dense, ...] = ()

    @property
    def width(self) -> int:
        return len(self.linears[-1].weight) if self.linears else self.hidden_size * len(self.pooling)

    def positions(self, tokens: int, skipped: int) -> range:
        """Those of a text whose states it needs, if the first `skipped` are left out of the pooling."""
        pooled = range(min(skipped, tokens - 1), tokens)
        if self.pooling == ("cls",):
            return pooled[:1]
        return pooled[-1:] if self.pooling == ("lasttoken",) else pooled

    def __call__(self, states: Floats, first_position: int) -> Floats:
        vector = np.concatenate([_pool(mode, states, first_position) for mode in self.pooling])
        for linear in self.linears:
            vector = linear(vector)
        return vector


def _pool(mode: PoolingMode, states: Floats, first_position: int) -> Floats:
    match mode:
        case "cls":
            return states[0]
        case "lasttoken":
            return states[-1]
        case "max":
            return states.max(0)
        case "mean":
            return states.mean(0)
        case "mean_sqrt_len_tokens":
            return states.sum(0) / np.float32(len(states) ** 0.5)
        case "weightedmean":
            weights = np.arange(1, len(states) + 1, dtype=np.float32) + first_position
            return np.einsum("t,ti->i", weights / weights.sum(), states)
