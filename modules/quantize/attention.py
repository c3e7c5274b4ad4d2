"""Which errors in queries, keys and values change what attention adds to the residual stream."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from halfbyte.kernels.ops import Attention, Projection
from halfbyte.modules.quantize.interpreter import attend


def head_hessians(batches: Iterable[Sequence[Tensor]], op: Attention, output_weight: Tensor) -> Tensor:
    """[query, key and value heads, head_dim, head_dim], from batches of the op's inputs.

    A head's keys fill few of its dimensions, so most errors in its queries change no score, and the other way
    round. The second moments of the gradients of random directions in the residual stream show which do.
    """
    generator = torch.Generator().manual_seed(0)
    total = output_weight.new_zeros(op.qkv.width // op.head_dim, op.head_dim, op.head_dim)
    for qkv, *borrowed in batches:
        directions = torch.randn(*qkv.shape[:2], len(output_weight), generator=generator).to(qkv.device)
        with torch.enable_grad():
            leaf = qkv.detach().requires_grad_()
            (gradients,) = torch.autograd.grad(attend(op, leaf, *borrowed), leaf, directions @ output_weight)
        # Every token attends to the first, whose gradient would drown the rest.
        by_head = gradients[:, 1:].flatten(0, 1).unflatten(1, (-1, op.head_dim)).transpose(0, 1)
        total.baddbmm_(by_head.mT, by_head)
    if op.lends:  # later layers read its keys and values in other ways
        total[op.heads :] = torch.eye(op.head_dim, device=total.device)
    return total


def hessians_of_parts(by_head: Tensor, qkv: Sequence[Projection], parts: Sequence[Projection]) -> Tensor:
    """The Hessians of the heads of `parts`, given those of the heads of `qkv`.

    A projection that gives both keys and values has the sum of both. In a gate, all errors matter alike.
    """
    width = by_head.shape[1]
    runs = by_head.split([part.weight.shape[0] // width for part in qkv])
    found = []
    for part in parts:
        own = [run for other, run in zip(qkv, runs, strict=True) if other.weight is part.weight]
        alike = torch.eye(width, device=by_head.device).expand(part.weight.shape[0] // width, -1, -1)
        found.append(torch.stack(own).sum(0) if own else alike)
    return torch.cat(found)
