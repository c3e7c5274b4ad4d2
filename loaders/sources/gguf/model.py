"""The model in a GGUF, checked whole without torch, so that a bad file is refused before a worker starts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.gguf.architectures import ARCHITECTURES, Architecture
from halfbyte.loaders.sources.gguf.cursor import shown
from halfbyte.loaders.sources.gguf.header import Header, TensorEntry
from halfbyte.loaders.sources.gguf.modules import Module
from halfbyte.loaders.sources.gguf.settings import Settings, Sizes
from halfbyte.loaders.sources.gguf.shards import read_shards
from halfbyte.loaders.sources.gguf.stored import StoredTensors

COMPANIONS = {
    "projector": "a projector (mmproj) for pictures or sound",
    "adapter": "a LoRA adapter",
    "imatrix": "an importance matrix (imatrix)",
    "vocabulary": "a vocabulary with no weights",
}
ROTATED_WEIGHTS = "prism.hadamard."


class StoredModule(NamedTuple):
    own_name: str  # the file's
    module: Module
    entries: Mapping[str, TensorEntry]  # by suffix: weight, bias and scale


@dataclass(frozen=True, slots=True)
class GgufModel:
    headers: Sequence[Header]
    sizes: Sizes
    config: Mapping[str, Any]  # in Hugging Face's words
    modules: Mapping[str, StoredModule]  # by Hugging Face's names
    ignored: Sequence[str]  # keys of its architecture that change nothing here


def read_model(path: Path) -> GgufModel:
    """The model that a file or a shard belongs to. Errors use the file's own names for keys and tensors."""
    headers = read_shards(path)
    first = headers[0]
    architecture = _architecture(first)
    settings, stored = Settings(first), StoredTensors(headers)
    settings.refuse_features()
    sizes = Sizes.read(settings, stored.embedding_rows())
    config = architecture.config(settings, sizes, stored)
    ignored = settings.unread()
    config |= {"vocab_size": sizes.tokens, "tie_word_embeddings": "output.weight" not in stored}
    for key in ("bos_token_id", "eos_token_id"):
        token = first.metadata.integer(f"tokenizer.ggml.{key}")
        config[key] = token if token is not None and 0 <= token < sizes.tokens else None
    modules = dict(_modules(architecture, sizes, stored))
    stored.refuse_rest(sizes.layers)
    return GgufModel(headers, sizes, config, modules, ignored)


def _architecture(header: Header) -> Architecture:
    """The architecture of a file that holds a model of ours."""
    path, name = header.path, header.architecture
    if header.kind != "model":
        raise LoadError(f"{path} is {COMPANIONS[header.kind]}, not a model; name the model's own GGUF")
    if name is None:
        raise LoadError(f"{path} names no general.architecture; download or convert it again")
    if name not in ARCHITECTURES:
        raise LoadError(
            f"{path} has the architecture {shown(name)}, which halfbyte does not run from a GGUF; "
            f"it runs {', '.join(ARCHITECTURES)}"
        )
    for key in header.metadata:
        if key.startswith(ROTATED_WEIGHTS):
            raise LoadError(
                f"{path} has {shown(key)}: its weights are rotated, which halfbyte does not support; "
                "get another quantization, such as Q4_K_M"
            )
    return ARCHITECTURES[name]


def _modules(
    architecture: Architecture, sizes: Sizes, stored: StoredTensors
) -> Iterator[tuple[str, StoredModule]]:
    for own_name, module in architecture.outer.items():
        yield module.name, _take(stored, own_name, module, sizes, has_bias=f"{own_name}.bias" in stored)
    layers = range(sizes.layers)
    if "attn_qkv" not in architecture.layer:
        for index in layers:
            stored.split_qkv(f"blk.{index}.", sizes)
    # A bias that any layer has, every layer must have.
    biased = {role for role in architecture.layer for index in layers if f"blk.{index}.{role}.bias" in stored}
    for index in layers:
        for role, module in architecture.layer.items():
            found = _take(stored, f"blk.{index}.{role}", module, sizes, has_bias=role in biased)
            yield f"{architecture.layers}.{index}.{module.name}", found


def _take(stored: StoredTensors, name: str, module: Module, sizes: Sizes, *, has_bias: bool) -> StoredModule:
    shape, shapes = tuple(getattr(sizes, size) for size in module.shape), {}
    if not module.optional or f"{name}.weight" in stored:
        shapes["weight"] = shape
        if module.linear and f"{name}.scale" in stored:
            shapes["scale"] = (1,)
    if module.bias == "always" or (module.bias == "optional" and has_bias):
        shapes["bias"] = shape[:1]
    return StoredModule(name, module, {key: stored.take(f"{name}.{key}", shapes[key]) for key in shapes})
