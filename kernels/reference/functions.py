"""The arithmetic of each op, on whole float32 tensors."""

from collections.abc import Callable, Sequence
from typing import assert_never

import torch
from torch import Tensor
from torch.nn import functional

from halfbyte.kernels.adapter import Adapter
from halfbyte.kernels.ops import (
    Activation,
    Attention,
    Buffer,
    EncoderAttention,
    Expert,
    Experts,
    Linear,
    Multiply,
    Norm,
    Normalize,
    Projection,
    Rotary,
    Routing,
    RowOp,
    Scale,
)
from halfbyte.kernels.rotary import rotary_table
from halfbyte.kernels.weight import QuantizedWeight, Weight

AdaptedRows = Sequence[tuple[Adapter, Tensor]]  # each adapter, with a mask of its rows
Project = Callable[[Tensor, Projection], Tensor]  # `project`, or the quantizer's, which watches the products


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


def linear(x: Tensor, op: Linear, adapted: AdaptedRows = (), project: Project = project) -> Tensor:
    x = normalize(x, op.norm)
    outputs = [project(x, part) for part in op.parts]
    for adapter, rows in adapted:
        for output, part in zip(outputs, op.parts, strict=True):
            if update := adapter.updates.get(part.site or ""):
                output[rows] += update.scale * (x[rows] @ update.a.to(x).T @ update.b.to(x).T)
    if op.gated:
        return activate(outputs[0], op.activation) * outputs[1]
    return activate(torch.cat(outputs, dim=-1), op.activation)


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """The chosen experts and their weights, each [..., chosen]."""
    scores = logits.softmax(-1) if routing.scoring == "softmax" else logits.sigmoid()
    merits = scores if routing.bias is None else scores + routing.bias.float()
    if routing.groups > 1:
        grouped = merits.unflatten(-1, (routing.groups, -1))
        ranked = grouped.topk(2).values.sum(-1).argsort(dim=-1, descending=True, stable=True)
        is_out = ranked.argsort(-1) >= routing.chosen_groups
        merits = grouped.masked_fill(is_out[..., None], -torch.inf).flatten(-2)
    chosen = merits.argsort(dim=-1, descending=True, stable=True)[..., : routing.chosen]
    weights = scores.gather(-1, chosen)
    if routing.normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    if routing.expert_scales is not None:
        weights = weights * routing.expert_scales.float()[chosen]
    return chosen, weights * routing.scale


def expand(x: Tensor, expert: Expert, op: Experts, project: Project = project) -> Tensor:
    """The input of an expert's last linear."""
    gate, up = project(x, expert.gate), project(x, expert.up)
    if op.limit is None:
        return activate(gate, op.activation) * up
    gate = gate.clamp(max=op.limit)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-op.limit, op.limit) + 1)


def mix_experts(x: Tensor, logits: Tensor, op: Experts, project: Project = project) -> Tensor:
    rows = normalize(x, op.norm).flatten(0, -2)
    chosen, weights = route(logits.flatten(0, -2), op.routing)
    total = rows.new_zeros(len(rows), op.out.width)
    for index in chosen.unique().tolist():
        expert, (own, rank) = op.experts[index], torch.where(chosen == index)
        total[own] += project(expand(rows[own], expert, op, project), expert.down) * weights[own, rank, None]
    return total.unflatten(0, x.shape[:-1])


def row_result(
    op: RowOp, read: Callable[[Buffer], Tensor], adapted: AdaptedRows = (), project: Project = project
) -> Tensor:
    """The new value of `op.out`. `read` gives a buffer's present one, [..., width]."""
    match op:
        case Linear():
            result = linear(read(op.x), op, adapted, project)
        case Normalize():
            result = normalize(read(op.x).unflatten(-1, (-1, len(op.norm.weight))), op.norm).flatten(-2)
        case Experts():
            result = mix_experts(read(op.x), read(op.logits), op, project)
        case Scale():
            result = read(op.out) * op.factor
            return result if op.cap is None else op.cap * torch.tanh(result / op.cap)
        case Multiply():
            by = read(op.by)[..., op.first_column : op.first_column + op.out.width]
            return read(op.out) * (by.sigmoid() if op.sigmoid else by)
        case _:
            assert_never(op)
    return read(op.out) + result if op.accumulate else result


def rotate(x: Tensor, positions: Tensor, rotary: Rotary | None) -> Tensor:
    """x is [rows, heads, head_dim], and positions is [rows], or [rows, 3] as a batch's rotary positions."""
    if rotary is None:
        return x
    pairs = len(rotary.frequencies)
    by_pair = positions[:, rotary.axes] if positions.ndim == 2 else positions
    cos, sin = rotary_table(rotary, by_pair)[:, None].unbind(2)
    if rotary.interleaved:
        first, second = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    else:
        first, second = slice(0, pairs), slice(pairs, 2 * pairs)
    rotated = x.clone()
    rotated[..., first] = x[..., first] * cos - x[..., second] * sin
    rotated[..., second] = x[..., second] * cos + x[..., first] * sin
    return rotated


def split_heads(
    qkv: Tensor, positions: Tensor, op: Attention, rotary_positions: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values, each [rows, heads, head_dim] and ready to attend with.

    An op that borrows its pages has no heads of the last two.
    """
    kv_heads = 0 if op.borrows else op.kv_heads
    queries, keys, values = qkv.unflatten(1, (-1, op.head_dim)).split([op.heads, kv_heads, kv_heads], dim=1)
    turns = positions if rotary_positions is None else rotary_positions
    queries = rotate(normalize(queries, op.query_norm), turns, op.rotary)
    if growth := op.query_growth:
        queries = queries * (1 + growth.rate * torch.log1p(positions // growth.period))[:, None, None]
    keys = rotate(normalize(keys, op.key_norm), turns, op.rotary)
    return queries, keys, normalize(values, op.value_norm)


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, op: Attention, ahead: Tensor | None = None
) -> Tensor:
    """One sequence, whose last tokens are the queries. Gives [queries, heads * head_dim].

    Each query sees `ahead` later tokens too.
    """
    keys = keys.repeat_interleave(op.heads // op.kv_heads, dim=1)
    values = values.repeat_interleave(op.heads // op.kv_heads, dim=1)
    positions = torch.arange(len(keys), device=keys.device)
    distance = positions[-len(queries) :, None] - positions
    hidden = (distance < (0 if ahead is None else -ahead[:, None])) | (distance >= (op.window or len(keys)))
    scores = torch.einsum("qhd,khd->hqk", queries, keys) * op.scale
    if op.softcap is not None:
        scores = op.softcap * torch.tanh(scores / op.softcap)
    scores = scores.masked_fill(hidden, -torch.inf)
    if op.sinks is not None:
        scores = torch.cat([scores, op.sinks.float()[:, None, None].expand(-1, len(queries), 1)], -1)
    weights = scores.softmax(-1)[..., : len(keys)]
    return torch.einsum("hqk,khd->qhd", weights, values).flatten(1)


def attend_both_ways(qkv: Tensor, op: EncoderAttention) -> Tensor:
    """One whole sequence. Gives [tokens, heads * head_dim]."""
    queries, keys, values = qkv.unflatten(1, (3, op.heads, op.head_dim)).permute(1, 2, 0, 3)
    heads = [(q @ k.T * op.scale).softmax(-1) @ v for q, k, v in zip(queries, keys, values, strict=True)]
    return torch.cat(heads, dim=1)
