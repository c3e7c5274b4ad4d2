"""Runs a model's own draft head in the model's program, with the same embeddings, output head and pages.

At each position the head reads that token's embedding and the final hidden state of the position before.
The model's own pass gives the head its keys and values, so a page depends on no later token. The hidden
state of a sequence's last token is one more recurrent state, and so is kept and restored as the others are.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from halfbyte.kernels.batch import Pass
from halfbyte.kernels.ops import (
    Attention,
    Buffer,
    Convolve,
    KeepOutputRows,
    Linear,
    Normalize,
    Op,
    Projection,
    Section,
)
from halfbyte.kernels.weight import QuantizedWeight, held_bits
from halfbyte.loaders.blocks import Block, MixtureOfExperts
from halfbyte.loaders.blocks.block import BlockWeights
from halfbyte.loaders.blocks.experts import EXPERT_PARTS
from halfbyte.loaders.checkpoints.draft_head import DraftCheckpoint, DraftWeights
from halfbyte.loaders.rtn import round_projection
from halfbyte.loaders.spec import (
    DecoderSpec,
    InputWeights,
    LayerSpec,
    LayerWeights,
    OutputWeights,
    WeightReader,
)
from halfbyte.modules.model.graph import DecoderGraph
from halfbyte.modules.model.head import HEAD_BITS


@dataclass(frozen=True, slots=True)
class DraftHead:
    """A head that has been read. Its projection is cut by inputs, since no op joins two buffers."""

    layer: LayerSpec
    weights: DraftWeights  # whose projection reads the embedding alone
    hidden_projection: Projection

    def held_bytes(self, narrow: bool) -> int:
        """Its memory in a backend. `narrow` is as for `held_bits`."""
        parts = [self.weights.projection, self.hidden_projection]
        for own in self.weights.layer:
            parts += [*own.linears.values(), *own.small_linears.values()]
        added_bits = sum(
            math.prod(weight.shape) * (held_bits(weight.bits, narrow, weight.table) - weight.bits)
            for part in parts
            if isinstance(weight := part.weight, QuantizedWeight)
        )
        return sum(part.weight.nbytes for part in parts) + added_bits // 8

    @property
    def bytes_read(self) -> int:
        """For one row."""
        total = float(self.weights.projection.weight.nbytes + self.hidden_projection.weight.nbytes)
        for block, own in zip(self.layer, self.weights.layer, strict=True):
            for role, part in {**own.linears, **own.small_linears}.items():
                total += part.weight.nbytes * (chosen_share(block) if role.startswith(EXPERT_PARTS) else 1)
        return int(total)


def chosen_share(block: Block) -> float:
    """Of a block's routed experts, how much one row reads."""
    return block.num_experts_per_tok / block.num_experts if isinstance(block, MixtureOfExperts) else 0


def read_draft_head(checkpoint: DraftCheckpoint, rounds: bool) -> DraftHead:
    """With `rounds`, its float linears get 8 bits: quantized files often leave the head as it was."""

    def held(part: Projection) -> Projection:
        return round_projection(part, HEAD_BITS, None, search=False) if rounds else part

    def block(own: BlockWeights) -> BlockWeights:
        return replace(own, linears={role: held(part) for role, part in own.linears.items()})

    weights = checkpoint.weights()
    joined = weights.projection.weight
    values = joined.dequantize() if isinstance(joined, QuantizedWeight) else joined
    of_embedding, of_hidden = (half.contiguous() for half in values.chunk(2, dim=1))
    weights = replace(
        weights,
        projection=held(replace(weights.projection, weight=of_embedding)),
        layer=LayerWeights(*map(block, weights.layer)),
    )
    return DraftHead(checkpoint.spec.layers[0], weights, held(Projection(of_hidden)))


class DraftingGraph(DecoderGraph):
    """A decoder and its head. A batch's `Pass` says whose logits it gives."""

    def __init__(self, spec: DecoderSpec, head: DraftHead) -> None:
        super().__init__(spec)
        self._head = head
        self._embedding = Buffer("draft_embedding", spec.hidden_size)
        self.carried = (*self.carried, self._embedding)

    def input_ops(self, weights: InputWeights) -> Iterator[Op]:
        yield from super().input_ops(weights)
        yield Normalize(self.hidden, self._embedding, self._head.weights.embedding_norm)

    def later_ops(self, weights: WeightReader, layers: range) -> Iterator[Op]:
        yield Section((Pass.MODEL,))
        yield from super().later_ops(weights, layers)

    def layer_ops(self, index: int, weights: LayerWeights) -> Iterator[Op]:
        """The head needs every row."""
        return (op for op in super().layer_ops(index, weights) if not isinstance(op, KeepOutputRows))

    def output_ops(self, weights: OutputWeights) -> Iterator[Op]:
        assert weights.norm
        hidden, head, own = self.hidden, self._head, self._head.weights
        previous, stream = Buffer("draft_previous", hidden.width), Buffer("draft_hidden", hidden.width)
        yield Normalize(hidden, hidden, weights.norm)
        yield Section((Pass.MODEL, Pass.FIRST_GUESS))
        yield Convolve(
            hidden, previous, torch.tensor([1.0, 0.0]).repeat(hidden.width, 1)
        )  # delays by a token
        yield Section((Pass.LATER_GUESS,))
        yield Normalize(stream, previous, own.output_norm)  # as the pass before left it

        yield Section(tuple(Pass))
        yield Linear(self._embedding, stream, (own.projection,))
        yield Linear(previous, stream, (head.hidden_projection,), own.hidden_norm, accumulate=True)
        for block, block_weights in zip(head.layer, own.layer, strict=True):
            branch = block.branch(stream, block_weights.norm, block_weights)
            for op in (*branch.ops, *branch.adds):
                yield op
                if isinstance(op, Attention):  # its keys and values are written
                    yield Section((Pass.FIRST_GUESS, Pass.LATER_GUESS))
        yield Normalize(stream, hidden, own.output_norm)

        yield Section(tuple(Pass))
        yield KeepOutputRows((hidden,))
        yield from super().output_ops(replace(weights, norm=None))
