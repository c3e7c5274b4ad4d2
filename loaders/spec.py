"""A decoder-only transformer as data: its layers' specs, and its weights by role."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple, Protocol, Self

from torch import Tensor

from halfbyte.kernels.ops import Norm, NormKind, Projection, Rotary
from halfbyte.kernels.weight import Weight
from halfbyte.loaders.blocks import Block, LayerInput, SelfAttention
from halfbyte.loaders.blocks.block import STATE_BYTES, BlockWeights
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


@dataclass(frozen=True, slots=True)
class LayerSpec:
    """Iterating gives the two or three blocks that it has."""

    mixer: Block
    feed_forward: Block
    layer_input: Block | None = None

    def __iter__(self) -> Iterator[Block]:
        return filter(None, (self.mixer, self.feed_forward, self.layer_input))


class LongRotary(NamedTuple):
    """LongRoPE's second table, which replaces the first in a context of more than `after` tokens."""

    after: int
    rotary: Rotary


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
    branch_norms: bool = False  # each block's result is normed too, before it is added
    embedding_scale: float = 1.0
    logit_scale: float = 1.0
    logit_cap: float | None = None
    long_rotary: LongRotary | None = None
    headless: bool = False  # it gives its final hidden states in place of logits
    deepstack: bool = False  # more of a picture's features are added to its rows after the first layers
    picture_token: int = 0  # what a picture's rows look up in the tables of tokens
    draft_layer: LayerSpec | None = None  # that of its own draft head, once that is to be run with it

    def for_context(self, context_size: int) -> Self:
        """The spec to run with. Cached keys stay rotated, so the context's size chooses LongRoPE's table."""
        if self.long_rotary is None or context_size <= self.long_rotary.after:
            return self
        layers = tuple(
            replace(layer, mixer=replace(layer.mixer, rotary=self.long_rotary.rotary))
            if isinstance(layer.mixer, SelfAttention)
            else layer
            for layer in self.layers
        )
        return replace(self, layers=layers, long_rotary=None)

    @property
    def layer_input(self) -> LayerInput | None:
        """The first layer's, if the layers have inputs of their own."""
        block = self.layers[0].layer_input
        return block if isinstance(block, LayerInput) else None

    @property
    def layer_groups(self) -> list[range]:
        """The shortest runs of layers that can be on different devices: borrowed KV stays with its lender."""
        starts: list[int] = []
        lenders: dict[str, int] = {}
        for index, layer in enumerate(self.layers):
            mixer = layer.mixer
            if isinstance(mixer, SelfAttention) and mixer.borrows:
                starts = [start for start in starts if start <= lenders[mixer.borrows]]
                continue
            starts.append(index)
            if isinstance(mixer, SelfAttention) and mixer.lends:
                lenders[mixer.lends] = index
        return [range(*ends) for ends in pairwise([*starts, len(self.layers)])]

    @property
    def blocks(self) -> list[Block]:
        return [block for layer in self.layers for block in layer]

    @property
    def linear_shapes(self) -> list[tuple[int, int]]:
        """The outputs and inputs of every layer's linears, less the small ones."""
        return [shape for block in self.blocks for shape in block.linear_shapes(self.hidden_size).values()]

    @property
    def layer_parameters(self) -> int:
        """How many weights the layers' linears hold in all."""
        return sum(outputs * inputs for outputs, inputs in self.linear_shapes)

    @property
    def kv_bytes_per_token(self) -> int:
        return sum(block.kv_bytes_per_token for block in self.blocks) + self.draft_cache.full_bytes

    @property
    def cache(self) -> CacheShape:
        return sum((block.cache for block in self.blocks), self.draft_cache)

    @property
    def draft_cache(self) -> CacheShape:
        """The draft head's keys and values, and the hidden state that it reads next."""
        if self.draft_layer is None:
            return CacheShape()
        return self.draft_layer.mixer.cache + CacheShape(state_bytes=STATE_BYTES * self.hidden_size)


@dataclass(frozen=True, slots=True, kw_only=True)
class LayerInputWeights:
    """The layers' inputs are a mean of a row of `table` and a normed projection of the token's embedding."""

    table: Weight  # [vocab_size or more, layers * width]
    projection: Projection  # [layers * width, hidden_size]
    norm: Norm  # over one layer's width


@dataclass(frozen=True, slots=True, kw_only=True)
class InputWeights:
    tokens: Weight  # [vocab_size, embedding width]
    positions: Weight | None = None  # [max_position_embeddings, hidden_size], row 0 for position 0
    project_in: Projection | None = None
    tied: bool = False  # the head's weight will be this very `tokens`
    layer_inputs: LayerInputWeights | None = None


@dataclass(frozen=True, slots=True)
class LayerWeights:
    """Iterating gives the weights of each block of the LayerSpec."""

    mixer: BlockWeights
    feed_forward: BlockWeights  # GPT-J has one norm, and gives it to both
    layer_input: BlockWeights | None = None

    def __iter__(self) -> Iterator[BlockWeights]:
        return filter(None, (self.mixer, self.feed_forward, self.layer_input))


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
