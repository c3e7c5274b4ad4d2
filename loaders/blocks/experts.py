"""The sparse feed-forward: a router chooses a few experts for each token, perhaps beside a dense MLP."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from halfbyte.kernels.ops import (
    Activation,
    Buffer,
    Expert,
    Experts,
    Linear,
    Multiply,
    Norm,
    Normalize,
    Op,
    Routing,
)
from halfbyte.loaders.blocks.block import BaseBlock, BlockWeights, Branch, Shapes, TensorShapes
from halfbyte.loaders.blocks.mlp import Mlp

EXPERT_PARTS = ("expert_gate", "expert_up", "expert_down")


def expert_roles(index: int) -> tuple[str, ...]:
    """The roles of one expert's gate, up and down, such as `expert_gate.3`."""
    return tuple(f"{part}.{index}" for part in EXPERT_PARTS)


@dataclass(frozen=True, slots=True, kw_only=True)
class MixtureOfExperts(BaseBlock):
    """`Routing` and `Experts` say what the settings of the same names mean."""

    num_experts: int
    num_experts_per_tok: int
    intermediate_size: int  # of one expert
    activation: Activation = "silu"
    limit: float | None = None
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True
    scale: float = 1.0
    choice_bias: bool = False  # a learned bias on the scores, for choosing alone
    groups: int = 1
    chosen_groups: int = 1
    shared: Mlp | None = None  # every token passes it too; its linears keep their roles
    shared_gate: bool = False  # its result is multiplied by the sigmoid of a projection to one value
    # Gemma 4: the router, the experts and `shared` each norm their own input, the last two their results
    # as well, and each expert has a scale.
    separate_norms: bool = False

    def linear_shapes(self, hidden_size: int) -> Shapes:
        shapes = dict(self.shared.linear_shapes(hidden_size)) if self.shared else {}
        inward, outward = (self.intermediate_size, hidden_size), (hidden_size, self.intermediate_size)
        for index in range(self.num_experts):
            shapes.update(zip(expert_roles(index), (inward, inward, outward), strict=True))
        return shapes

    def small_shapes(self, hidden_size: int) -> Shapes:
        gate = {"shared_gate": (1, hidden_size)} if self.shared_gate else {}
        return {"router": (self.num_experts, hidden_size), **gate}

    def norm_widths(self, hidden_size: int) -> Mapping[str, int]:
        roles = ("experts_input", "experts_output", "shared_output") if self.separate_norms else ()
        return dict.fromkeys(roles, hidden_size)

    def tensor_shapes(self, hidden_size: int) -> TensorShapes:
        shapes = {"choice_bias": (self.num_experts,)} if self.choice_bias else {}
        if self.separate_norms:
            shapes |= {"router_scale": (hidden_size,), "expert_scales": (self.num_experts,)}
        return shapes

    @property
    def widest_activation(self) -> int:
        shared = self.shared.intermediate_size if self.shared else 0
        return max(self.num_experts, self.num_experts_per_tok * self.intermediate_size, shared)

    def branch(self, hidden: Buffer, norm: Norm | None, weights: BlockWeights) -> Branch:
        route = Linear(hidden, Buffer("router", self.num_experts), (weights.small_linears["router"],), norm)
        experts = self._experts(route, weights)
        if self.shared is None:
            return Branch((route,), (experts,))
        expand, down = self.shared.linear_ops(hidden, norm, weights)
        if self.separate_norms:
            return _with_separate_norms(route, experts, expand, down, weights)
        ops: tuple[Op, ...] = route, expand
        if self.shared_gate:
            # The gate goes before `down`, which has no bias in the families that have one.
            gate = Linear(hidden, Buffer("shared_gate", 1), (weights.small_linears["shared_gate"],), norm)
            ops += gate, Multiply(expand.out, gate.out, sigmoid=True)
        return Branch(ops, (experts, down))

    def _experts(self, route: Linear, weights: BlockWeights) -> Experts:
        roles = map(expert_roles, range(self.num_experts))
        experts = tuple(Expert(*(weights.linears[role] for role in own)) for own in roles)
        routing = Routing(
            self.num_experts_per_tok,
            self.scoring,
            self.normalize,
            self.scale,
            weights.tensors.get("choice_bias"),
            self.groups,
            self.chosen_groups,
            weights.tensors.get("expert_scales"),
        )
        hidden = route.x
        return Experts(
            hidden,
            route.out,
            hidden,
            experts,
            routing,
            route.norm,
            self.activation,
            self.limit,
            accumulate=True,
        )


def _with_separate_norms(
    route: Linear, experts: Experts, expand: Linear, down: Linear, weights: BlockWeights
) -> Branch:
    hidden, norms = route.x, weights.norms
    routed, shared = Buffer("routed", hidden.width), Buffer("shared", hidden.width)
    router_norm = replace(norms["experts_input"], weight=weights.tensors["router_scale"] * hidden.width**-0.5)
    ops = (
        expand,
        replace(down, out=shared, accumulate=False),
        replace(route, norm=router_norm),
        replace(experts, out=routed, norm=norms["experts_input"], accumulate=False),
    )
    adds = (
        Normalize(shared, hidden, norms["shared_output"], accumulate=True),
        Normalize(routed, hidden, norms["experts_output"], accumulate=True),
    )
    return Branch(ops, adds)
