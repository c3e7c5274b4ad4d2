"""Quantizes a model's blocks in turn, and each block's linears in the order in which they run.

The calibration windows pass through the float model and the quantized one side by side. Each linear is fitted
to give the float model's outputs from the quantized model's inputs, so it undoes some of the error so far.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from halfbyte.kernels.ops import Attention, Buffer, Linear, Lookup, Normalize
from halfbyte.kernels.weight import QuantizedWeight
from halfbyte.loaders.checkpoints.native import NativeCheckpoint
from halfbyte.loaders.families.family import Role
from halfbyte.loaders.spec import DecoderSpec
from halfbyte.modules.model.graph import DecoderGraph
from halfbyte.modules.quantize.attention import head_hessians
from halfbyte.modules.quantize.fitting import LinearFit
from halfbyte.modules.quantize.gptq import quantize_matrix
from halfbyte.modules.quantize.interpreter import Activations, look_up, on_device, run_op
from halfbyte.modules.quantize.settings import Scheme

BlockOp = Linear | Normalize | Attention

BATCH_TOKENS = 1024
ATTENTION_BATCHES = 4  # a head's Hessian is small, so few tokens settle it
LINEAR_OPS = 4  # in every block: QKV, attention's output, and the MLP's two
CPU = torch.device("cpu")


def working_bytes(spec: DecoderSpec, tokens: int) -> tuple[int, int]:
    """About how much memory the activations take, which stay on the CPU, and how much the matrices do."""
    graph = DecoderGraph(spec)
    widest = max(graph.qkv.width, graph.expanded.width)
    most_inputs = max(spec.hidden_size, graph.attended.width, graph.expanded.width)
    matrices = 6 * most_inputs**2 + 9 * widest * spec.hidden_size  # copies of a Hessian, and of the weights
    return 8 * tokens * (2 * spec.hidden_size + widest), 4 * matrices


def embed(checkpoint: NativeCheckpoint, tokens: Tensor) -> Tensor:
    """What enters the first block, [windows, tokens, hidden_size]."""
    graph, state = DecoderGraph(checkpoint.spec), Activations()
    for op in graph.input_ops(checkpoint.inputs()):
        if isinstance(op, Lookup):
            look_up(op, tokens, state)
        elif isinstance(op, Linear):
            run_op(op, state)
    return state[graph.hidden]


class BlockQuantizer:
    """Holds both models' activations between blocks. Only one batch of them is on `device` at a time."""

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
        self.steps = 2 * LINEAR_OPS * len(self._exact)  # how often `quantize` calls `advance`

    def activations(self) -> tuple[Tensor, Tensor]:
        """The float and the quantized model's, as the constructor takes them."""
        exact, rounded = ([s[self._graph.hidden] for s in states] for states in (self._exact, self._rounded))
        return torch.cat(exact), torch.cat(rounded)

    def quantize(self, index: int, advance: Callable[[], None]) -> dict[str, QuantizedWeight]:
        """The next block's linears, by their names in the checkpoint."""
        listed = self._graph.layer_ops(index, self._checkpoint.layer(index))
        ops = [on_device(op, self._device) for op in listed if isinstance(op, BlockOp)]
        weights: dict[str, QuantizedWeight] = {}
        for position, op in enumerate(ops):
            later = ops[position + 1 :]
            needed = {self._graph.hidden, *(o.qkv if isinstance(o, Attention) else o.x for o in later)}
            if isinstance(op, Linear):
                weight = self._round(op, later, needed, advance)
                weights |= self._named(index, op, weight)
                op = _with_weight(op, weight)
            else:
                for state in self._exact:
                    self._step(op, state, needed)
            for state in self._rounded:
                self._step(op, state, needed)
                if isinstance(op, Linear):
                    advance()
        return weights

    def _round(
        self, op: Linear, later: list[BlockOp], needed: set[Buffer], advance: Callable[[], None]
    ) -> QuantizedWeight:
        """The op's parts side by side, in one order of inputs. Also takes the float model past the op."""
        fit = LinearFit(op)
        for exact, rounded in zip(self._exact, self._rounded, strict=True):
            fit.add(self._step(op, exact, needed), self._fetch(rounded))
            advance()
        weight, hessian = fit.solve()
        del fit  # its sums are as large as the Hessian
        return quantize_matrix(weight, hessian, self._scheme, self._head_hessians(op, later))

    def _head_hessians(self, op: Linear, later: list[BlockOp]) -> Tensor | None:
        if op.out != self._graph.qkv:
            return None
        attention = next(o for o in later if isinstance(o, Attention))
        (output,) = next(o for o in later if isinstance(o, Linear) and o.x == attention.out).parts
        assert isinstance(output.weight, Tensor)
        batches = (state[op.out].to(self._device) for state in self._exact[:ATTENTION_BATCHES])
        return head_hessians(batches, attention, output.weight)

    def _step(self, op: BlockOp, state: Activations, needed: set[Buffer]) -> Activations:
        """Runs `op` and keeps the `needed` buffers. Gives every buffer, on the device."""
        moved = self._fetch(state)
        run_op(op, moved)
        state[op.out] = moved[op.out].to(CPU)
        for buffer in state.keys() - needed:
            del state[buffer]
        return moved

    def _fetch(self, state: Activations) -> Activations:
        return {buffer: values.to(self._device) for buffer, values in state.items()}

    def _named(self, index: int, op: Linear, weight: QuantizedWeight) -> dict[str, QuantizedWeight]:
        graph, linears = self._graph, self._checkpoint.layer_linears(index)
        roles: tuple[Role, ...]
        if op.out == graph.qkv and "qkv" in linears:
            stored_order = torch.cat(self._checkpoint.qkv_outputs()).argsort()
            return {linears["qkv"].name: weight.select_outputs(stored_order)}
        if op.out == graph.qkv:
            roles = ("query", "key", "value")
        elif op.out == graph.expanded:
            roles = ("gate", "up") if op.gated else ("up",)
        else:
            roles = ("output",) if op.x == graph.attended else ("down",)
        return dict(zip((linears[role].name for role in roles), _split(weight, op), strict=True))


def _split(weight: QuantizedWeight, op: Linear) -> list[QuantizedWeight]:
    ends = list(accumulate(part.weight.shape[0] for part in op.parts))
    return [weight.select_outputs(slice(start, end)) for start, end in pairwise([0, *ends])]


def _with_weight(op: Linear, weight: QuantizedWeight) -> Linear:
    """Dequantized once, not for every batch."""
    pairs = zip(op.parts, _split(weight, op), strict=True)
    return replace(
        op, parts=tuple(replace(part, weight=new.dequantize().contiguous()) for part, new in pairs)
    )
