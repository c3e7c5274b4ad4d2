"""The graph: the forward pass of every family, written once as a stream of fused ops."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from halfbyte.kernels.ops import (
    Buffer,
    KeepOutputRows,
    Linear,
    Lookup,
    Norm,
    Normalize,
    Op,
    Paste,
    Projection,
    Scale,
)
from halfbyte.loaders.adapters import sites
from halfbyte.loaders.blocks import LayerInput
from halfbyte.loaders.blocks.block import BlockWeights, Branch
from halfbyte.loaders.spec import (
    DecoderSpec,
    InputWeights,
    LayerInputWeights,
    LayerWeights,
    OutputWeights,
    WeightReader,
)


class DecoderGraph:
    def __init__(self, spec: DecoderSpec) -> None:
        self.spec = spec
        self.hidden = Buffer("hidden", spec.hidden_size)
        self.embedded = Buffer("embedded", spec.word_embed_proj_dim or spec.hidden_size)
        self.logits = Buffer("logits", spec.hidden_size if spec.headless else spec.vocab_size)
        # The buffers that cross from layer to layer. Of these, layers change `hidden` alone.
        own_inputs = [spec.layer_input.inputs] if spec.layer_input else []
        self.carried: tuple[Buffer, ...] = (self.hidden, *own_inputs)

    def ops(self, weights: WeightReader) -> Iterator[Op]:
        yield from self.input_ops(weights.inputs())
        yield from self.later_ops(weights, range(len(self.spec.layers)))

    def later_ops(self, weights: WeightReader, layers: range) -> Iterator[Op]:
        """The ops from `carried` through these layers, and after the model's last to the logits."""
        for index in layers:
            ops = self.layer_ops(index, sites.with_sites(weights.layer(index), index))
            yield from map(in_half_precision, ops) if self.spec.headless else ops
            if self.spec.deepstack and index + 1 < len(self.spec.layers):  # later no row reads another
                yield Paste(self.hidden, level=index + 1)
        if len(self.spec.layers) - 1 in layers:
            yield from self.output_ops(weights.outputs())

    def input_ops(self, weights: InputWeights) -> Iterator[Op]:
        if weights.project_in is None:
            yield Lookup(self.hidden, weights.tokens, tied=weights.tied)
        else:
            yield Lookup(self.embedded, weights.tokens, tied=weights.tied)
            yield Linear(self.embedded, self.hidden, (replace(weights.project_in, site=sites.PROJECT_IN),))
        if self.spec.embedding_scale != 1:
            yield Scale(self.hidden, self.spec.embedding_scale)
        yield Paste(self.hidden)
        if weights.positions is not None:
            yield Lookup(self.hidden, weights.positions, by_position=True)
        if block := self.spec.layer_input:
            assert weights.layer_inputs
            yield from self._layer_input_ops(block, weights.layer_inputs)

    def layer_ops(self, index: int, weights: LayerWeights) -> Iterator[Op]:
        spec, hidden = self.spec, self.hidden
        waiting: list[Op] = []
        for place, (block, own) in enumerate(zip(spec.layers[index], weights, strict=True)):
            branch = block.branch(hidden, None if spec.post_norm else own.norm, own)
            yield from branch.ops
            if place == 0 and index == len(spec.layers) - 1:
                # Every mixer has seen every row by now, so rows that need no logits have done their work.
                yield KeepOutputRows((*self.carried, *(add.x for add in branch.adds)))
            waiting += self._add_ops(branch, own)
            if place > 0 or not spec.parallel_residual:
                yield from waiting
                waiting = []

    def output_ops(self, weights: OutputWeights) -> Iterator[Op]:
        x, norm, scale = self.hidden, weights.norm, self.spec.logit_scale
        if self.spec.headless:
            assert norm
            yield Normalize(x, self.logits, norm)
            return
        if scale != 1 and norm and weights.project_out is None and weights.head.bias is None:
            norm, scale = _scaled(norm, scale), 1.0
        if weights.project_out is not None:
            yield Linear(x, self.embedded, (replace(weights.project_out, site=sites.PROJECT_OUT),), norm)
            x, norm = self.embedded, None
        yield Linear(x, self.logits, (replace(weights.head, site=sites.HEAD),), norm)
        if weights.head_mean is not None:
            shift, to_every_logit = (
                Buffer("shift", 1),
                torch.ones(self.spec.vocab_size, 1, dtype=torch.float16),
            )
            yield Linear(x, shift, (Projection(weights.head_mean),), norm)
            yield Linear(shift, self.logits, (Projection(to_every_logit),), accumulate=True)
        if scale != 1 or self.spec.logit_cap:
            yield Scale(self.logits, scale, self.spec.logit_cap)

    def _add_ops(self, branch: Branch, weights: BlockWeights) -> Iterator[Op]:
        """The ops that take a block's result into the residual stream."""
        hidden = self.hidden
        if weights.branch_norm is None:
            yield from branch.adds
        else:
            result = Buffer("branch", hidden.width)
            for place, add in enumerate(branch.adds):
                yield replace(add, out=result, accumulate=place > 0)
            yield Normalize(result, hidden, weights.branch_norm, accumulate=True)
        if self.spec.post_norm and weights.norm:
            yield Normalize(hidden, hidden, weights.norm)
        if weights.stream_scale != 1:
            yield Scale(hidden, weights.stream_scale)

    def _layer_input_ops(self, block: LayerInput, weights: LayerInputWeights) -> Iterator[Op]:
        """inputs = (table[token] * sqrt(width) + norm(projection(hidden) / sqrt(hidden_size))) / sqrt(2)."""
        inputs, projected = block.inputs, Buffer("projected", block.inputs.width)
        # Dividing a norm's input by a number is multiplying its eps by that number's square.
        norm = replace(_scaled(weights.norm, 0.5**0.5), eps=weights.norm.eps * self.hidden.width)
        yield Lookup(inputs, weights.table)
        yield Scale(inputs, (block.width / 2) ** 0.5)
        yield Linear(self.hidden, projected, (replace(weights.projection, site=sites.LAYER_INPUTS),))
        yield Normalize(projected, inputs, norm, accumulate=True)


def in_half_precision(op: Op) -> Op:
    """For a model that only reads prompts, where products set the speed and memory does not."""
    return replace(op, half_precision=True) if isinstance(op, Linear) else op


def _scaled(norm: Norm, factor: float) -> Norm:
    bias = None if norm.bias is None else norm.bias.float() * factor
    return replace(norm, weight=norm.weight.float() * factor, bias=bias)
