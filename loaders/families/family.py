"""What a family file provides, and the config fields that families share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from halfbyte.kernels.ops import Activation
from halfbyte.loaders.blocks import Block
from halfbyte.loaders.config import Config
from halfbyte.loaders.spec import DecoderSpec, LayerSpec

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


class Stacks(NamedTuple):
    """The tensors that hold a layer's experts, [experts, outputs, inputs] or with the last two swapped."""

    gate_up: str
    down: str
    alternating: bool = False  # the gate's and up's outputs take turns, and otherwise the gate's come first


@dataclass(frozen=True, slots=True, kw_only=True)
class BlockNames:
    """Where one kind of block's weights are, by role. Each name follows `Layout.layers` and an index."""

    norm: str | None
    # Modules, small ones too. Roles that share a name are one fused matrix, and {} is an expert's number.
    linears: Mapping[str, str]
    norms: Mapping[str, str] = field(default_factory=dict)  # modules
    tensors: Mapping[str, str] = field(default_factory=dict)  # whole names
    branch_norm: str | None = None
    plain_norms: bool = False  # `Layout.norm_offset` does not apply to `norms`
    # By a fused matrix's name, how many times its parts take turns, such as once for each head.
    interleave: Mapping[str, int] = field(default_factory=dict)
    # Other names for some of `linears`. Each set is used if the file has its first module.
    alternatives: tuple[Mapping[str, str], ...] = ()
    stacks: tuple[Stacks, ...] = ()  # the ways in which a file may hold all the experts together

    def module(self, role: str) -> str:
        part, _, expert = role.partition(".")
        return self.linears[part].format(expert)


class LayerInputNames(NamedTuple):
    """The modules of `LayerInputWeights`."""

    table: str
    projection: str
    norm: str
    rows: int  # of the table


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
    norm_offset: float = 0.0  # is added to the norms' weights
    layer_scale: str | None = None  # a tensor of one value in each layer, which multiplies its output
    layer_inputs: LayerInputNames | None = None
    spare: tuple[str, ...] = ()  # how the names of unused tensors begin after `layers`, such as "46."
    draft_layer: LayerSpec | None = None  # what the `mtp.` tensors are, in a file that has them


@dataclass(frozen=True, slots=True)
class Family:
    name: str
    model_types: tuple[str, ...]  # as config.json spells them
    describe: Callable[[Config, str], tuple[DecoderSpec, Layout]]  # given a config and one of model_types
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for the keys that a config leaves out
    nested: tuple[str, ...] = ()  # the model types that have towers, and their decoder in `text_config`
    falls_back: bool = True  # a config that `describe` does not support goes to transformers


def activation(config: Config, key: str, default: str) -> Activation:
    name = config.keyword(key, default)
    if name not in ACTIVATIONS:
        raise config.unsupported(key, f"an activation that halfbyte supports ({', '.join(ACTIVATIONS)})")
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
