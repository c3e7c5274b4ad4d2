"""Runs a decoder's ops on whole windows of tokens, in float32, on any device and with no KV cache."""

from collections.abc import Iterable, Iterator
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar, assert_never

import torch
from torch import Tensor
from torch.nn import functional

from halfbyte.kernels.ops import Attention, Buffer, Callback, KeepOutputRows, Linear, Lookup, Normalize, Op
from halfbyte.kernels.reference import functions

Activations = dict[Buffer, Tensor]  # each [windows, tokens, width]
WindowOp = Linear | Normalize | Attention
T = TypeVar("T")


def on_device(item: T, device: torch.device) -> T:
    """A copy of an op, or of weights, whose tensors are float32 on `device`."""
    moved: Any = item
    if isinstance(item, Tensor):
        moved = item.to(device, torch.float32)
    elif isinstance(item, tuple):
        moved = tuple(on_device(part, device) for part in item)
    elif is_dataclass(item) and not isinstance(item, type):
        moved = replace(item, **{f.name: on_device(getattr(item, f.name), device) for f in fields(item)})
    return moved


def embed_tokens(ops: Iterable[Op], tokens: Tensor) -> Activations:
    """Runs the ops that come before the first layer, on [windows, tokens]."""
    state: Activations = {}
    for op in ops:
        if not isinstance(op, Lookup):
            for layer_op in window_ops([op]):
                run_op(layer_op, state)
        elif op.by_position:
            state[op.out] = state[op.out] + functions.rows_of(op.table, torch.arange(tokens.shape[1]))
        else:
            state[op.out] = functions.rows_of(op.table, tokens.flatten()).unflatten(0, tokens.shape).float()
    return state


def window_ops(ops: Iterable[Op]) -> Iterator[WindowOp]:
    """The ops of a layer that calibration runs."""
    for op in ops:
        match op:
            case Linear() | Normalize() | Attention():
                yield op
            case KeepOutputRows():  # calibration needs every row
                pass
            case Lookup() | Callback():
                raise AssertionError(f"a layer on one device has no {type(op).__name__}")
            case _:
                assert_never(op)


def input_of(op: WindowOp) -> Buffer:
    match op:
        case Linear() | Normalize():
            return op.x
        case Attention():
            return op.qkv
        case _:
            assert_never(op)


def run_op(op: WindowOp, state: Activations) -> None:
    """Replaces the op's output in `state`, and changes no tensor."""
    match op:
        case Linear():
            result = functions.linear(state[op.x], op)
            state[op.out] = result + state[op.out] if op.accumulate else result
        case Normalize():
            state[op.out] = functions.normalize(state[op.x], op.norm)
        case Attention():
            state[op.out] = attend(state[op.qkv], op)
        case _:
            assert_never(op)


def attend(qkv: Tensor, op: Attention) -> Tensor:
    windows, tokens, _ = qkv.shape
    positions = torch.arange(tokens, device=qkv.device)
    parts = functions.split_heads(qkv.flatten(0, 1), positions.repeat(windows), op)
    by_window = [part.unflatten(0, (windows, tokens)) for part in parts]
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
