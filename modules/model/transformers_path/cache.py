"""transformers' cache over the engine's KV pages, so that sequences can share and recycle them."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicLayer

from halfbyte.kernels.batch import PAGE_TOKENS


class PagedCache(Cache):
    """A cache that shows the model one sequence at a time. A sliding window is left to the model's mask."""

    def __init__(self, layers: int, pages: int, dtype: torch.dtype) -> None:
        self._paged = [_PagedLayer(pages * PAGE_TOKENS, dtype) for _ in range(layers)]
        super().__init__(layers=list(self._paged))

    def select(self, pages: Tensor, cached_tokens: int, new_tokens: int) -> None:
        positions = torch.arange(cached_tokens + new_tokens, device=pages.device)
        slots = pages[positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
        for layer in self._paged:
            layer.slots, layer.length = slots, cached_tokens

    @property
    def bytes_per_token(self) -> int:
        """The size of a token's keys and values, known once the model has run."""
        return sum(store[0].nbytes for layer in self._paged for store in layer.stores)


class _PagedLayer(DynamicLayer):
    def __init__(self, capacity: int, dtype: torch.dtype) -> None:
        super().__init__()
        self._capacity, self._dtype = capacity, dtype
        self.stores: list[Tensor] = []  # keys and values, each [slots, heads, head_dim]
        self.slots = torch.empty(0, dtype=torch.int64)  # of the sequence's cached tokens, then its new ones
        self.length = 0

    def get_seq_length(self) -> int:
        return self.length

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Takes the new tokens' and gives the whole sequence's, each [1, heads, tokens, head_dim]."""
        new = [states[0].transpose(0, 1) for states in (key_states, value_states)]
        if not self.stores:
            self.stores = [one.new_empty((self._capacity, *one.shape[1:]), dtype=self._dtype) for one in new]
            self.is_initialized = True
        largest = torch.finfo(self._dtype).max
        for store, states in zip(self.stores, new, strict=True):
            store[self.slots[self.length :]] = states.clamp(-largest, largest).to(self._dtype)
        self.length = len(self.slots)
        keys, values = (
            store.index_select(0, self.slots).float().transpose(0, 1)[None] for store in self.stores
        )
        return keys, values
