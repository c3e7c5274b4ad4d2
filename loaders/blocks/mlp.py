"""The dense feed-forward: down(activation(up(x))), or with a gate, down(activation(gate(x)) * up(x))."""

from dataclasses import dataclass

from halfbyte.kernels.ops import Activation, Buffer, Linear, Norm
from halfbyte.loaders.blocks.block import BaseBlock, BlockWeights, Branch, Shapes


@dataclass(frozen=True, slots=True)
class Mlp(BaseBlock):
    intermediate_size: int
    activation: Activation
    gated: bool = False

    @property
    def expanding_roles(self) -> tuple[str, ...]:
        return ("gate", "up") if self.gated else ("up",)

    def linear_shapes(self, hidden_size: int) -> Shapes:
        expanding = dict.fromkeys(self.expanding_roles, (self.intermediate_size, hidden_size))
        return expanding | {"down": (hidden_size, self.intermediate_size)}

    @property
    def widest_activation(self) -> int:
        return self.intermediate_size

    def branch(self, hidden: Buffer, norm: Norm | None, weights: BlockWeights) -> Branch:
        expand, down = self.linear_ops(hidden, norm, weights)
        return Branch((expand,), (down,))

    def linear_ops(self, hidden: Buffer, norm: Norm | None, weights: BlockWeights) -> tuple[Linear, Linear]:
        expanded = Buffer("expanded", self.intermediate_size)
        parts = tuple(weights.linears[role] for role in self.expanding_roles)
        expand = Linear(hidden, expanded, parts, norm, self.activation, self.gated)
        return expand, Linear(expanded, hidden, (weights.linears["down"],), accumulate=True)
