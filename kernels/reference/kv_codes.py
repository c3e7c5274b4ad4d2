"""Keys and values in 8 bits, as `Attention` describes them."""

import torch
from torch import Tensor

from halfbyte.kernels.ops import KV_STEP_BYTES

LARGEST_CODE = 127


def hadamard(x: Tensor) -> Tensor:
    """The orthonormal Walsh-Hadamard transform of each block of x's last dimension."""
    width = x.shape[-1]
    block = width & -width
    for distance in (1 << level for level in range(block.bit_length() - 1)):
        first, second = x.unflatten(-1, (width // (2 * distance), 2, distance)).unbind(-2)
        x = torch.stack([first + second, first - second], -2).flatten(-3)
    return x * block**-0.5


def encode(x: Tensor) -> Tensor:
    """float32 [..., head_dim] as int8 [..., head_dim + KV_STEP_BYTES]: the codes, and then their step."""
    exact = x.abs().amax(-1, keepdim=True) / LARGEST_CODE
    nearest = exact.bfloat16()
    step = (nearest.view(torch.int16) + (nearest < exact)).view(torch.bfloat16)
    codes = torch.where(step > 0, x / step, 0).round()
    return torch.cat([codes.to(torch.int8), step.view(torch.int8)], -1)


def decode(stored: Tensor) -> Tensor:
    step = stored[..., -KV_STEP_BYTES:].clone(memory_format=torch.contiguous_format).view(torch.bfloat16)
    return stored[..., :-KV_STEP_BYTES] * step.float()
