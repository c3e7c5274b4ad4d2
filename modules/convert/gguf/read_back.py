"""Gives a planned file's settings to the GGUF reader.

That yields the file's tensors with their names and orders, and shows whether it would be the same model.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass, replace
from typing import Any, NamedTuple

from halfbyte.loaders.blocks import Block, DeltaNet, MixtureOfExperts, SelfAttention
from halfbyte.loaders.checkpoints.native import NativeCheckpoint
from halfbyte.loaders.config import Config
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.families import describe_model
from halfbyte.loaders.families.family import Layout
from halfbyte.loaders.ggml_types import TYPES_BY_NAME
from halfbyte.loaders.sources.gguf.architectures import ARCHITECTURES
from halfbyte.loaders.sources.gguf.architectures.architecture import Description
from halfbyte.loaders.sources.gguf.header import Header, TensorEntry
from halfbyte.loaders.sources.gguf.metadata import Metadata
from halfbyte.loaders.sources.gguf.settings import Settings
from halfbyte.loaders.sources.gguf.sizes import Sizes
from halfbyte.loaders.sources.gguf.stored import StoredTensors
from halfbyte.loaders.spec import DecoderSpec
from halfbyte.modules.convert.gguf.architectures import unwritable
from halfbyte.modules.convert.gguf.settings import FileSettings, blocks_of

# Fields of a spec that do not change its results for text. `cycled` is undone by the order of the rows.
IGNORED = frozenset({"family", "deepstack", "picture_token", "grid_pairs", "stated", "cycled"})
GELUS = frozenset({"gelu", "gelu_tanh"})  # a file does not say which, and they differ by under 0.001
TOLERANCE = 1e-5


class ReadBack(NamedTuple):
    description: Description
    layout: Layout  # the family's, in which the description's names are


class _PlannedTensors(StoredTensors):
    def __init__(self, header: Header, divisors: Mapping[str, list[float]]) -> None:
        super().__init__([header])
        self._divisors = divisors

    def take_divisors(self, name: str, count: int) -> list[float]:
        return self._divisors[name]


def read_back(checkpoint: NativeCheckpoint, settings: FileSettings) -> ReadBack:
    """Raises ConvertError if the file would not be the checkpoint's model."""
    name, spec, path = settings.architecture, checkpoint.spec, checkpoint.source.path
    keys = dict(settings.keys)
    if any(block.cycled for block in blocks_of(spec, DeltaNet)):
        if name == "qwen3next":
            raise unwritable(checkpoint, "its value heads take turns, which those of qwen3next do not")
        keys["ssm.v_head_reordered"] = False  # they are in the file's order already
    values = {"general.architecture": name, **{f"{name}.{key}": value for key, value in keys.items()}}
    entry = TensorEntry((1,), TYPES_BY_NAME["F32"], path, 0)
    entries = dict.fromkeys((*settings.divisors, *_telling_tensors(spec)), entry)
    header, architecture = Header(path, Metadata(path, values), entries, 0), ARCHITECTURES[name]
    try:
        stated = Settings(header)
        sizes = Sizes.read(stated, spec.vocab_size, drafts=False, kv_by_layer=architecture.kv_by_layer)
        description = architecture.describe(stated, sizes, _PlannedTensors(header, settings.divisors))
        config = Config(str(path), description.config | {"vocab_size": spec.vocab_size})
        read, layout, _ = describe_model(config, checkpoint.name)
    except LoadError as error:
        raise unwritable(checkpoint, str(error).removeprefix(f"{path}: ")) from error
    for field, own, other in _differences(_plain(spec), _plain(read), ""):
        raise unwritable(checkpoint, f"its {field} is {own}, and in llama.cpp's {name} that would be {other}")
    return ReadBack(description, layout)


def _telling_tensors(spec: DecoderSpec) -> Iterator[str]:
    """The tensors from whose presence the reader learns a setting."""
    for index, layer in enumerate(spec.layers):
        mixer, prefix = layer.mixer, f"blk.{index}."
        if isinstance(mixer, DeltaNet):
            yield f"{prefix}ssm_out.weight"
        if isinstance(mixer, SelfAttention):
            yield from [f"{prefix}attn_q_norm.weight"] * mixer.qk_norm
            yield from [f"{prefix}attn_v.weight"] * (not mixer.keys_as_values)
        if isinstance(layer.feed_forward, MixtureOfExperts):
            yield f"{prefix}exp_probs_b.bias"  # llama.cpp needs it in the architectures that may have it


def _plain(spec: DecoderSpec) -> DecoderSpec:
    """The spec with one spelling for what has several."""

    def plain(block: Block) -> Block:
        if isinstance(block, MixtureOfExperts) and block.groups == block.chosen_groups:
            return replace(block, groups=1, chosen_groups=1)
        if not isinstance(block, SelfAttention):
            return block
        window = min(block.sliding_window or math.inf, spec.max_position_embeddings)
        return replace(block, scale=block.scale or block.head_dim**-0.5, sliding_window=int(window))

    layers = (
        replace(one, mixer=plain(one.mixer), feed_forward=plain(one.feed_forward)) for one in spec.layers
    )
    return replace(spec, layers=tuple(layers))


def _differences(own: Any, other: Any, field: str) -> Iterator[tuple[str, str, str]]:
    """Each field in which two specs differ, such as layers[0].mixer.scale, with both of its values."""
    if own == other:
        return
    if is_dataclass(own) and type(own) is type(other):
        for name in (one.name for one in fields(own) if one.name not in IGNORED):
            yield from _differences(getattr(own, name), getattr(other, name), f"{field}.{name}".lstrip("."))
    elif isinstance(own, tuple) and isinstance(other, tuple) and len(own) == len(other):
        for index, pair in enumerate(zip(own, other, strict=True)):
            yield from _differences(*pair, f"{field}[{index}]")
    elif isinstance(own, float) and isinstance(other, float):
        if not math.isclose(own, other, rel_tol=TOLERANCE):
            yield field, f"{own:.6g}", f"{other:.6g}"
    elif not {own, other} <= GELUS:
        yield field, _shown(own), _shown(other)


def _shown(value: object) -> str:
    return type(value).__name__ if is_dataclass(value) else str(value).lower()
