"""Runs a decoder's ops on whole windows of tokens, in float32, on any device and with no KV cache."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar, assert_never

import torch
from torch import Tensor
from torch.nn import functional

from halfbyte.kernels.ops import (
    Attention,
    Buffer,
    Callback,
    Convolve,
    DeltaRule,
    EncoderAttention,
    Experts,
    KeepOutputRows,
    Linear,
    Lookup,
    MixerOp,
    Multiply,
    Normalize,
    Op,
    Paste,
    RowOp,
    Scale,
    Section,
)
from halfbyte.kernels.reference import functions
from halfbyte.modules.quantize.recurrent import convolve, delta_rule

Activations = dict[Buffer, Tensor]  # each [windows, tokens, width]
WindowOp = RowOp | MixerOp
T = TypeVar("T")


def on_device(item: T, device: torch.device) -> T:
    """A copy of an op, or of weights, whose tensors are float32 on `device`.

    An Experts op keeps its experts as they are, since there may be room for only a few at a time.
    """
    moved: Any = item
    if isinstance(item, Tensor):
        moved = item.to(device, torch.float32)
    elif isinstance(item, Experts):
        moved = replace(item, routing=on_device(item.routing, device), norm=on_device(item.norm, device))
    elif isinstance(item, tuple):
        moved = tuple(on_device(part, device) for part in item)
    elif is_dataclass(item) and not isinstance(item, type):
        moved = replace(item, **{f.name: on_device(getattr(item, f.name), device) for f in fields(item)})
    return moved


def _look_up(op: Lookup, tokens: Tensor) -> Tensor:
    return functions.rows_of(op.table, tokens).float()


def embed_tokens(
    ops: Iterable[Op], tokens: Tensor, look_up: Callable[[Lookup, Tensor], Tensor] = _look_up
) -> Activations:
    """Runs the ops that come before the first layer, on [windows, tokens]."""
    state: Activations = {}
    for op in ops:
        if not isinstance(op, Lookup):
            for layer_op in window_ops([op]):
                run_op(layer_op, state)
        elif op.by_position:
            state[op.out] = state[op.out] + functions.rows_of(op.table, torch.arange(tokens.shape[1]))
        else:
            state[op.out] = look_up(op, tokens.flatten()).unflatten(0, tokens.shape)
    return state


def window_ops(ops: Iterable[Op]) -> Iterator[WindowOp]:
    """The ops of a layer that calibration runs."""
    for op in ops:
        match op:
            case Linear() | Normalize() | Scale() | Multiply() | Experts():
                yield op
            case Attention() | Convolve() | DeltaRule():
                yield op
            case KeepOutputRows() | Paste():  # calibration needs every row, and has no pictures
                pass
            case Lookup() | EncoderAttention() | Callback() | Section():
                raise AssertionError(f"a decoder's layer on one device has no {type(op).__name__}")
            case _:
                assert_never(op)


def inputs_of(op: WindowOp) -> tuple[Buffer, ...]:
    """The buffers whose present values the op reads."""
    match op:
        case Linear() | Normalize():
            return (op.x, op.out) if op.accumulate else (op.x,)
        case Experts():
            return (op.x, op.logits, op.out) if op.accumulate else (op.x, op.logits)
        case Scale():
            return (op.out,)
        case Multiply():
            return op.out, op.by
        case Attention():
            return (op.qkv, shared_pages(op.borrows, op.kv_heads, op.head_dim)) if op.borrows else (op.qkv,)
        case Convolve():
            return (op.x,)
        case DeltaRule():
            return op.qkv, op.gates
        case _:
            assert_never(op)


def shared_pages(name: str, kv_heads: int, head_dim: int) -> Buffer:
    """The buffer that stands for the pages that an op lends: keys, ready to attend with, then values."""
    return Buffer(f"pages {name}", 2 * kv_heads * head_dim)


def run_op(op: WindowOp, state: Activations, project: functions.Project = functions.project) -> Activations:
    """Puts the op's outputs in `state` and gives them. It changes no tensor."""
    results: Activations = {}
    match op:
        case Linear() | Normalize() | Scale() | Multiply() | Experts():
            results[op.out] = functions.row_result(op, state.__getitem__, project=project)
        case Attention():
            results[op.out] = attend(op, *(state[buffer] for buffer in inputs_of(op)))
            if op.lends:
                pages = torch.cat(_heads(state[op.qkv], op)[1:], dim=2).flatten(2)
                results[shared_pages(op.lends, op.kv_heads, op.head_dim)] = pages
        case Convolve():
            results[op.out] = convolve(state[op.x], op)
        case DeltaRule():
            results[op.out] = delta_rule(state[op.qkv], state[op.gates], op)
        case _:
            assert_never(op)
    state |= results
    return results


def _heads(qkv: Tensor, op: Attention) -> list[Tensor]:
    """Queries, keys and values, each [windows, tokens, heads, head_dim]."""
    windows, tokens, _ = qkv.shape
    parts = functions.split_heads(
        qkv.flatten(0, 1), torch.arange(tokens, device=qkv.device).repeat(windows), op
    )
    return [part.unflatten(0, (windows, tokens)) for part in parts]


def attend(op: Attention, qkv: Tensor, borrowed: Tensor | None = None) -> Tensor:
    tokens, by_window = qkv.shape[1], _heads(qkv, op)
    positions = torch.arange(tokens, device=qkv.device)
    if borrowed is not None:
        by_window[1:] = borrowed.unflatten(2, (2, op.kv_heads, op.head_dim)).unbind(2)
    if op.softcap is not None or op.sinks is not None:  # torch's fused attention has neither
        return torch.stack([functions.attend(q, k, v, op) for q, k, v in zip(*by_window, strict=True)])
    queries, keys, values = (part.transpose(1, 2) for part in by_window)
    visible = None
    if op.window is not None and op.window < tokens:
        distance = positions[:, None] - positions
        visible = (distance >= 0) & (distance < op.window)
    attended = functional.scaled_dot_product_attention(
        queries, keys, values, visible, is_causal=visible is None, scale=op.scale, enable_gqa=True
    )
    return attended.transpose(1, 2).flatten(2)
