"""The arithmetic of each op, on whole float32 tensors."""

import torch
from torch import Tensor
from torch.nn import functional

from halfbyte.kernels.ops import Activation, Attention, Linear, Norm, Projection, Rotary
from halfbyte.kernels.rotary import rotary_table
from halfbyte.kernels.weight import QuantizedWeight, Weight


def rows_of(table: Weight, indices: Tensor) -> Tensor:
    return (
        table.select_outputs(indices).dequantize() if isinstance(table, QuantizedWeight) else table[indices]
    )


def normalize(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    if norm.kind == "layer":
        x = x - x.mean(-1, keepdim=True)
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps) * norm.weight.float()
    return x if norm.bias is None else x + norm.bias.float()


def activate(x: Tensor, activation: Activation | None) -> Tensor:
    match activation:
        case None:
            return x
        case "relu":
            return functional.relu(x)
        case "gelu":
            return functional.gelu(x)
        case "gelu_tanh":
            return functional.gelu(x, approximate="tanh")
        case "silu":
            return functional.silu(x)


def project(x: Tensor, part: Projection) -> Tensor:
    weight = part.weight.dequantize() if isinstance(part.weight, QuantizedWeight) else part.weight.float()
    return functional.linear(x, weight, None if part.bias is None else part.bias.float())


def linear(x: Tensor, op: Linear) -> Tensor:
    x = normalize(x, op.norm)
    outputs = [project(x, part) for part in op.parts]
    if op.gated:
        return activate(outputs[0], op.activation) * outputs[1]
    return activate(torch.cat(outputs, dim=-1), op.activation)


def rotate(x: Tensor, positions: Tensor, rotary: Rotary | None) -> Tensor:
    """x is [rows, heads, head_dim]."""
    if rotary is None:
        return x
    pairs = len(rotary.frequencies)
    cos, sin = rotary_table(rotary, positions)[:, None].unbind(2)
    if rotary.interleaved:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    else:
        first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    rotated = x.clone()
    rotated[..., first] = x[..., first] * cos - x[..., second] * sin
    rotated[..., second] = x[..., second] * cos + x[..., first] * sin
    return rotated


def split_heads(qkv: Tensor, positions: Tensor, op: Attention) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values, each [rows, heads, head_dim] and ready to attend with."""
    heads = qkv.unflatten(1, (-1, op.head_dim))
    queries, keys, values = heads.split([op.heads, op.kv_heads, op.kv_heads], dim=1)
    queries = rotate(normalize(queries, op.query_norm), positions, op.rotary)
    keys = rotate(normalize(keys, op.key_norm), positions, op.rotary)
    return queries, keys, values


def attend(queries: Tensor, keys: Tensor, values: Tensor, op: Attention) -> Tensor:
    """One sequence, whose last tokens are the queries. Gives [queries, heads * head_dim]."""
    keys = keys.repeat_interleave(op.heads // op.kv_heads, dim=1)
    values = values.repeat_interleave(op.heads // op.kv_heads, dim=1)
    positions = torch.arange(len(keys), device=keys.device)
    distance = positions[-len(queries) :, None] - positions
    hidden = (distance < 0) | (distance >= (op.window or len(keys)))
    scores = torch.einsum("qhd,khd->hqk", queries, keys) * op.scale
    if op.softcap is not None:
        scores = op.softcap * torch.tanh(scores / op.softcap)
    scores = scores.masked_fill(hidden, -torch.inf)
    if op.sinks is not None:
        scores = torch.cat([scores, op.sinks.float()[:, None, None].expand(-1, len(queries), 1)], -1)
    weights = scores.softmax(-1)[..., : len(keys)]
    return torch.einsum("hqk,khd->qhd", weights, values).flatten(1)
