"""Quantizes a model's layers in turn, and each layer's linears in the order in which they run.

The calibration windows pass through the float model and the quantized one side by side. Each linear is fitted
to give the float model's outputs from the quantized model's inputs, so it undoes some of the error so far.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate, count, pairwise

import torch
from torch import Tensor

from halfbyte.kernels.ops import Attention, Buffer, Linear
from halfbyte.kernels.weight import QuantizedWeight
from halfbyte.loaders.blocks.block import BlockWeights
from halfbyte.loaders.checkpoints.native import Matrix, NativeCheckpoint
from halfbyte.loaders.spec import DecoderSpec
from halfbyte.modules.model.graph import DecoderGraph
from halfbyte.modules.quantize.attention import head_hessians
from halfbyte.modules.quantize.fitting import LinearFit
from halfbyte.modules.quantize.gptq import quantize_matrix
from halfbyte.modules.quantize.interpreter import (
    Activations,
    WindowOp,
    embed_tokens,
    input_of,
    on_device,
    run_op,
    window_ops,
)
from halfbyte.modules.quantize.settings import Scheme

BATCH_TOKENS = 1024
ATTENTION_BATCHES = 4  # a head's Hessian is small, so few tokens settle it
CPU = torch.device("cpu")


def working_bytes(spec: DecoderSpec, tokens: int) -> tuple[int, int]:
    """About how much memory the activations take, which stay on the CPU, and how much the matrices do."""
    widest = max(block.widest_activation for block in spec.blocks)
    most_inputs = max(inputs for _, inputs in spec.linear_shapes)
    matrices = 6 * most_inputs**2 + 9 * widest * spec.hidden_size  # copies of a Hessian, and of the weights
    return 8 * tokens * (2 * spec.hidden_size + widest), 4 * matrices


def embed(checkpoint: NativeCheckpoint, tokens: Tensor) -> Tensor:
    """What enters the first layer, [windows, tokens, hidden_size]."""
    graph = DecoderGraph(checkpoint.spec)
    return embed_tokens(graph.input_ops(checkpoint.inputs()), tokens)[graph.hidden]


class LayerQuantizer:
    """Quantizes one layer after another, holding both models' activations in between.

    Only one batch of them is on `device` at a time.
    """

    def __init__(
        self,
        checkpoint: NativeCheckpoint,
        scheme: Scheme,
        device: torch.device,
        exact: Tensor,
        rounded: Tensor,
    ) -> None:
        self._checkpoint, self._scheme, self._device = checkpoint, scheme, device
        self._graph = DecoderGraph(checkpoint.spec)
        windows = max(1, BATCH_TOKENS // exact.shape[1])
        self._exact = [{self._graph.hidden: batch} for batch in exact.split(windows)]
        self._rounded = [{self._graph.hidden: batch} for batch in rounded.split(windows)]

    def activations(self) -> tuple[Tensor, Tensor]:
        """The float and the quantized model's activations, as the constructor takes them."""
        exact, rounded = ([s[self._graph.hidden] for s in states] for states in (self._exact, self._rounded))
        return torch.cat(exact), torch.cat(rounded)

    def quantize(self, index: int, report: Callable[[float], None]) -> dict[str, QuantizedWeight]:
        """The next layer's matrices, by their names in the file. `report` gets the share that is done."""
        ops, places = self._read_layer(index)
        steps, done = 2 * len(places) * len(self._exact), count(1)

        def advance() -> None:
            report(next(done) / steps)

        weights: dict[str, QuantizedWeight] = {}
        for position, op in enumerate(ops):
            later = ops[position + 1 :]
            needed = {self._graph.hidden, *map(input_of, later)}
            if isinstance(op, Linear):
                weight = self._round(op, later, needed, advance)
                weights |= {name: weight.select_outputs(rows) for name, rows in places[position].items()}
                op = _with_weight(op, weight)
            else:
                for state in self._exact:
                    self._step(op, state, needed)
            for state in self._rounded:
                self._step(op, state, needed)
                if isinstance(op, Linear):
                    advance()
        return weights

    def _read_layer(self, index: int) -> tuple[list[WindowOp], dict[int, dict[str, Tensor]]]:
        """A layer's ops on the device, and for each Linear's position, the file's matrices in its outputs."""
        layer = self._checkpoint.layer(index)
        ops = list(window_ops(self._graph.layer_ops(index, layer)))
        matrices = [
            (matrix, weights)
            for block, weights in zip(self._checkpoint.spec.layers[index], layer, strict=True)
            for matrix in self._checkpoint.matrices(index, block)
        ]
        places = {
            position: dict(_matrices_in(op, matrices))
            for position, op in enumerate(ops)
            if isinstance(op, Linear)
        }
        return [on_device(op, self._device) for op in ops], places

    def _round(
        self, op: Linear, later: list[WindowOp], needed: set[Buffer], advance: Callable[[], None]
    ) -> QuantizedWeight:
        """The op's parts side by side, in one order of inputs. Also takes the float model past the op."""
        fit = LinearFit(op)
        for exact, rounded in zip(self._exact, self._rounded, strict=True):
            fit.add(self._step(op, exact, needed), self._fetch(rounded))
            advance()
        weight, hessian = fit.solve()
        del fit  # its sums are as large as the Hessian
        return quantize_matrix(weight, hessian, self._scheme, self._head_hessians(op, later))

    def _head_hessians(self, op: Linear, later: list[WindowOp]) -> Tensor | None:
        attention = next((o for o in later if isinstance(o, Attention) and o.qkv == op.out), None)
        if attention is None:
            return None
        (output,) = next(o for o in later if isinstance(o, Linear) and o.x == attention.out).parts
        assert isinstance(output.weight, Tensor)
        batches = (state[op.out].to(self._device) for state in self._exact[:ATTENTION_BATCHES])
        return head_hessians(batches, attention, output.weight)

    def _step(self, op: WindowOp, state: Activations, needed: set[Buffer]) -> Activations:
        """Runs `op` and keeps the `needed` buffers. Gives every buffer, on the device."""
        moved = self._fetch(state)
        run_op(op, moved)
        state[op.out] = moved[op.out].to(CPU)
        for buffer in state.keys() - needed:
            del state[buffer]
        return moved

    def _fetch(self, state: Activations) -> Activations:
        return {buffer: values.to(self._device) for buffer, values in state.items()}


