"""The forward pass of every family, written once as a list of fused ops."""

from collections.abc import Iterator

import torch
from torch import Tensor

from halfbyte.kernels.backend import Backend, Limits
from halfbyte.kernels.batch import Batch
from halfbyte.kernels.ops import Attention, Buffer, KeepOutputRows, Linear, Lookup, Normalize, Op, Projection
from halfbyte.loaders.spec import DecoderSpec, InputWeights, LayerWeights, OutputWeights, WeightSource


class Decoder:
    def __init__(
        self,
        spec: DecoderSpec,
        weights: WeightSource,
        backend: Backend,
        limits: Limits,
        graph: "DecoderGraph | None" = None,
    ) -> None:
        self.spec = spec
        self.limits = limits
        self.kernels = backend.description
        graph = graph or DecoderGraph(spec)
        self._logits = graph.logits
        self._program = backend.compile(graph.ops(weights), limits)

    @property
    def weight_bytes(self) -> int:
        """The weights that one step reads."""
        return self._program.weight_bytes

    @property
    def rank_bytes(self) -> list[int]:
        """`weight_bytes` for each rank."""
        return [self.weight_bytes]

    def forward(self, batch: Batch) -> Tensor:
        """float32 [outputs, vocab_size]. The caller may change it; the next call overwrites it."""
        self._program.run(batch)
        return self._program.buffer(self._logits)[: len(batch.output_rows)]


class DecoderGraph:
    def __init__(self, spec: DecoderSpec) -> None:
        self.spec = spec
        self.hidden = Buffer("hidden", spec.hidden_size)
        self.embedded = Buffer("embedded", spec.word_embed_proj_dim or spec.hidden_size)
        self.qkv = Buffer("qkv", (spec.num_attention_heads + 2 * spec.num_key_value_heads) * spec.head_dim)
        self.attended = Buffer("attended", spec.num_attention_heads * spec.head_dim)
        self.expanded = Buffer("expanded", spec.intermediate_size)
        self.logits = Buffer("logits", spec.vocab_size)

    def ops(self, weights: WeightSource) -> Iterator[Op]:
        yield from self.input_ops(weights.inputs())
        yield from self.later_ops(weights, range(self.spec.num_hidden_layers))

    def later_ops(self, weights: WeightSource, layers: range) -> Iterator[Op]:
        """From `hidden` through these layers, and after the model's last to the logits."""
        for index in layers:
            yield from self.layer_ops(index, weights.layer(index))
        if self.spec.num_hidden_layers - 1 in layers:
            yield from self.output_ops(weights.outputs())

    def input_ops(self, weights: InputWeights) -> Iterator[Op]:
        if weights.project_in is None:
            yield Lookup(self.hidden, weights.tokens)
        else:
            yield Lookup(self.embedded, weights.tokens)
            yield Linear(self.embedded, self.hidden, (weights.project_in,))
        if weights.positions is not None:
            yield Lookup(self.hidden, weights.positions, by_position=True)

    def layer_ops(self, index: int, layer: LayerWeights) -> Iterator[Op]:
        spec, hidden = self.spec, self.hidden
        attention_norm = None if spec.post_norm else layer.attention_norm
        yield Linear(hidden, self.qkv, (layer.query, self._key(layer), layer.value), attention_norm)
        yield self._attention(index, layer)
        if index == spec.num_hidden_layers - 1:
            # Every key and value is stored by now, so rows that need no logits have done their work.
            yield KeepOutputRows((hidden, self.attended))

        add_attention = Linear(self.attended, hidden, (layer.output,), accumulate=True)
        add_mlp = Linear(self.expanded, hidden, (layer.down,), accumulate=True)
        expand = Linear(
            hidden,
            self.expanded,
            (layer.up,) if layer.gate is None else (layer.gate, layer.up),
            None if spec.post_norm else layer.mlp_norm,
            spec.activation,
            spec.gated,
        )
        if spec.parallel_residual:
            yield from (expand, add_attention, add_mlp)
        elif spec.post_norm:
            yield from (add_attention, Normalize(hidden, hidden, layer.attention_norm))
            yield from (expand, add_mlp, Normalize(hidden, hidden, layer.mlp_norm))
        else:
            yield from (add_attention, expand, add_mlp)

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

    def _key(self, layer: LayerWeights) -> Projection:
        """The key projection without the bias of its unrotated dimensions.

        That bias adds the same to all of a query's scores, so the softmax ignores it. Training lets it drift
        (to 40 in Pythia), and it would then cost 16-bit keys most of their precision.
        """
        if layer.key.bias is None or layer.key_norm is not None:
            return layer.key
        bias = layer.key.bias.reshape(-1, self.spec.head_dim).clone()
        bias[:, 2 * len(self.spec.rotary.frequencies) if self.spec.rotary else 0 :] = 0
        return Projection(layer.key.weight, bias.flatten())

    def _attention(self, index: int, layer: LayerWeights) -> Attention:
        spec = self.spec
        return Attention(
            self.qkv,
            self.attended,
            spec.num_attention_heads,
            spec.num_key_value_heads,
            spec.head_dim,
            spec.attention_scales[index] if spec.attention_scales else spec.head_dim**-0.5,
            spec.rotary,
            layer.query_norm,
            layer.key_norm,
            spec.sliding_windows[index] if spec.sliding_windows else None,
        )
