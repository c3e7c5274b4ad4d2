"""A matrix that an adapter's file may change, as the sites that it is cut into."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from halfbyte.kernels.adapter import LowRank
from halfbyte.loaders.adapters.sites import block_site
from halfbyte.loaders.blocks import Block, DeltaNet
from halfbyte.loaders.spec import DecoderSpec


class Part(NamedTuple):
    site: str
    rows: Tensor  # the matrix's outputs that are this site's, in the site's order
    columns: Tensor | None = None  # likewise, if its inputs are in another order


@dataclass(frozen=True, slots=True)
class Target:
    outputs: int
    inputs: int
    parts: Sequence[Part]

    @classmethod
    def whole(cls, site: str, outputs: int, inputs: int) -> Self:
        return cls(outputs, inputs, [Part(site, torch.arange(outputs))])

    def cut(self, update: LowRank) -> Iterator[tuple[str, LowRank]]:
        for site, rows, columns in self.parts:
            yield (
                site,
                LowRank(update.a if columns is None else update.a[:, columns], update.b[rows], update.scale),
            )


Targets = Mapping[str, Sequence[Target]]  # by a file's name for a matrix; of several, its shape chooses


@dataclass(frozen=True, slots=True)
class PlacedBlock:
    layer: int
    place: int
    block: Block
    shapes: Mapping[str, tuple[int, int]]  # of its linears, less the routed experts

    def target(self, roles: Sequence[str], turns: int = 1, cycled: bool = False) -> Target:
        """The matrix in which these roles' rows take `turns`. `cycled` is DeltaNet's, in the file."""
        counts = [self.shapes[role][0] for role in roles]
        runs = torch.arange(sum(counts)).view(turns, -1).split([count // turns for count in counts], dim=1)
        parts = [self._part(role, rows.flatten(), cycled) for role, rows in zip(roles, runs, strict=True)]
        return Target(sum(counts), self.shapes[roles[0]][1], parts)

    def _part(self, role: str, rows: Tensor, cycled: bool) -> Part:
        site, block = block_site(self.layer, self.place, role), self.block
        if not isinstance(block, DeltaNet) or block.cycled == cycled or role in ("query", "key"):
            return Part(site, rows)
        # Cycled value heads come one for each key head in turn, and the others together by key head.
        heads = torch.arange(block.value_heads)
        heads = (heads.view(-1, block.key_heads) if cycled else heads.view(block.key_heads, -1)).T.flatten()
        if role == "output":
            return Part(site, rows, torch.arange(self.shapes[role][1]).view(len(heads), -1)[heads].flatten())
        return Part(site, rows.view(len(heads), -1)[heads].flatten())


def placed_blocks(spec: DecoderSpec) -> Iterator[PlacedBlock]:
    for index, layer in enumerate(spec.layers):
        for place, block in enumerate(layer):
            shapes = {**block.linear_shapes(spec.hidden_size), **block.small_shapes(spec.hidden_size)}
            own = {role: shape for role, shape in shapes.items() if not role.startswith("expert_")}
            yield PlacedBlock(index, place, block, own)