def _matrices_in(op: Linear, matrices: list[tuple[Matrix, BlockWeights]]) -> Iterator[tuple[str, Tensor]]:
    """The name of each matrix that the op multiplies by, and the op's outputs that are its rows, in order."""
    sizes = [part.weight.shape[0] for part in op.parts]
    # A block may change a projection's bias, but hands on the weight itself.
    outputs = dict(
        zip((id(part.weight) for part in op.parts), torch.arange(sum(sizes)).split(sizes), strict=True)
    )
    for matrix, weights in matrices:
        keys = [id(weights.linears[role].weight) for role in matrix.outputs]
        if keys[0] in outputs:
            file_order = torch.cat(list(matrix.rows().values())).argsort()
            yield matrix.linear.name, torch.cat([outputs[key] for key in keys])[file_order]


def _split(weight: QuantizedWeight, op: Linear) -> list[QuantizedWeight]:
    ends = list(accumulate(part.weight.shape[0] for part in op.parts))
    return [weight.select_outputs(slice(start, end)) for start, end in pairwise([0, *ends])]


def _with_weight(op: Linear, weight: QuantizedWeight) -> Linear:
    """Dequantized once, not for every batch."""
    pairs = zip(op.parts, _split(weight, op), strict=True)
    return replace(
        op, parts=tuple(replace(part, weight=new.dequantize().contiguous()) for part, new in pairs)
    )
