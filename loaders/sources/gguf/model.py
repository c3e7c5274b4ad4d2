"""The model in a GGUF, checked whole without torch, so that a bad file is refused before a worker starts."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.gguf.architectures import ARCHITECTURES
from halfbyte.loaders.sources.gguf.architectures.architecture import Architecture, Description
from halfbyte.loaders.sources.gguf.cursor import shown
from halfbyte.loaders.sources.gguf.header import Header
from halfbyte.loaders.sources.gguf.modules import Fusion, Module, Modules
from halfbyte.loaders.sources.gguf.settings import Settings
from halfbyte.loaders.sources.gguf.shards import read_shards
from halfbyte.loaders.sources.gguf.sizes import Sizes
from halfbyte.loaders.sources.gguf.stored import StoredTensors, View

COMPANIONS = {
    "projector": "a projector (mmproj) for pictures or sound",
    "adapter": "a LoRA adapter",
    "imatrix": "an importance matrix (imatrix)",
    "vocabulary": "a vocabulary with no weights",
}
ROTATED_WEIGHTS = "prism.hadamard."
SUPPRESSED_TOKENS = "tokenizer.ggml.suppress_tokens"
# Tensors in which a converter may have put several modules' rows, one module after another.
MERGED = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}


class StoredModule(NamedTuple):
    own_name: str  # the file's
    module: Module
    views: Mapping[str, View]  # by suffix: .weight, .bias and .scale, or none for a single tensor


@dataclass(frozen=True, slots=True)
class GgufModel:
    headers: Sequence[Header]
    config: Mapping[str, Any]  # in Hugging Face's words
    modules: Mapping[str, StoredModule]  # by Hugging Face's names
    ignored: Sequence[str]  # keys that change nothing here
    draft_modules: Callable[[], Mapping[str, StoredModule]]  # checked apart: the model runs without them


def read_model(path: Path) -> GgufModel:
    """The model that a file or a shard belongs to. Errors use the file's own names for keys and tensors."""
    headers = read_shards(path)
    first = headers[0]
    architecture = _architecture(first)
    settings, stored = Settings(first), StoredTensors(headers)
    settings.refuse_features(pools=architecture.pools, looks_both_ways=architecture.looks_both_ways)
    tokens = stored.entry("token_embd.weight").shape[0]
    sizes = Sizes.read(settings, tokens, drafts=architecture.drafts, kv_by_layer=architecture.kv_by_layer)
    stored.pass_over(range(sizes.layers, sizes.layers + sizes.draft_layers))
    description = architecture.describe(settings, sizes, stored)
    ignored = settings.unread() + [SUPPRESSED_TOKENS] * bool(first.metadata.array_length(SUPPRESSED_TOKENS))
    config = description.config | {"vocab_size": tokens, "tie_word_embeddings": "output.weight" not in stored}
    for key in ("bos_token_id", "eos_token_id"):
        token = first.metadata.integer(f"tokenizer.ggml.{key}")
        config[key] = token if token is not None and 0 <= token < tokens else None
    config["pad_token_id"] = None  # a family's default may lie past the embedding's rows
    modules = {name: found for name, found in _modules(description, sizes, stored) if found.module.name}
    stored.refuse_rest(sizes.layers)
    return GgufModel(headers, config, modules, ignored, partial(_draft_modules, headers, description, sizes))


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
    description: Description, sizes: Sizes, stored: StoredTensors
) -> Iterator[tuple[str, StoredModule]]:
    for own_name, module in description.outer.items():
        yield module.name, _take(stored, own_name, module, has_bias=f"{own_name}.bias" in stored)
    for index in range(sizes.layers):
        for found in _layer_modules(description.layer(index), index, description, stored):
            yield f"{description.layers}.{index}.{found.module.name}", found


def _draft_modules(
    headers: Sequence[Header], description: Description, sizes: Sizes
) -> dict[str, StoredModule]:
    """The first draft layer's, if the file has that."""
    names = [name for header in headers for name in header.tensors]
    if any(name.startswith(f"blk.{sizes.layers}.") for name in names):
        modules = _layer_modules(description.draft, sizes.layers, description, StoredTensors(headers))
        return {found.module.name: found for found in modules}
    if any(name.startswith("mtp.") for name in names):
        raise LoadError(f"{headers[0].path} has it under Ollama's names, which halfbyte does not read")
    return {}


def _layer_modules(
    modules: Modules, index: int, description: Description, stored: StoredTensors
) -> Iterator[StoredModule]:
    prefix, fusions = f"blk.{index}.", layer_fusions(modules, description.fusions)
    for fused, fusion in fusions.items():
        stored.split(prefix, fused, fusion, modules[fusion.runs[0][0]])
    for role, module in modules.items():
        # A bias that any layer has, every layer must have.
        holders = [role, *(fused for fused, fusion in fusions.items() if role in dict(fusion.runs))]
        has_bias = stored.in_any_layer(*(f"{holder}.bias" for holder in holders))
        yield _take(stored, prefix + role, module, has_bias=has_bias)


def layer_fusions(modules: Modules, own: Mapping[str, Fusion]) -> dict[str, Fusion]:
    """The fused tensors that a layer of these modules may have. `own` are its architecture's."""
    merged = {
        fused: Fusion(tuple((part, modules[part].shape[0]) for part in parts))
        for fused, parts in MERGED.items()
        if all(part in modules for part in parts)
    }
    return merged | {fused: fusion for fused, fusion in own.items() if fusion.runs[0][0] in modules}


def _take(stored: StoredTensors, name: str, module: Module, *, has_bias: bool) -> StoredModule:
    shapes: dict[str, tuple[int, ...]] = {}
    if module.single:
        shapes[""] = module.shape
    elif not module.optional or f"{name}.weight" in stored:
        shapes[".weight"] = module.shape
        if module.kind == "linear" and f"{name}.scale" in stored:
            shapes[".scale"] = (1,)
    if module.bias == "always" or (module.bias == "optional" and has_bias):
        shapes[".bias"] = module.shape[:1]
    matrix = module.kind != "floats"
    views = {
        suffix: stored.take(name + suffix, shape, module.experts, matrix=matrix and suffix == ".weight")
        for suffix, shape in shapes.items()
    }
    return StoredModule(name, module, views)
