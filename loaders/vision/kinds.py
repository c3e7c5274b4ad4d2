"""The kinds of tower, and whether a model's files promise one. It imports no torch."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from halfbyte.loaders.sources.gguf.header import Header, read_header
from halfbyte.loaders.sources.local.ollama import read_layers
from halfbyte.loaders.sources.local.walk import read_object
from halfbyte.loaders.sources.mmproj import mmprojs_beside

Kind = Literal["idefics3", "gemma3", "gemma4", "gemma4_unified", "qwen3_vl"]

# The decoders' model types that each kind of tower serves, in a folder and as a GGUF is read.
DECODERS: Mapping[Kind, tuple[str, ...]] = {
    "idefics3": ("idefics3", "smolvlm", "llama"),
    "gemma3": ("gemma3", "gemma3_text"),
    "gemma4": ("gemma4", "gemma4_text"),
    "gemma4_unified": ("gemma4_unified", "gemma4_unified_text", "gemma4_text"),
    "qwen3_vl": tuple(
        f"{series}{experts}{text}"
        for series in ("qwen3_vl", "qwen3_5")
        for experts in ("", "_moe")
        for text in ("", "_text")
    ),
}
PROJECTORS: Mapping[str, Kind] = {
    "idefics3": "idefics3",
    "gemma3": "gemma3",
    "gemma4v": "gemma4",
    "gemma4uv": "gemma4_unified",
    "qwen3vl_merger": "qwen3_vl",
}
IN_OLLAMA: Mapping[str, Kind] = {
    "gemma3": "gemma3",
    "gemma4": "gemma4",
    **dict.fromkeys(("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"), "qwen3_vl"),
}
PROJECTOR_KEYS = ("clip.projector_type", "clip.vision.projector_type")


def has_tower(header: Header) -> bool:
    return any(name.startswith("v.") for name in header.tensors)


def takes_tower(model_type: object) -> bool:
    return any(model_type in types for types in DECODERS.values())


def mmprojs_of(gguf: Path, manifest: Path | None) -> list[Path]:
    """The likeliest first. `manifest` is Ollama's."""
    return (read_layers(manifest) or {}).get("projector", []) if manifest else mmprojs_beside(gguf)


def promises_tower(model: Path, manifest: Path | None) -> bool:
    """Of a folder or a GGUF. Only a load shows whether the tower is whole and fits."""
    if model.is_dir():
        config = read_object(model / "config.json")
        return "vision_config" in config and takes_tower(config.get("model_type"))
    header = read_header(model)
    if header.architecture in IN_OLLAMA and has_tower(header):
        return True
    mmprojs = map(read_header, mmprojs_of(model, manifest))
    return any(each.metadata.text(key) in PROJECTORS for each in mmprojs for key in PROJECTOR_KEYS)
