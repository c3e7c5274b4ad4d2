"""Grows a tensor of KV pages as they come into use, where memory that is never touched is not free."""

from collections.abc import Callable

import torch
from torch import Tensor

GROWTH_PAGES = 256  # are added at a time, and held from the start


def held_pages(used_pages: int, most_pages: int) -> int:
    """How many pages to hold once so many of the first are in use."""
    return min(most_pages, max(1, -(-used_pages // GROWTH_PAGES)) * GROWTH_PAGES)


def lengthened(cache: Tensor, length: int, empty: Callable[..., Tensor], dim: int = 0) -> Tensor:
    """`cache`, or a copy if it is shorter than `length`. `empty` allocates a shape and a `dtype`."""
    if cache.shape[dim] >= length:
        return cache
    torch.cuda.empty_cache()  # gives the previous layer's old pages back to the card
    longer = empty(*cache.shape[:dim], length, *cache.shape[dim + 1 :], dtype=cache.dtype)
    longer.narrow(dim, 0, cache.shape[dim]).copy_(cache)
    return longer
