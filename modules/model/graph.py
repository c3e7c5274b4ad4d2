"""The graph: the forward pass of every family, written once as a stream of fused ops."""

from collections.abc import Iterator

import torch

from halfbyte.kernels.ops import Buffer, KeepOutputRows, Linear, Lookup, Normalize, Op, Projection
from halfbyte.loaders.spec import DecoderSpec, InputWeights, LayerWeights, OutputWeights, WeightReader


class DecoderGraph:
    def __init__(self, spec: DecoderSpec) -> None:
        self.spec = spec
        self.hidden = Buffer("hidden", spec.hidden_size)
        self.embedded = Buffer("embedded", spec.word_embed_proj_dim or spec.hidden_size)
        self.logits = Buffer("logits", spec.vocab_size)

    def ops(self, weights: WeightReader) -> Iterator[Op]:
        yield from self.input_ops(weights.inputs())
        yield from self.later_ops(weights, range(len(self.spec.layers)))

    def later_ops(self, weights: WeightReader, layers: range) -> Iterator[Op]:
        """The ops from `hidden` through these layers, and after the model's last to the logits."""
        for index in layers:
            yield from self.layer_ops(index, weights.layer(index))
        if len(self.spec.layers) - 1 in layers:
            yield from self.output_ops(weights.outputs())

    def input_ops(self, weights: InputWeights) -> Iterator[Op]:
        if weights.project_in is None:
            yield Lookup(self.hidden, weights.tokens, tied=weights.tied)
        else:
            yield Lookup(self.embedded, weights.tokens, tied=weights.tied)
            yield Linear(self.embedded, self.hidden, (weights.project_in,))
        if weights.positions is not None:
            yield Lookup(self.hidden, weights.positions, by_position=True)

    def layer_ops(self, index: int, weights: LayerWeights) -> Iterator[Op]:
        spec, hidden = self.spec, self.hidden
        mixer, feed_forward = (
            block.branch(hidden, None if spec.post_norm else own.norm, own)
            for block, own in zip(spec.layers[index], weights, strict=True)
        )
        yield from mixer.ops
        if index == len(spec.layers) - 1:
            # Every mixer has seen every row by now, so rows that need no logits have done their work.
            yield KeepOutputRows((hidden, mixer.add.x))
        if spec.parallel_residual:
            yield from (*feed_forward.ops, mixer.add, feed_forward.add)
        elif spec.post_norm:
            yield from (mixer.add, Normalize(hidden, hidden, weights.mixer.norm))
            yield from (
                *feed_forward.ops,
                feed_forward.add,
                Normalize(hidden, hidden, weights.feed_forward.norm),
            )
        else:
            yield from (mixer.add, *feed_forward.ops, feed_forward.add)

    def output_ops(self, weights: OutputWeights) -> Iterator[Op]:
        x, norm = self.hidden, weights.norm
        if weights.project_out is not None:
            yield Linear(x, self.embedded, (weights.project_out,), norm)
            x, norm = self.embedded, None
        yield Linear(x, self.logits, (weights.head,), norm)
        if weights.head_mean is not None:
            shift, to_every_logit = (
                Buffer("shift", 1),
                torch.ones(self.spec.vocab_size, 1, dtype=torch.float16),
            )
            yield Linear(x, shift, (Projection(weights.head_mean),), norm)
            yield Linear(shift, self.logits, (Projection(to_every_logit),), accumulate=True)
