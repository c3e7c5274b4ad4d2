"""Well-known models' shapes with random weights, for timing what is too large to download."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from halfbyte.kernels.ops import Activation, Norm, Projection, Rotary
from halfbyte.kernels.packing import packed_length
from halfbyte.kernels.weight import QuantizedWeight, Weight
from halfbyte.loaders.blocks import Block, MixtureOfExperts, Mlp, SelfAttention
from halfbyte.loaders.blocks.block import BlockWeights
from halfbyte.loaders.config import Config
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.families import describe_model
from halfbyte.loaders.families.rope import frequencies
from halfbyte.loaders.spec import DecoderSpec, InputWeights, LayerSpec, LayerWeights, OutputWeights

DENSE_SIZES = {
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
QWEN3_30B_A3B = {
    "model_type": "qwen3_moe",
    "vocab_size": 151936,
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
}
QWEN3_5_4B = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 2560,
    "intermediate_size": 9216,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "max_position_embeddings": 262144,
    "rope_theta": 1e7,
    "tie_word_embeddings": True,
}
GEMMA3_4B = {
    "model_type": "gemma3_text",
    "vocab_size": 262208,
    "hidden_size": 2560,
    "intermediate_size": 10240,
    "num_hidden_layers": 34,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "sliding_window": 1024,
    "max_position_embeddings": 131072,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    "tie_word_embeddings": True,
}
GPT_OSS_20B = {
    "model_type": "gpt_oss",
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 24,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "max_position_embeddings": 131072,
}
# A name that ends in a number and an l has only that many layers, so as to fit in 5 GB at 4 bits.
CONFIGS: Mapping[str, Mapping[str, Any]] = {
    "qwen3-30b-a3b": QWEN3_30B_A3B,
    "qwen3-30b-a3b-12l": QWEN3_30B_A3B | {"num_hidden_layers": 12},
    "qwen3.5-4b": QWEN3_5_4B,
    "gemma3-4b": GEMMA3_4B,
    "gpt-oss-20b": GPT_OSS_20B,
    "gpt-oss-20b-8l": GPT_OSS_20B | {"num_hidden_layers": 8},
}
SHAPES = (*DENSE_SIZES, *CONFIGS)
LOG_DECAY = -3.0  # DeltaNet's state then lasts tens of tokens


def is_tied(name: str) -> bool:
    """Whether a shape's head is its token table."""
    return bool(CONFIGS.get(name, {}).get("tie_word_embeddings"))


def shape_spec(name: str) -> DecoderSpec:
    if name not in SHAPES:
        raise LoadError(f"there is no shape {name!r}; choose one of {', '.join(SHAPES)}")
    if name in CONFIGS:
        return describe_model(Config(name, CONFIGS[name]), name).spec
    family, vocabulary, hidden, mlp, layers, heads, kv_heads, rotated = DENSE_SIZES[name]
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
        tokens = _floats(spec.vocab_size, spec.hidden_size, random)
        if any(isinstance(block, MixtureOfExperts) for block in spec.blocks):
            # Attention makes rows alike. Unless a token outweighs that, all would choose the same experts.
            tokens *= 4 * spec.hidden_size**0.5
        return InputWeights(tokens=tokens, positions=positions)

    def layer(self, index: int) -> LayerWeights:
        random = torch.Generator().manual_seed(index + 2)
        return LayerWeights(*(self._block(block, random) for block in self.spec.layers[index]))

    def outputs(self, head: Weight | None = None) -> OutputWeights:
        """`head` is the token table, if the two are tied."""
        if head is None:
            head = _floats(self.spec.vocab_size, self.spec.hidden_size, torch.Generator().manual_seed(1))
        return OutputWeights(norm=self._norm(self.spec.hidden_size), head=Projection(head))

    def _block(self, block: Block, random: torch.Generator) -> BlockWeights:
        hidden = self.spec.hidden_size
        return BlockWeights(
            self._norm(hidden),
            {role: self._projection(*shape, random) for role, shape in block.linear_shapes(hidden).items()},
            {role: self._norm(width) for role, width in block.norm_widths(hidden).items()},
            {role: Projection(_floats(*shape, random)) for role, shape in block.small_shapes(hidden).items()},
            {role: _tensor(role, shape, random) for role, shape in block.tensor_shapes(hidden).items()},
            self._norm(hidden) if self.spec.branch_norms else None,
        )

    def _norm(self, width: int) -> Norm:
        ones = torch.ones(width)
        return Norm(self.spec.norm_kind, ones, ones / 100 if self.spec.norm_kind == "layer" else None, 1e-5)

    def _projection(self, outputs: int, inputs: int, random: torch.Generator) -> Projection:
        is_biased = self.spec.norm_kind == "layer" or self.spec.family == "gpt_oss"
        bias = _floats(1, outputs, random)[0] if is_biased else None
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


def _tensor(role: str, shape: tuple[int, ...], random: torch.Generator) -> torch.Tensor:
    return torch.full(shape, LOG_DECAY) if role == "log_decay" else torch.randn(shape, generator=random) / 2


def _floats(rows: int, width: int, random: torch.Generator) -> torch.Tensor:
    return torch.empty(rows, width, dtype=torch.float16).uniform_(
        -(width**-0.5), width**-0.5, generator=random
    )
