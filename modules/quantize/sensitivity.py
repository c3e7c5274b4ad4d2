"""How errors in each matrix change the model's predictions: one pass forward, and one back.

One layer's weights are in memory at a time. What enters each layer waits on disk for the way back.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from halfbyte.kernels.ops import Linear, Lookup
from halfbyte.kernels.reference import functions
from halfbyte.loaders.adapters import sites
from halfbyte.loaders.checkpoints.native import NativeCheckpoint
from halfbyte.loaders.progress import Report
from halfbyte.modules.model.graph import DecoderGraph
from halfbyte.modules.quantize.interpreter import (
    Activations,
    WindowOp,
    embed_tokens,
    on_device,
    run_op,
    window_ops,
)
from halfbyte.modules.quantize.layers import batch_windows, lent_pages
from halfbyte.modules.quantize.moments import Moments, left_by_feedback, pooled_site
from halfbyte.modules.quantize.outer import read_matrix
from halfbyte.modules.quantize.rounding.gptq import DAMPING
from halfbyte.modules.quantize.saved_work import Measured, SavedWork

TASK = "Measuring each matrix's effect"
FEWEST_TOKENS = 4096
SHARE = 4  # one of so many calibration windows is used
LOGITS_AT_ONCE = 1 << 24


def measured_windows(tokens: Tensor) -> Tensor:
    """Those of the calibration windows that the two passes use, evenly spaced."""
    windows, window = tokens.shape
    count = min(windows, max(windows // SHARE, math.ceil(FEWEST_TOKENS / window)))
    return tokens[torch.arange(count) * windows // count]


class Sensitivity:
    """`weighs` asks for every matrix's effect, which only a choice of types needs."""

    def __init__(
        self, checkpoint: NativeCheckpoint, tokens: Tensor, device: torch.device, weighs: bool
    ) -> None:
        self._checkpoint, self._device, self._weighs = checkpoint, device, weighs
        self._graph = DecoderGraph(checkpoint.spec.for_context(tokens.shape[1]))
        self._batches, self._tokens = tokens.split(batch_windows(tokens.shape[1])), tokens.numel()
        self._effects: dict[str, float] = defaultdict(float)

    def measure(self, work: SavedWork, report: Report) -> None:
        """Saves each layer's output Hessians, and last the `Measured`."""
        checkpoint, hidden, layers = self._checkpoint, self._graph.hidden, len(self._checkpoint.spec.layers)
        states, total = self._embedded(), 3 * layers + 1
        for index in range(layers):
            report(TASK, index, total)
            work.put_aside(index, [state[hidden] for state in states])
            self._past_layer(index, states)
        gradients, of_head = self._from_logits(states)
        for index in reversed(range(layers)):
            report(TASK, total - 2 * index - 2, total)
            for state, values in zip(states, work.take_back(index), strict=True):
                state[hidden] = values
            work.save_output_hessians(index, self._through_layer(index, states, gradients))
        of_table = self._into_tables(gradients)
        head, table = checkpoint.head.name, checkpoint.token_table
        self._effects[head] += left_by_feedback(of_head, DAMPING) / 2
        self._effects[table] += left_by_feedback(of_table, DAMPING) / 2
        effects = {name: effect / self._tokens for name, effect in self._effects.items()}
        work.save_measured(Measured(effects, of_table, of_head, self._tokens))
        report(TASK, total, total)

    def _embedded(self) -> list[Activations]:
        ops = list(self._graph.input_ops(self._checkpoint.inputs()))
        states = (embed_tokens(ops, batch) for batch in self._batches)
        return [{buffer: state[buffer] for buffer in self._graph.carried} for state in states]

    def _past_layer(self, index: int, states: Sequence[Activations]) -> None:
        ops, kept = self._layer_ops(index), {*self._graph.carried, *lent_pages(self._checkpoint.spec)}
        for state in states:
            moved = {buffer: values.to(self._device) for buffer, values in state.items()}
            for op in ops:
                run_op(op, moved)
            state |= {buffer: moved[buffer].cpu() for buffer in kept & moved.keys()}

    def _layer_ops(self, index: int) -> list[WindowOp]:
        layer = sites.with_sites(self._checkpoint.layer(index), index)
        return [on_device(op, self._device) for op in window_ops(self._graph.layer_ops(index, layer))]

    def _from_logits(self, states: Sequence[Activations]) -> tuple[list[Activations], Tensor]:
        """The gradients of the last residual stream, and the head's input Hessian."""
        checkpoint, graph, moments = self._checkpoint, self._graph, Moments((), with_inputs=True)
        weights = checkpoint.outputs(read_matrix(checkpoint, checkpoint.head))
        ops = [
            replace(on_device(replace(op, parts=()), self._device), parts=op.parts)
            if isinstance(op, Linear)
            else op
            for op in window_ops(graph.output_ops(weights))
        ]
        generator, found = torch.Generator().manual_seed(0), []
        for state in states:
            parts = []
            for rows in state[graph.hidden].flatten(0, 1).split(max(1, LOGITS_AT_ONCE // graph.logits.width)):
                leaf = rows.to(self._device).detach().requires_grad_()
                logits = _forward(ops, {graph.hidden: leaf}, moments)[graph.logits]
                parts += torch.autograd.grad(logits, leaf, _probe(logits.detach(), generator))
            found.append({graph.hidden: torch.cat(parts).view_as(state[graph.hidden]).cpu()})
        return found, moments.input_hessian(sites.HEAD).cpu()

    def _through_layer(
        self, index: int, states: Sequence[Activations], gradients: list[Activations]
    ) -> dict[str, Tensor]:
        """Takes the gradients back to what enters the layer. Gives its output Hessians, by site."""
        ops = self._layer_ops(index)
        # An activation makes the outputs' gradients nearly independent, so feedback among them gains nothing.
        plain = (op for op in ops if isinstance(op, Linear) and not (op.activation or op.gated))
        moments = Moments({part.site for op in plain for part in op.parts}, self._weighs)
        for place, (state, after) in enumerate(zip(states, gradients, strict=True)):
            leaves = {buffer: one.to(self._device).detach().requires_grad_() for buffer, one in state.items()}
            results = _forward(ops, dict(leaves), moments)
            torch.autograd.backward(
                [results[buffer] for buffer in after], [one.to(self._device) for one in after.values()]
            )
            gradients[place] = {
                buffer: one.grad.cpu() for buffer, one in leaves.items() if one.grad is not None
            }
        effects, names = moments.effects(), defaultdict(list)
        for name, site in self._sites(index):
            names[pooled_site(site)].append(name)
        for site, effect in effects.items():
            for name in names[site]:
                self._effects[name] += effect / len(names[site])
        return moments.outputs

    def _sites(self, index: int) -> Iterator[tuple[str, str]]:
        """The site of each of a layer's projections, after the name of the matrix that holds it."""
        checkpoint = self._checkpoint
        for place, block in enumerate(checkpoint.spec.layers[index]):
            for matrix in (*checkpoint.matrices(index, block), *checkpoint.small_matrices(index, block)):
                for role in matrix.outputs:
                    yield matrix.linear.name, sites.block_site(index, place, role)

    def _into_tables(self, gradients: Sequence[Activations]) -> Tensor:
        """The token table's Hessian: an error in a row is felt where that token is looked up."""
        ops = list(self._graph.input_ops(self._checkpoint.inputs()))
        names = {table.in_features: table.name for table in self._checkpoint.tables}
        hessian = torch.zeros(self._graph.embedded.width, self._graph.embedded.width)
        looked_up: list[Tensor] = []

        def look_up(op: Lookup, tokens: Tensor) -> Tensor:
            looked_up.append(functions.rows_of(op.table, tokens).float().requires_grad_())
            return looked_up[-1]

        for batch, after in zip(self._batches, gradients, strict=True):
            looked_up.clear()
            with torch.enable_grad():
                state = embed_tokens(ops, batch, look_up)
            found = torch.autograd.grad([state[buffer] for buffer in after], looked_up, list(after.values()))
            tokens, *others = (
                own * rows.detach().square().mean(1, keepdim=True).sqrt()
                for own, rows in zip(found, looked_up, strict=True)
            )
            hessian.addmm_(tokens.T, tokens)
            for rows in others:  # the layers' own inputs, which are too wide for feedback
                self._effects[names[rows.shape[1]]] += float(rows.square().sum()) / 2
        return hessian


def _forward(ops: Sequence[WindowOp], state: Activations, moments: Moments) -> Activations:
    with torch.enable_grad():
        for op in ops:
            run_op(op, state, moments.project)
    return state


def _probe(logits: Tensor, generator: torch.Generator) -> Tensor:
    """Random gradients of the logits whose covariance is the softmax's Fisher information, diag(p) - p p'.

    The gradient of a sampled token's loss has the same, but rare tokens make it far noisier.
    """
    probabilities = logits.softmax(-1)
    signs = torch.randint(2, logits.shape, generator=generator, dtype=torch.int8).mul_(2).sub_(1)
    probe = probabilities.sqrt().mul_(signs.to(logits.device))
    return probe.addcmul_(probabilities, probe.sum(-1, keepdim=True), value=-1)
