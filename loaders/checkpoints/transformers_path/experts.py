"""A mixture's experts as separate linears. transformers holds each layer's in two stacked tensors."""

from typing import Any

import torch
from torch import Tensor, nn

# An expert's linears in files that hold them apart. The last is `down`.
GATED_NAMINGS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
UNGATED_NAMINGS = (("up_proj", "down_proj"),)


def stack_names(module: nn.Module) -> tuple[str, str] | None:
    """The names of its two stacked tensors, if it is a layer's experts and has no other weights."""
    parameters = {name: parameter.ndim for name, parameter in module.named_parameters()}
    first = next((name for name in ("gate_up_proj", "up_proj") if name in parameters), "")
    is_usual = parameters == {first: 3, "down_proj": 3} and getattr(module, "is_concatenated", True)
    has_rule = hasattr(module, "act_fn") or (first == "gate_up_proj" and follows_interface(module))
    return (first, "down_proj") if is_usual and has_rule else None


def follows_interface(module: nn.Module) -> bool:
    """Whether transformers itself may replace its forward pass, which then has no rule but its gating."""
    return hasattr(module, "is_transposed")


class Experts(nn.ModuleList):
    """Stands in for `stacked`, with linears of these names: its own tensors', or one of the namings."""

    def __init__(self, stacked: Any, names: tuple[str, ...]) -> None:
        is_gated = hasattr(stacked, "gate_up_proj")
        down = stacked.down_proj.mT if getattr(stacked, "is_transposed", False) else stacked.down_proj
        count, hidden, inner = down.shape
        first = (hidden, inner * (1 + is_gated) // (len(names) - 1))
        shapes = {**dict.fromkeys(names[:-1], first), names[-1]: (inner, hidden)}
        super().__init__(
            nn.ModuleDict(
                {name: nn.Linear(*shape, bias=False, device="meta") for name, shape in shapes.items()}
            )
            for _ in range(count)
        )

        def gate(values: Tensor) -> Tensor:
            gates, ups = values.chunk(2, dim=-1)
            return stacked.act_fn(gates) * ups

        # As a module, it would count as one more expert.
        self._activate = getattr(stacked, "_apply_gate", gate) if is_gated else stacked.act_fn.forward

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """[rows, hidden], and each row's experts and their weights, [rows, k]."""
        result = torch.zeros_like(hidden_states)
        for index in top_k_index.unique().tolist():
            rows, choices = torch.where(top_k_index == index)
            *expanding, down = self[index].children()
            inner = self._activate(torch.cat([linear(hidden_states[rows]) for linear in expanding], dim=-1))
            result.index_add_(0, rows, down(inner) * top_k_weights[rows, choices, None])
        return result
