"""transformers' cache over the engine's KV pages, so that sequences can share and recycle them.

It lies beside the checkpoint because only filling it shows how much a model keeps.
"""

import inspect
import math
from collections.abc import Iterator
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from halfbyte.kernels.batch import PAGE_TOKENS
from halfbyte.kernels.kv_growth import held_pages, lengthened
from halfbyte.loaders.cache_shape import CacheShape

CACHE_ARGUMENTS = ("cache", "cache_params", "past_key_values")  # its name in a forward pass, the latest first


class PagedCache(Cache):
    """What a model keeps of one sequence. A sliding window is left to the model's mask.

    Whatever grows with the tokens is in pages. A deep copy shares those, and has its own recurrent state.
    Raises ValueError for a kind of layer that stores its keys in a way of its own.
    """

    def __init__(self, config: Any, pages: int, dtype: torch.dtype) -> None:
        layers: list[Any] = list(DynamicCache(config=config).layers)
        layers += [DynamicLayer() for _ in range(len(layers), config.get_text_config().num_hidden_layers)]
        super().__init__(layers=[_paged(layer, _Pages(dtype)) for layer in layers])
        self._most_pages = pages

    def run(self, model: Any, tokens: Tensor, cached_tokens: int, pages: Tensor, outputs: int) -> Tensor:
        """Runs a sequence's next tokens, and gives the logits of at least the last `outputs`."""
        positions = torch.arange(cached_tokens + len(tokens), device=pages.device)
        places = pages[positions // PAGE_TOKENS] * PAGE_TOKENS + positions % PAGE_TOKENS
        capacity = held_pages(int(pages.max()) + 1, self._most_pages) * PAGE_TOKENS
        for layer in self._paged_layers():
            layer.pages.capacity = max(layer.pages.capacity, capacity)
            layer.pages.select(places, cached_tokens)
        arguments = inspect.signature(model.forward).parameters
        name = next((name for name in CACHE_ARGUMENTS if name in arguments), CACHE_ARGUMENTS[-1])
        given: dict[str, Any] = {name: self}
        # Bamba would count from zero in each pass. BERT's relatives have an offset of their own.
        if "position_ids" in arguments and not hasattr(type(model.config), "is_decoder"):
            given["position_ids"] = positions[None, cached_tokens:]
        with torch.no_grad():
            result = model(input_ids=tokens[None], use_cache=True, logits_to_keep=max(1, outputs), **given)
        return result.logits[0]

    def shape(self) -> CacheShape:
        """How much it keeps, which is known once the model has run."""
        stores = [store for layer in self._paged_layers() for store in layer.pages.stores.values()]
        capacity = next((layer.pages.capacity for layer in self._paged_layers()), 1)
        states = self.states("conv_states", "recurrent_states", "compression_tails")
        return CacheShape(
            full_bytes=-(-sum(store.nbytes for store in stores) // capacity),
            state_bytes=sum(state.nbytes for state in states),
        )

    def states(self, *kinds: str) -> Iterator[Tensor]:
        """The tensors outside the pages, by the names of transformers' attributes."""
        for layer in self.layers:
            for held in (getattr(layer, kind, None) for kind in kinds):
                values = held.values() if isinstance(held, dict) else [held]
                yield from (value for value in values if value is not None)

    def _paged_layers(self) -> list["_PagedLayer"]:
        return [layer for layer in self.layers if isinstance(layer, _PagedLayer)]


class _Pages:
    """One layer's pages, and where the sequence that is running lies in them."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.capacity, self._dtype = 0, dtype  # in tokens; the stores follow it as they are written
        self.stores: dict[str, Tensor] = {}
        self.select(torch.empty(0, dtype=torch.int64), 0)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def select(self, places: Tensor, cached_tokens: int) -> None:
        """`places` are those of the sequence's cached tokens, and then of its new ones."""
        self._places, self.cached_tokens = places, cached_tokens
        self.length = cached_tokens  # as transformers counts: with the new tokens, once they are stored
        self.tokens = len(places)

    def write(self, name: str, rows: Tensor, group_size: int = 1) -> None:
        """Stores a row for each group of tokens that the new ones complete. Any further rows are dropped."""
        if name not in self.stores:
            self.stores[name] = rows.new_empty((0, *rows.shape[1:]), dtype=self._dtype)
        count = self.capacity // math.gcd(group_size, PAGE_TOKENS)
        self.stores[name] = lengthened(self.stores[name], count, partial(torch.empty, device=rows.device))
        places = self._group_places(group_size)[self.cached_tokens // group_size :]
        largest = torch.finfo(self._dtype).max
        self.stores[name][places] = rows[: len(places)].clamp(-largest, largest).to(self._dtype)

    def read(self, name: str, group_size: int = 1) -> Tensor:
        """The rows of all the sequence's complete groups."""
        return self.stores[name].index_select(0, self._group_places(group_size)).float()

    def _group_places(self, group_size: int) -> Tensor:
        """A group lies in the page of its last token."""
        return self._places[group_size - 1 :: group_size] // math.gcd(group_size, PAGE_TOKENS)


class _PagedLayer:
    """Goes on top of the class of one of transformers' cache layers, and keeps its tokens in `pages`."""

    is_sliding = False
    pages: _Pages

    def get_seq_length(self) -> int:
        return self.pages.length

    def get_max_length(self) -> int:
        return -1

    def get_mask_sizes(self, *args: Any) -> tuple[int, int]:
        return self.pages.tokens, 0

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        """Takes the new tokens' and gives the whole sequence's, each [1, heads, tokens, head_dim]."""
        pages = self.pages
        pages.write("keys", keys[0].transpose(0, 1))
        pages.write("values", values[0].transpose(0, 1))
        pages.length = pages.tokens
        return tuple(pages.read(name).transpose(0, 1)[None] for name in ("keys", "values"))

    def update_compressed_states(
        self,
        states: Tensor,
        attention_mask: Tensor,
        query_length: int,
        group_size: int = 1,
        name: str = "indexer",
        tail: Tensor | None = None,
        groups: Tensor | None = None,
    ) -> Tensor:
        """Sparse attention's summaries, [1, groups, width]: takes the new ones, and gives all.

        An incomplete last group is never attended to, and reads as zeros. Its tokens are in `tail`.
        """
        pages, store = self.pages, f"compressed {name}"
        if tail is not None:
            vars(self)["compression_tails"][name] = tail.clone()
        pages.write(store, states[0], group_size)
        complete = pages.read(store, group_size)
        incomplete = complete.new_zeros(int(pages.tokens % group_size > 0), *complete.shape[1:])
        return torch.cat([complete, incomplete])[None]


def _paged(layer: Any, pages: _Pages) -> Any:
    if type(layer).__name__ == "DummyLayer":  # the model may still ask it for the sequence's length
        layer = DynamicLayer()
    kind = type(layer)
    if not hasattr(kind, "update"):
        return layer  # it has a recurrent state alone
    if kind.update not in (DynamicLayer.update, DynamicSlidingWindowLayer.update):
        raise ValueError(f"its cache has a {kind.__name__}, which cannot be kept in pages")
    paged_kind: Any = type(kind.__name__, (_PagedLayer, kind), {"_layer_type": None})
    paged = object.__new__(paged_kind)
    vars(paged).update(vars(layer), pages=pages, is_initialized=True)
    return paged
