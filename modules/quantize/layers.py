"""Quantizes a model's layers in turn, and each layer's linears in the order in which they run.

The calibration windows pass through the float model and the quantized one side by side. Each linear is fitted
to give the float model's outputs from the quantized model's inputs, so it undoes some of the error so far.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from halfbyte.kernels.ops import Buffer, Experts, Linear, Projection
from halfbyte.kernels.weight import Weight
from halfbyte.loaders.adapters.sites import with_sites
from halfbyte.loaders.blocks import SelfAttention
from halfbyte.loaders.checkpoints.native import NativeCheckpoint
from halfbyte.loaders.spec import DecoderSpec
from halfbyte.modules.model.graph import DecoderGraph
from halfbyte.modules.quantize.experts import quantize_experts
from halfbyte.modules.quantize.fitting import LinearFit
from halfbyte.modules.quantize.interpreter import (
    Activations,
    WindowOp,
    embed_tokens,
    inputs_of,
    on_device,
    run_op,
    shared_pages,
    window_ops,
)
from halfbyte.modules.quantize.layer_matrices import Form, LayerMatrices
from halfbyte.modules.quantize.rounding.gptq import quantize_parts

BATCH_TOKENS = 1024
EXPERTS_WORK = 8  # what a layer's experts count as in the progress, where a linear counts as 1
CPU = torch.device("cpu")


def embed(checkpoint: NativeCheckpoint, tokens: Tensor, table: Weight | None = None) -> Tensor:
    """What enters the first layer, [windows, tokens, hidden_size]. `table` stands in for the tokens'."""
    first = replace(checkpoint.spec.layers[0], layer_input=None)  # `layer_inputs` makes those, in batches
    graph = DecoderGraph(replace(checkpoint.spec, layers=(first,)))
    weights = checkpoint.inputs() if table is None else replace(checkpoint.inputs(), tokens=table)
    return embed_tokens(graph.input_ops(weights), tokens)[graph.hidden]


def layer_inputs(checkpoint: NativeCheckpoint, tokens: Tensor) -> Activations:
    """What the layers read beside the residual stream. It comes from the tokens alone, so it is not saved."""
    graph = DecoderGraph(checkpoint.spec)
    shape = tokens.shape
    found = {buffer: torch.empty(*shape, buffer.width) for buffer in graph.carried if buffer != graph.hidden}
    if found:
        ops, windows = list(graph.input_ops(checkpoint.inputs())), batch_windows(shape[1])
        for start in range(0, len(tokens), windows):
            state = embed_tokens(ops, tokens[start : start + windows])
            for buffer, values in found.items():
                values[start : start + windows] = state[buffer]
    return found


def lent_pages(spec: DecoderSpec) -> list[Buffer]:
    """The keys and values that later layers read, in the order of the layers that write them."""
    return [
        shared_pages(block.lends, block.num_key_value_heads, block.head_dim)
        for block in spec.blocks
        if isinstance(block, SelfAttention) and block.lends
    ]


