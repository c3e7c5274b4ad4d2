"""A decoder-only transformer as data: its layers' specs, and its weights by role."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from halfbyte.kernels.ops import Norm, NormKind, Projection
from halfbyte.kernels.weight import Weight
from halfbyte.loaders.blocks import Block
from halfbyte.loaders.blocks.block import BlockWeights
from halfbyte.loaders.cache_shape import CacheShape


class ModelShape(Protocol):
    """What is known of every model, whether or not it has a DecoderSpec."""

    @property
    def family(self) -> str: ...

    @property
    def vocab_size(self) -> int: ...

    @property
    def max_position_embeddings(self) -> int: ...

    @property
    def kv_bytes_per_token(self) -> int: ...

    @property
    def cache(self) -> CacheShape: ...


class LayerSpec(NamedTuple):
    mixer: Block
    feed_forward: Block


@dataclass(frozen=True, slots=True, kw_only=True)
class DecoderSpec:
    family: str
    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    max_position_embeddings: int
    norm_kind: NormKind
    norm_eps: float
    post_norm: bool = False  # each norm follows its residual sum, as in OPT-350M
    parallel_residual: bool = False  # the mixer and the feed-forward both read the layer's input
    word_embed_proj_dim: int | None = None  # the embeddings' width, if it is not hidden_size

    @property
    def blocks(self) -> list[Block]:
        return [block for layer in self.layers for block in layer]

    @property
    def linear_shapes(self) -> list[tuple[int, int]]:
        """The outputs and inputs of every layer's linears."""
        return [shape for block in self.blocks for shape in block.linear_shapes(self.hidden_size).values()]

    @property
    def layer_parameters(self) -> int:
        """How many weights the layers' linears hold in all."""
        return sum(outputs * inputs for outputs, inputs in self.linear_shapes)

    @property
    def kv_bytes_per_token(self) -> int:
        return sum(block.kv_bytes_per_token for block in self.blocks)

    @property
    def cache(self) -> CacheShape:
        return sum((block.cache for block in self.blocks), CacheShape())


@dataclass(frozen=True, slots=True, kw_only=True)
class InputWeights:
    tokens: Weight  # [vocab_size, embedding width]
    positions: Weight | None = None  # [max_position_embeddings, hidden_size], row 0 for position 0
    project_in: Projection | None = None
    tied: bool = False  # the head's weight will be this very `tokens`


class LayerWeights(NamedTuple):
    mixer: BlockWeights
    feed_forward: BlockWeights  # GPT-J has one norm, and gives it to both


@dataclass(frozen=True, slots=True, kw_only=True)
class OutputWeights:
    norm: Norm | None
    project_out: Projection | None = None
    head: Projection
    head_mean: Tensor | None = None  # [1, width], which was subtracted from each of the head's rows


class WeightReader(Protocol):
    """A model's weights, read when asked for. It keeps none, so that loading holds one layer at a time."""

    def inputs(self) -> InputWeights: ...

    def layer(self, index: int) -> LayerWeights: ...

    def outputs(self) -> OutputWeights: ...
