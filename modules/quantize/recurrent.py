"""The recurrent ops on whole windows, [windows, tokens, width], each of which starts with an empty state."""

import torch
from torch import Tensor
from torch.nn import functional

from halfbyte.kernels.ops import Convolve, DeltaRule
from halfbyte.kernels.reference.functions import activate, normalize

CHUNK_TOKENS = 64
FORGOTTEN = -40.0  # the logarithm of a decay that counts as 0, since subnormal floats are slow


def convolve(x: Tensor, op: Convolve) -> Tensor:
    tokens, taps = x.shape[1], op.weight.shape[1]
    padded = functional.pad(x[..., : op.out.width], (0, 0, taps - 1, 0))
    result = x.new_zeros(*x.shape[:2], op.out.width)
    for tap, weights in enumerate(op.weight.T.contiguous()):
        result.addcmul_(padded[:, tap : tap + tokens], weights)
    return activate(result if op.bias is None else result + op.bias, op.activation)


def delta_rule(qkv: Tensor, gates: Tensor, op: DeltaRule) -> Tensor:
    """The rule in chunks, within which the tokens' updates are the solution of one triangular system."""
    heads, values = op.value_heads, op.out.width
    order = torch.arange(heads, device=qkv.device)
    key_head = order % op.key_heads if op.cycled else order // (heads // op.key_heads)
    unit = qkv[..., :-values].unflatten(-1, (2, op.key_heads, op.key_dim))
    unit = unit * torch.rsqrt(unit.square().sum(-1, keepdim=True) + 1e-6)
    z, b, a = gates[..., -values - 2 * heads :].split([values, heads, heads], dim=-1)
    by_token = (
        *unit[..., key_head, :].unbind(2),
        qkv[..., -values:].unflatten(-1, (heads, op.value_dim)),
        b.sigmoid()[..., None],
        (op.decay * functional.softplus(a + op.decay_bias)).clamp(min=2 * FORGOTTEN)[..., None],
    )
    chunks = (part.transpose(1, 2).split(CHUNK_TOKENS, dim=2) for part in by_token)
    state, outputs = qkv.new_zeros(len(qkv), heads, op.key_dim, op.value_dim), []
    for q, k, v, rate, log_decay in zip(*chunks, strict=True):  # each [windows, heads, tokens, ...]
        elapsed = log_decay.double().cumsum(2)  # in float32, its differences would lose their small values
        of_state = _decay(elapsed)  # what each token still sees of the state before the chunk
        between = _decay((elapsed - elapsed.mT).clamp(max=0)).tril()  # and of each earlier token's update
        updates = torch.linalg.solve_triangular(
            rate * between * (k @ k.mT), rate * (v - of_state * (k @ state)), upper=False, unitriangular=True
        )
        outputs.append(of_state * (q @ state) + (between * (q @ k.mT)) @ updates)
        state = of_state[:, :, -1:] * state + (between[:, :, -1:] * k.mT) @ updates
    read = torch.cat(outputs, dim=2).transpose(1, 2) * op.key_dim**-0.5
    return normalize(read, op.norm).flatten(2) * functional.silu(z)


def _decay(logarithms: Tensor) -> Tensor:
    return logarithms.float().masked_fill(logarithms < FORGOTTEN, -torch.inf).exp()
