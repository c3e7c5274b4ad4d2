"""Runs a meta model with zeros for weights, to learn what it keeps of a sequence before loading it."""

from typing import Any

import torch
from torch import Tensor, nn

from halfbyte.loaders.cache_shape import CacheShape
from halfbyte.loaders.checkpoints.transformers_path.cache import PagedCache

TOKENS, PAGES = torch.zeros(2, dtype=torch.int64), torch.zeros(1, dtype=torch.int64)


class DryRun:
    """It takes over `model`. `linears` are the modules that halfbyte's kernels would replace."""

    def __init__(self, model: Any, linears: dict[str, int]) -> None:
        for name, outputs in linears.items():
            model.set_submodule(name, _Zeros(outputs))
        for module in model.modules():
            for key, parameter in list(module.named_parameters(recurse=False)):
                zeros = torch.zeros((), dtype=parameter.dtype).expand(parameter.shape)  # takes no memory
                setattr(module, key, nn.Parameter(zeros, requires_grad=False))
            if isinstance(module, nn.Embedding):
                look_up_in(module, module.weight.data)
        self._model, self._cache = model, PagedCache(model.config, 1, torch.float16)
        self._cache.run(model, TOKENS[:1], 0, PAGES, 1)
        self.cache_shape: CacheShape = self._cache.shape()

    def resumes_in_chunks(self) -> bool:
        """Whether several new tokens start from the recurrent state. In Mamba 1 they start from zero."""
        if not (states := list(self._cache.states("recurrent_states"))):
            return True
        for state in states:
            state.fill_(torch.nan)
        self._cache.run(self._model, TOKENS, 1, PAGES, 1)
        return all(state.isnan().any() for state in self._cache.states("recurrent_states"))


def look_up_in(module: nn.Embedding, table: Tensor) -> None:
    """Makes the module take its rows from `table`, of any float type, and give them in 32 bits."""
    own = () if type(module) is nn.Embedding else (type(module),)  # which may scale the result
    module.__class__ = type(type(module).__name__, (*own, _Table), {})
    module.table = table


class _Table(nn.Embedding):
    table: Tensor

    def forward(self, input: Tensor) -> Tensor:
        return self.table[input].float()


class _Zeros(nn.Module):
    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.out_features, self.weight = outputs, torch.empty(0)

    def forward(self, x: Tensor) -> Tensor:
        return x.new_zeros(*x.shape[:-1], self.out_features)
