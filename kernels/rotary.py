"""The cosine and sine tables of a rotary embedding."""

import torch
from torch import Tensor

from halfbyte.kernels.ops import Rotary


def rotary_table(rotary: Rotary, positions: Tensor) -> Tensor:
    """float32 [positions, 2, pairs]: cosines, then sines. Angles are float32, as in transformers.

    `positions` may have a column for each pair.
    """
    frequencies = torch.tensor(rotary.frequencies, dtype=torch.float32, device=positions.device)
    angles = (positions if positions.ndim == 2 else positions[:, None]).float() * frequencies
    return torch.stack([angles.cos(), angles.sin()], dim=1) * rotary.magnitude