class LayerQuantizer:
    """Quantizes one layer after another, holding both models' activations in between.

    `exact` and `rounded` are the residual streams, with the `lent_pages` so far beside them. Only one batch
    of the activations is on `device` at a time.
    """

    def __init__(
        self,
        checkpoint: NativeCheckpoint,
        forms: Mapping[str, Form],
        device: torch.device,
        exact: Tensor,
        rounded: Tensor,
        layer_inputs: Activations | None = None,
    ) -> None:
        self._checkpoint, self._forms, self._device = checkpoint, forms, device
        self._graph = DecoderGraph(checkpoint.spec.for_context(exact.shape[1]))
        self._saved = [self._graph.hidden, *lent_pages(checkpoint.spec)]
        self._exact, self._rounded = (self._batches(one, layer_inputs or {}) for one in (exact, rounded))

    def activations(self) -> tuple[Tensor, Tensor]:
        """The float and the quantized model's activations, as the constructor takes them."""
        buffers = [buffer for buffer in self._saved if buffer in self._exact[0]]

        def joined(states: list[Activations]) -> Tensor:
            parts = [torch.cat([state[buffer] for state in states]) for buffer in buffers]
            return torch.cat(parts, dim=2) if len(parts) > 1 else parts[0]

        return joined(self._exact), joined(self._rounded)

    def quantize(
        self, index: int, report: Callable[[float], None], output_hessians: Mapping[str, Tensor]
    ) -> dict[str, Weight]:
        """The next layer's matrices and changed biases, by name. `report` gets the share that is done."""
        layer = with_sites(self._checkpoint.layer(index), index)
        ops = list(window_ops(self._graph.layer_ops(index, layer)))
        matrices = LayerMatrices(self._checkpoint, index, layer, self._forms)
        jobs = matrices.jobs(ops)
        work, done = len(jobs) + EXPERTS_WORK * sum(isinstance(op, Experts) for op in ops), 0.0

        def advance(size: float, share: float) -> None:
            nonlocal done
            done += size * share
            report(min(done / work, 1))

        for position, op in enumerate(ops):
            later = ops[position + 1 :]
            needed = {*self._graph.carried, *self._saved}.union(*map(inputs_of, later))
            if isinstance(op, Experts):
                self._round_experts(op, matrices, needed, partial(advance, EXPERTS_WORK))
            elif isinstance(op, Linear) and position in jobs:
                each_batch = partial(advance, 1, 1 / (2 * len(self._exact)))
                parts = jobs[position]
                fit = self._fit(op, parts, later, needed, each_batch)
                matrices.put(parts, self._round(parts, *fit, matrices, output_hessians))
                del fit
                self._run(matrices.with_rounded(op), self._rounded, needed, each_batch)
            else:
                self._run(op, self._exact, needed)
                self._run(matrices.with_rounded(op) if isinstance(op, Linear) else op, self._rounded, needed)
        return matrices.in_file() | matrices.changed_biases(ops)

    def _batches(self, activations: Tensor, others: Activations) -> list[Activations]:
        whole = dict(others)
        for buffer, end in zip(self._saved, accumulate(one.width for one in self._saved), strict=True):
            if end <= activations.shape[2]:
                whole[buffer] = activations[..., end - buffer.width : end].contiguous()
        batches = (values.split(batch_windows(activations.shape[1])) for values in whole.values())
        return [dict(zip(whole, batch, strict=True)) for batch in zip(*batches, strict=True)]

    def _fit(
        self,
        op: Linear,
        parts: tuple[Projection, ...],
        later: list[WindowOp],
        needed: set[Buffer],
        advance: Callable[[], None],
    ) -> tuple[Tensor, Tensor]:
        """The parts' fitted weights side by side, and their Hessian. Takes the float model past the op."""
        fit = LinearFit(on_device(replace(op, parts=parts), self._device), later)
        moved = on_device(op, self._device)
        for exact, rounded in zip(self._exact, self._rounded, strict=True):
            fit.add(self._step(moved, exact, needed), self._fetch(op, rounded))
            advance()
        return fit.solve()

    def _round(
        self,
        parts: tuple[Projection, ...],
        weight: Tensor,
        hessian: Tensor,
        matrices: LayerMatrices,
        output_hessians: Mapping[str, Tensor],
    ) -> list[Weight]:
        if (columns := matrices.form(parts[0]).columns) is not None:  # a file reorders whole inputs
            weight, hessian = weight[:, columns], hessian[columns[:, None], columns]
        return quantize_parts(
            weight.split([part.weight.shape[0] for part in parts]),
            hessian,
            [matrices.form(part).grid for part in parts],
            [on_device(output_hessians.get(part.site or ""), self._device) for part in parts],
        )

    def _round_experts(
        self, op: Experts, matrices: LayerMatrices, needed: set[Buffer], advance: Callable[[float], None]
    ) -> None:
        grids = [matrices.form(part).grid for part in op.experts[0]]
        rounded = quantize_experts(op, self._exact, self._rounded, grids, self._device, advance)
        for expert, weights in zip(op.experts, rounded, strict=True):
            matrices.put(expert, weights)
        for state in (*self._exact, *self._rounded):
            _keep(state, needed)

    def _run(
        self,
        op: WindowOp,
        states: list[Activations],
        needed: set[Buffer],
        advance: Callable[[], None] = lambda: None,
    ) -> None:
        moved = on_device(op, self._device)
        for state in states:
            self._step(moved, state, needed)
            advance()

    def _step(self, op: WindowOp, state: Activations, needed: set[Buffer]) -> Activations:
        """Runs `op` and keeps the `needed` buffers. Gives those that it read or wrote, on the device."""
        moved = self._fetch(op, state)
        state |= {buffer: values.to(CPU) for buffer, values in run_op(op, moved).items()}
        _keep(state, needed)
        return moved

    def _fetch(self, op: WindowOp, state: Activations) -> Activations:
        return {buffer: state[buffer].to(self._device) for buffer in inputs_of(op)}


def batch_windows(window: int) -> int:
    return max(1, BATCH_TOKENS // window)


def _keep(state: Activations, needed: set[Buffer]) -> None:
    for buffer in state.keys() - needed:
        del state[buffer]
