"""Measures how large each input of each linear is, on a few tokens, while a model's layers are read.

A few inputs are far larger than the rest whatever the text, so tokens spread over the vocabulary find them
as well as prose does. A sequence's first token brings the largest of all.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.batch import Batch, Span
from halfbyte.kernels.ops import Attention, Buffer, Callback, Expert, Experts, Linear, Op, Projection
from halfbyte.kernels.reference import functions
from halfbyte.kernels.reference.backend import ReferenceProgram
from halfbyte.loaders.adapters import sites
from halfbyte.loaders.rtn import CHUNK_WEIGHTS
from halfbyte.loaders.spec import DecoderSpec, InputWeights, LayerWeights
from halfbyte.loaders.table_rounding import Map
from halfbyte.modules.model.graph import DecoderGraph

SEQUENCES, TOKENS = 2, 16  # in each; they fit one page
DAMPING = 0.25  # of the median input's mean square, which is added to every input's
GOLDEN_RATIO = 0.6180339887498949  # its multiples spread evenly, with no period

Importance = dict[str | None, Tensor]  # float32 [inputs], by a linear's site


def probe_tokens(spec: DecoderSpec, opening: Sequence[int]) -> list[list[int]]:
    """The first sequence starts with `opening`."""
    length = min(TOKENS, spec.max_position_embeddings)
    spread = (int(row * GOLDEN_RATIO % 1 * spec.vocab_size) for row in range(1, SEQUENCES * length + 1))
    tokens = [*opening, *spread]
    return [tokens[n * length :][:length] for n in range(SEQUENCES)]


class Probe:
    """The float model's activations for those tokens, which pass through one layer after another."""

    def __init__(self, spec: DecoderSpec, opening: Sequence[int], weights: InputWeights) -> None:
        sequences = probe_tokens(spec, opening)
        self._batch = Batch.of([Span(own, 0, [n], len(own), slot=n) for n, own in enumerate(sequences)])
        self._limits = Limits(len(self._batch.tokens), len(sequences[0]), pages=SEQUENCES, slots=SEQUENCES)
        self._graph = DecoderGraph(spec)
        self._carried: dict[Buffer, Tensor] = {}
        self._lenders: dict[str, tuple[Attention, Tensor]] = {}  # each with its input
        self.layers_done = 0
        self._run(self._graph.input_ops(weights), map)

    def through(self, weights: LayerWeights, each: Map) -> Importance:
        """Runs the next layer, and gives the importance of its linears' inputs."""
        index = self.layers_done
        self.layers_done += 1
        return self._run(self._graph.layer_ops(index, sites.with_sites(weights, index)), each)

    def _run(self, ops: Iterable[Op], each: Map) -> Importance:
        importance: Importance = {}

        def multiply(op: Linear | Experts, out: Tensor) -> None:
            x = functions.normalize(program.buffer(op.x), op.norm)
            if isinstance(op, Linear):
                result = _linear(x, op, importance, each)
            else:
                result = _experts(x, program.buffer(op.logits), op, importance, each)
            out.copy_(out + result if op.accumulate else result)

        steps = [Callback(buffer, _writer(values)) for buffer, values in self._carried.items()]
        program = ReferenceProgram([*steps, *self._watched(ops, multiply)], self._limits)
        program.run(self._batch)
        self._carried = {buffer: program.buffer(buffer) for buffer in self._graph.carried}
        return importance

    def _watched(self, ops: Iterable[Op], multiply: Callable[..., None]) -> Iterator[Op]:
        """The ops, with `multiply` for the products. Borrowed keys and values are made again from a copy."""
        for op in ops:
            if isinstance(op, Linear | Experts):
                yield Callback(op.out, partial(multiply, op))
                continue
            if isinstance(op, Attention) and op.lends:
                yield Callback(op.qkv, partial(self._keep, op.lends, op))
            elif isinstance(op, Attention) and op.borrows:
                lender, qkv = self._lenders[op.borrows]
                yield from (Callback(lender.qkv, _writer(qkv)), lender)
            yield op

    def _keep(self, name: str, lender: Attention, qkv: Tensor) -> None:
        self._lenders[name] = lender, qkv.clone()


def _writer(values: Tensor) -> Callable[[Tensor], None]:
    def write(buffer: Tensor) -> None:
        buffer.copy_(values)

    return write


def _linear(x: Tensor, op: Linear, importance: Importance, each: Map) -> Tensor:
    importance |= dict.fromkeys((part.site for part in op.parts), _importance(x))
    return functions.linear(x, replace(op, norm=None), project=partial(_project, each=each))


def _experts(x: Tensor, logits: Tensor, op: Experts, importance: Importance, each: Map) -> Tensor:
    """Every expert is measured on every row, since most would be chosen by too few."""

    def run(expert: Expert) -> tuple[Tensor, Tensor]:
        expanded = functions.expand(x, expert, op)
        return _importance(expanded), _project(expanded, expert.down, map)

    chosen, weights = functions.route(logits, op.routing)
    shares = torch.zeros_like(logits).scatter_(1, chosen, weights)
    inward, total = _importance(x), x.new_zeros(len(x), op.out.width)
    for expert, share, (outward, result) in zip(op.experts, shares.T, each(run, op.experts), strict=True):
        importance |= {expert.gate.site: inward, expert.up.site: inward, expert.down.site: outward}
        total += result * share[:, None]
    return total


def _project(x: Tensor, part: Projection, each: Map) -> Tensor:
    """A few outputs at a time, so that no matrix is ever whole in float32."""
    if not isinstance(part.weight, Tensor):
        return functions.project(x, part)
    chunks = part.weight.split(max(1, CHUNK_WEIGHTS // x.shape[1]))
    result = torch.cat(list(each(lambda rows: rows.float() @ x.T, chunks))).T
    return result if part.bias is None else result + part.bias.float()


def _importance(x: Tensor) -> Tensor:
    """Relative to the median of the inputs that fire. Activations that overflowed tell nothing."""
    squares = x.square().mean(0)
    relative = squares / squares[squares > 0].median()
    return relative.clamp_(max=1e12) + DAMPING if relative.isfinite().all() else torch.ones_like(squares)
