"""Well-known models' shapes with random weights, for timing what is too large to download."""

from dataclasses import dataclass

import torch

from halfbyte.kernels.ops import Activation, Norm, Projection, Rotary
from halfbyte.kernels.packing import packed_length
from halfbyte.kernels.weight import QuantizedWeight
from halfbyte.loaders.blocks import Block, Mlp, SelfAttention
from halfbyte.loaders.blocks.block import BlockWeights
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.families.rope import frequencies
from halfbyte.loaders.spec import DecoderSpec, InputWeights, LayerSpec, LayerWeights, OutputWeights

SHAPES = {
    # family, vocabulary, hidden, MLP, layers, heads, KV heads, rotated dimensions
    "llama-tiny": ("llama", 512, 128, 384, 2, 4, 2, 32),
    "llama-1b": ("llama", 32000, 2048, 5632, 22, 32, 4, 64),
    "llama-7b": ("llama", 32000, 4096, 11008, 32, 32, 32, 128),
    "llama-13b": ("llama", 32000, 5120, 13824, 40, 40, 40, 128),
    "opt-tiny": ("opt", 512, 128, 512, 2, 4, 4, 0),
    "opt-1.3b": ("opt", 50272, 2048, 8192, 24, 32, 32, 0),
    "opt-6.7b": ("opt", 50272, 4096, 16384, 32, 32, 32, 0),
    "gptneox-1.4b": ("gptneox", 50304, 2048, 8192, 24, 16, 16, 32),
    "gptj-1b": ("gptj", 50400, 2048, 8192, 20, 16, 16, 64),
    "gptj-6b": ("gptj", 50400, 4096, 16384, 28, 16, 16, 64),
}


def shape_spec(name: str) -> DecoderSpec:
    if name not in SHAPES:
        raise LoadError(f"there is no shape {name!r}; choose one of {', '.join(SHAPES)}")
    family, vocabulary, hidden, mlp, layers, heads, kv_heads, rotated = SHAPES[name]
    attention = SelfAttention(
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=hidden // heads,
        rotary=Rotary(tuple(frequencies(rotated).tolist()), family == "gptj") if rotated else None,
    )
    activation: Activation = "silu" if family == "llama" else "relu" if family == "opt" else "gelu"
    return DecoderSpec(
        family=family,
        vocab_size=vocabulary,
        hidden_size=hidden,
        layers=(LayerSpec(attention, Mlp(mlp, activation, gated=family == "llama")),) * layers,
        max_position_embeddings=2048,
        norm_kind="rms" if family == "llama" else "layer",
        norm_eps=1e-5,
        parallel_residual=family in ("gptneox", "gptj"),
    )


@dataclass(frozen=True, slots=True)
class RandomWeights:
    """A WeightReader that gives the same weights each time. 16 `bits` are floats."""

    spec: DecoderSpec
    bits: int = 4
    group_size: int = 128  # -1 is per-channel
    act_order: bool = False

    def inputs(self) -> InputWeights:
        spec, random = self.spec, torch.Generator().manual_seed(0)
        is_learned = spec.family == "opt"
        positions = _floats(spec.max_position_embeddings, spec.hidden_size, random) if is_learned else None
        return InputWeights(tokens=_floats(spec.vocab_size, spec.hidden_size, random), positions=positions)

    def layer(self, index: int) -> LayerWeights:
        random = torch.Generator().manual_seed(index + 2)
        return LayerWeights(*(self._block(block, random) for block in self.spec.layers[index]))

    def outputs(self) -> OutputWeights:
        head = _floats(self.spec.vocab_size, self.spec.hidden_size, torch.Generator().manual_seed(1))
        return OutputWeights(norm=self._norm(self.spec.hidden_size), head=Projection(head))

    def _block(self, block: Block, random: torch.Generator) -> BlockWeights:
        shapes = block.linear_shapes(self.spec.hidden_size)
        return BlockWeights(
            self._norm(self.spec.hidden_size),
            {role: self._projection(*shape, random) for role, shape in shapes.items()},
            {role: self._norm(width) for role, width in block.norm_widths(self.spec.hidden_size).items()},
        )

    def _norm(self, width: int) -> Norm:
        ones = torch.ones(width)
        return Norm(self.spec.norm_kind, ones, ones / 100 if self.spec.norm_kind == "layer" else None, 1e-5)

    def _projection(self, outputs: int, inputs: int, random: torch.Generator) -> Projection:
        bias = _floats(1, outputs, random)[0] if self.spec.norm_kind == "layer" else None
        if self.bits == 16:
            return Projection(_floats(outputs, inputs, random), bias)
        group_size = inputs if self.group_size == -1 else self.group_size
        groups = (-(-inputs // group_size), outputs)
        words = torch.empty(packed_length(inputs, self.bits), outputs // 2, dtype=torch.int64)
        codes = words.random_(-(2**63), None, generator=random).view(torch.int32)
        scales = torch.full(groups, 2.0 ** (1 - self.bits) / inputs**0.5, dtype=torch.float16)
        zeros = torch.randint(2, groups, generator=random, dtype=torch.uint8) + (2 ** (self.bits - 1) - 1)
        # GPTQ orders inputs by their statistics, so linears that read the same input share an order.
        order = torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))
        group_index = order // group_size if self.act_order else None
        return Projection(
            QuantizedWeight(codes, scales, zeros, self.bits, inputs, group_size, group_index), bias
        )


def _floats(rows: int, width: int, random: torch.Generator) -> torch.Tensor:
    return torch.empty(rows, width, dtype=torch.float16).uniform_(
        -(width**-0.5), width**-0.5, generator=random
    )
