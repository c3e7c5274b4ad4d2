"""The Paste op, for the backends whose buffers torch writes."""

import torch
from torch import Tensor

from halfbyte.kernels.batch import PictureRows
from halfbyte.kernels.ops import Paste


def paste(op: Paste, pictures: PictureRows, out: Tensor) -> None:
    """`out` is the step's rows of the op's buffer."""
    rows, values = pictures.pasted, pictures.values
    if rows is None or values is None or op.level >= len(values):
        return
    if values.shape[1:] != (len(rows), op.out.width) or not ((rows >= 0) & (rows < len(out))).all():
        raise ValueError("the pictures' rows do not suit the batch")
    index, level = torch.from_numpy(rows).to(out.device), torch.from_numpy(values[op.level]).to(out.device)
    out[index] = out[index] + level if op.level else level
