"""Gemma 4's third block, which mixes in the layer's share of a token's second embedding."""

from dataclasses import dataclass

from halfbyte.kernels.ops import Activation, Buffer, Linear, Multiply, Norm
from halfbyte.loaders.blocks.block import BaseBlock, BlockWeights, Branch, Shapes


@dataclass(frozen=True, slots=True, kw_only=True)
class LayerInput(BaseBlock):
    """down(activation(gate(x)) * the layer's input). It reads the residual stream with no norm."""

    width: int
    index: int  # of its layer
    layers: int
    activation: Activation

    @property
    def inputs(self) -> Buffer:
        """Every layer's input, side by side."""
        return Buffer("layer_inputs", self.layers * self.width)

    def linear_shapes(self, hidden_size: int) -> Shapes:
        return {"gate": (self.width, hidden_size), "down": (hidden_size, self.width)}

    @property
    def widest_activation(self) -> int:
        return self.inputs.width

    def branch(self, hidden: Buffer, norm: Norm | None, weights: BlockWeights) -> Branch:
        gated = Buffer("layer_input", self.width)
        gate = Linear(hidden, gated, (weights.linears["gate"],), norm, self.activation)
        return Branch(
            (gate, Multiply(gated, self.inputs, self.index * self.width)),
            (Linear(gated, hidden, (weights.linears["down"],), accumulate=True),),
        )
