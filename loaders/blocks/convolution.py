"""LFM2's short convolution mixer: output(output_gate(x) * convolve(input_gate(x) * input(x)))."""

from dataclasses import dataclass

from halfbyte.kernels.ops import Buffer, Convolve, Linear, Multiply, Norm
from halfbyte.loaders.blocks.block import STATE_BYTES, BaseBlock, BlockWeights, Branch, Shapes, TensorShapes
from halfbyte.loaders.cache_shape import CacheShape


@dataclass(frozen=True, slots=True, kw_only=True)
class ShortConvolution(BaseBlock):
    channels: int
    taps: int
    bias: bool = False

    def linear_shapes(self, hidden_size: int) -> Shapes:
        inward = dict.fromkeys(("input_gate", "output_gate", "input"), (self.channels, hidden_size))
        return inward | {"output": (hidden_size, self.channels)}

    def tensor_shapes(self, hidden_size: int) -> TensorShapes:
        bias = {"bias": (self.channels,)} if self.bias else {}
        return {"taps": (self.channels, self.taps), **bias}

    @property
    def cache(self) -> CacheShape:
        return CacheShape(state_bytes=STATE_BYTES * self.channels * (self.taps - 1))

    @property
    def widest_activation(self) -> int:
        return self.channels

    def branch(self, hidden: Buffer, norm: Norm | None, weights: BlockWeights) -> Branch:
        linears = weights.linears
        gated, convolved, gate = (Buffer(name, self.channels) for name in ("gated", "convolved", "gate"))
        ops = (
            Linear(hidden, gated, (linears["input_gate"], linears["input"]), norm, gated=True),
            Linear(hidden, gate, (linears["output_gate"],), norm),
            Convolve(gated, convolved, weights.tensors["taps"], weights.tensors.get("bias")),
            Multiply(convolved, gate),
        )
        return Branch(ops, (Linear(convolved, hidden, (linears["output"],), accumulate=True),))
