"""What a family file provides, and the config fields that families share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from halfbyte.kernels.ops import Activation
from halfbyte.loaders.blocks import Block
from halfbyte.loaders.config import Config
from halfbyte.loaders.spec import DecoderSpec

MAX_LAYERS = 4096  # the deepest merged models have a few hundred

ACTIVATIONS: Mapping[str, Activation] = {
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


@dataclass(frozen=True, slots=True, kw_only=True)
class BlockNames:
    """The modules that hold one kind of block's weights. Each name follows `Layout.layers` and an index."""

    norm: str
    linears: Mapping[str, str]  # by role; roles that share a name are one fused matrix
    norms: Mapping[str, str] = field(default_factory=dict)
    interleave: int = 1  # how many times a fused matrix's parts take turns, such as once for each head


@dataclass(frozen=True, slots=True, kw_only=True)
class Layout:
    """Where a family keeps its tensors: module names, to which `.weight` or `.qweight` is added."""

    base: str  # comes before every name but the head's; a file saved from the bare decoder omits it
    tokens: str
    positions: str | None = None
    position_offset: int = 0  # the row that holds position 0
    project_in: str | None = None
    layers: str
    blocks: Mapping[type[Block], BlockNames]
    final_norm: str | None
    project_out: str | None = None
    head: str = "lm_head"
    tied: bool  # the head may be absent, and is then the token embeddings
    biased_role: str | None = None  # a linear that has a bias, by which a file that dropped them is known
    transposed: bool = False  # the layers' float matrices are stored as [inputs, outputs]
    affine_norms: bool = True  # False: norms have no tensors


@dataclass(frozen=True, slots=True)
class Family:
    name: str
    model_types: tuple[str, ...]  # as config.json spells them
    describe: Callable[[Config, str], tuple[DecoderSpec, Layout]]  # given a config and one of model_types


def activation(config: Config, key: str, default: str) -> Activation:
    name = config.keyword(key, default)
    if name not in ACTIVATIONS:
        raise config.wrong(key, f"an activation that halfbyte supports ({', '.join(ACTIVATIONS)})")
    return ACTIVATIONS[name]


def layer_count(config: Config, key: str = "num_hidden_layers") -> int:
    if config.count(key) > MAX_LAYERS:
        raise config.wrong(key, f"at most {MAX_LAYERS}")
    return config.count(key)


def even_share(config: Config, total: int, key: str) -> int:
    """`total` divided by the count at `key`, which must leave nothing over."""
    if total % config.count(key):
        raise config.wrong(key, f"a divisor of {total}")
    return total // config.count(key)
