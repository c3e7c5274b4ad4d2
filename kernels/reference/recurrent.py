"""The arithmetic of the ops with a recurrent state, a token at a time.

Leading dimensions are sequences. No tensor is changed in place, so a caller may keep any state.
"""

import torch
from torch import Tensor
from torch.nn import functional

from halfbyte.kernels.ops import Convolve, DeltaRule
from halfbyte.kernels.reference.functions import activate, normalize


def state_shape(op: Convolve | DeltaRule) -> tuple[int, ...]:
    if isinstance(op, Convolve):
        return op.out.width, op.weight.shape[1] - 1
    return op.value_heads, op.key_dim, op.value_dim


def convolve(x: Tensor, state: Tensor, op: Convolve) -> tuple[Tensor, Tensor]:
    """One token's output, and the next state."""
    taps = torch.cat([state, x[..., : op.out.width, None]], dim=-1)
    result = (taps * op.weight.float()).sum(-1)
    return activate(result if op.bias is None else result + op.bias.float(), op.activation), taps[..., 1:]


def delta_rule(qkv: Tensor, gates: Tensor, state: Tensor, op: DeltaRule) -> tuple[Tensor, Tensor]:
    """One token's output, and the next state."""
    heads, keys, values = op.value_heads, op.key_heads * op.key_dim, op.out.width
    order = torch.arange(heads, device=qkv.device)
    key_head = order % op.key_heads if op.cycled else order // (heads // op.key_heads)
    unit = qkv[..., : 2 * keys].unflatten(-1, (2, op.key_heads, op.key_dim))
    unit = unit * torch.rsqrt(unit.square().sum(-1, keepdim=True) + 1e-6)
    q, k = unit[..., key_head, None, :].unbind(-4)  # each [..., heads, 1, key_dim]
    v = qkv[..., 2 * keys :].unflatten(-1, (heads, 1, op.value_dim))
    z, b, a = gates[..., -values - 2 * heads :].split([values, heads, heads], dim=-1)
    state = state * torch.exp(op.decay.float() * functional.softplus(a + op.decay_bias))[..., None, None]
    state = state + k.mT * (b.sigmoid()[..., None, None] * (v - k @ state))
    return normalize(q @ state * op.key_dim**-0.5, op.norm).flatten(-3) * functional.silu(z), state
