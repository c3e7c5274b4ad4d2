"""A mixture's experts as separate linears, as files hold them. transformers fuses them into two tensors."""

from typing import Any

import torch
from torch import Tensor, nn

NAMINGS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))


def is_plain_mixture(module: nn.Module) -> bool:
    """Whether each expert is down(activation(gate) * up), with no bias and no rule of its own."""
    parameters = {name: parameter.ndim for name, parameter in module.named_parameters()}
    gating = getattr(getattr(module, "_apply_gate", None), "__name__", "_default_apply_gate")
    is_usual = gating == "_default_apply_gate" and not getattr(module, "is_transposed", False)
    return parameters == {"gate_up_proj": 3, "down_proj": 3} and hasattr(module, "act_fn") and is_usual


class Experts(nn.ModuleList):
    def __init__(self, fused: Any, names: tuple[str, str, str]) -> None:
        count, hidden, inner = fused.down_proj.shape
        shapes = dict(zip(names, [(hidden, inner), (hidden, inner), (inner, hidden)], strict=True))
        super().__init__(
            nn.ModuleDict(
                {name: nn.Linear(*shape, bias=False, device="meta") for name, shape in shapes.items()}
            )
            for _ in range(count)
        )
        self._activate = fused.act_fn.forward  # as a module, it would count as one more expert

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """[rows, hidden], and each row's experts and their weights, [rows, k]."""
        result = torch.zeros_like(hidden_states)
        for index in top_k_index.unique().tolist():
            rows, choices = torch.where(top_k_index == index)
            gate, up, down = self[index].children()
            x = hidden_states[rows]
            result.index_add_(
                0, rows, down(self._activate(gate(x)) * up(x)) * top_k_weights[rows, choices, None]
            )
        return result
