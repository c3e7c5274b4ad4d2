"""A LoRA adapter as the backends take it, and its matrices laid out for one product."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class LowRank(NamedTuple):
    """Adds scale * x @ a.T @ b.T to a projection's result."""

    a: Tensor  # [rank, in_features]
    b: Tensor  # [out_features, rank]
    scale: float


@dataclass(frozen=True, slots=True, eq=False, weakref_slot=True)
class Adapter:
    """A program repacks one when a batch first names it, and keeps that copy as long as this object lives."""

    key: bytes  # differs between adapters, and starts the keys of their cached pages
    updates: Mapping[str, LowRank]  # by a Projection's `site`

    @property
    def nbytes(self) -> int:
        return sum(update.a.nbytes + update.b.nbytes for update in self.updates.values())


class Site(NamedTuple):
    """One of the parts of a product."""

    name: str | None
    outputs: int


class JoinedUpdate(NamedTuple):
    """The updates of a product's parts. A group of columns reads only a window of the ranks: its part's."""

    a: Tensor  # float32 [ranks, in_features], the parts' end to end
    b: Tensor  # float32 [columns, window], scaled
    firsts: Tensor  # int32 [groups], where each one's window starts


def join_updates(
    adapter: Adapter, sites: Sequence[Site], join: Callable[[list[Tensor]], Tensor], group: int
) -> JoinedUpdate | None:
    """None if the adapter changes no part.

    `join` puts the parts' rows in the order of the product's columns, padded with zeros to whole groups.
    """
    updates = [adapter.updates.get(site.name or "") for site in sites]
    if not any(updates):
        return None
    a = torch.cat([update.a.float() for update in updates if update])
    spread, bounds, first = [], [], 0
    for site, update in zip(sites, updates, strict=True):
        rank = len(update.a) if update else 0
        spread.append(torch.zeros(site.outputs, len(a)))
        if update:
            spread[-1][:, first : first + rank] = update.b.float() * update.scale
        # Both count from the far end, so that the zeros of padding widen no window.
        bounds.append(
            torch.tensor([len(a) - first, first + rank] if update else [0, 0]).expand(site.outputs, 2)
        )
        first += rank
    reach, ends = join(bounds).reshape(-1, group, 2).amax(1).T
    window = int((ends - (len(a) - reach)).max())
    firsts = len(a) - reach.clamp(min=window)
    ranks = firsts.repeat_interleave(group)[:, None] + torch.arange(window)
    return JoinedUpdate(a, join(spread).gather(1, ranks), firsts.int())
