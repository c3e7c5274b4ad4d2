"""An encoder's forward pass as a stream of ops, and the runner that holds it."""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from halfbyte.kernels.backend import Backend, Limits
from halfbyte.kernels.batch import Batch
from halfbyte.kernels.ops import Buffer, EncoderAttention, KeepOutputRows, Linear, Lookup, Normalize, Op
from halfbyte.kernels.weight import Weight
from halfbyte.loaders.checkpoints.checkpoint import Quantization
from halfbyte.loaders.checkpoints.encoder import EncoderCheckpoint
from halfbyte.loaders.spec import LayerWeights
from halfbyte.modules.model.graph import in_half_precision
from halfbyte.modules.model.rounding.readers import round_layer


class EncoderRunner:
    """A Runner that gives final hidden states in place of logits. A step holds whole sequences.

    A token of type t at position p has `t * limits.max_positions + p` in the batch's `positions`, so that one
    lookup adds both embeddings.
    """

    def __init__(
        self, checkpoint: EncoderCheckpoint, rounding: Quantization | None, backend: Backend, limits: Limits
    ) -> None:
        self.spec = checkpoint.spec
        rows = max(limits.max_rows, limits.max_positions)
        self.limits = Limits(rows, limits.max_positions, pages=0)
        self.profile = backend.profile
        self.kernels = backend.description
        self._hidden = Buffer("hidden", self.spec.hidden_size)
        ops = map(in_half_precision, self._ops(checkpoint, rounding))
        if is_widened(checkpoint, backend):
            ops = map(_widened, ops)
        self._program = backend.compile(ops, self.limits)
        self.weight_bytes = self._program.weight_bytes

    def transfer(self) -> None:
        """An encoder keeps nothing between steps."""

    def forward(self, batch: Batch) -> Tensor:
        self._program.run(batch)
        return self._program.buffer(self._hidden)[: len(batch.output_rows)]

    def _ops(self, checkpoint: EncoderCheckpoint, rounding: Quantization | None) -> Iterator[Op]:
        spec, hidden = self.spec, self._hidden
        positions = dense(checkpoint.table("position"))[spec.position_offset :][: self.limits.max_positions]
        types = dense(checkpoint.table("token_type"))[:2]
        yield Lookup(hidden, checkpoint.table("word"))
        yield Lookup(hidden, (types[:, None] + positions).flatten(0, 1), by_position=True)
        yield Normalize(hidden, hidden, checkpoint.input_norm())
        for index in range(spec.num_hidden_layers):
            weights = checkpoint.layer(index)
            if rounding:
                weights = round_layer(weights, rounding)
            yield from self._layer_ops(weights, is_last=index == spec.num_hidden_layers - 1)

    def _layer_ops(self, weights: LayerWeights, is_last: bool) -> Iterator[Op]:
        hidden, heads, linears = self._hidden, self.spec.num_attention_heads, weights.mixer.linears
        qkv, attended = Buffer("qkv", 3 * hidden.width), Buffer("attended", hidden.width)
        assert weights.mixer.norm and weights.feed_forward.norm
        # The softmax ignores the keys' bias, which would cost 16-bit keys precision.
        key = replace(linears["key"], bias=None)
        yield Linear(hidden, qkv, (linears["query"], key, linears["value"]))
        yield EncoderAttention(qkv, attended, heads, (hidden.width // heads) ** -0.5)
        if is_last:
            yield KeepOutputRows((hidden, attended))
        yield Linear(attended, hidden, (linears["output"],), accumulate=True)
        yield Normalize(hidden, hidden, weights.mixer.norm)
        yield from self.spec.mlp.linear_ops(hidden, None, weights.feed_forward)
        yield Normalize(hidden, hidden, weights.feed_forward.norm)


def is_widened(checkpoint: EncoderCheckpoint, backend: Backend) -> bool:
    """Whether an 8-bit GGUF's linears are held in 16 bits.

    The CPU would round their inputs to 8 bits, which loses more than the file itself has. Encoders are small.
    """
    stored = checkpoint.quantization
    return backend.name == "cpu" and stored.format == "gguf" and stored.bits == 8


def _widened(op: Op) -> Op:
    if not isinstance(op, Linear):
        return op
    return replace(op, parts=tuple(replace(part, weight=dense(part.weight).half()) for part in op.parts))


def dense(weight: Weight) -> Tensor:
    """A small weight in float32."""
    return weight.float() if isinstance(weight, Tensor) else weight.dequantize().float()
