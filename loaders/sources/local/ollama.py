"""Ollama's store: manifests/HOST/OWNER/MODEL/TAG lists a model's layers, each at blobs/sha256-HEX."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from halfbyte.loaders.sources.gguf.header import MAGIC
from halfbyte.loaders.sources.local.model import LocalModel
from halfbyte.loaders.sources.local.walk import Folder, read_object, read_start, walk
from halfbyte.loaders.sources.quantizations import GgufFiles, split_tag

STORE = "Ollama"
HOST, OWNER, LATEST = "registry.ollama.ai", "library", "latest"  # the parts that a name may leave out
FOLDERS = frozenset({"manifests", "blobs"})
LAYER = "application/vnd.ollama.image."
DIGEST = re.compile(r"sha256[:-]([0-9a-fA-F]{64})")


def is_store(folder: Folder) -> bool:
    return FOLDERS.issubset(folder.folders)


def ollama_models(store: Path) -> Iterator[LocalModel]:
    """Each manifest's model, under the name that `ollama list` shows."""
    for folder in walk(store / "manifests"):
        if len(folder.parts) == 3:
            folder.folders.clear()
            yield from (_model(folder, tag) for tag in folder.files)


def _model(folder: Folder, tag: str) -> LocalModel:
    host, owner, model = folder.parts
    spellings = [f"{host}/{owner}/{model}"]
    if host == HOST:
        spellings += [f"{owner}/{model}", model] if owner == OWNER else [f"{owner}/{model}"]
    name = f"{spellings[-1]}:{tag}"
    aliases = [f"{each}:{tag}" for each in spellings] + (spellings if tag == LATEST else [])
    layers = read_layers(folder.path / tag)
    problem = _problem(name, layers)
    blob = next(iter((layers or {}).get("model", ())), None)
    return LocalModel(
        name=name,
        path=folder.path / tag if problem or not blob else blob,
        # Only the Hub's tags are quantizations of one model. Ollama's own also name sizes.
        group=f"{owner}/{model}" if host in ("hf.co", "huggingface.co") else "",
        gguf=GgufFiles((tag,), (), split_tag(tag)[1], model),
        aliases=tuple(aliases),
        manifest=folder.path / tag,
        problem=problem,
    )


def read_layers(manifest: Path) -> dict[str, list[Path]] | None:
    """The blobs of each kind, or None if the manifest is damaged. A digest can name nothing but a blob."""
    document, store = read_object(manifest), manifest.parents[4]
    listed = document.get("layers") or []
    if "layers" not in document or not isinstance(listed, list):
        return None
    layers: dict[str, list[Path]] = {}
    for layer in listed:
        if not isinstance(layer, dict) or not (digest := DIGEST.fullmatch(str(layer.get("digest")))):
            return None
        kind = str(layer.get("mediaType")).removeprefix(LAYER)
        layers.setdefault(kind, []).append(store / f"blobs/sha256-{digest[1]}")
    return layers


def _problem(name: str, layers: dict[str, list[Path]] | None) -> str | None:
    again = f"run `ollama pull {name}`"
    if layers is None:
        return f"Ollama's manifest of {name} is damaged or cannot be read; {again}"
    if "adapter" in layers:
        return f"Ollama's {name} has a LoRA adapter built in; give its base, and the adapter's GGUF as --lora"
    if "model" not in layers and "tensor" not in layers:
        return f"Ollama's {name} has no weights on this machine; give a model that is not in its cloud"
    blobs = layers.get("model", [])
    if blobs and not os.access(blobs[0], os.R_OK):
        return f"the weights of Ollama's {name} are missing or cannot be read ({blobs[0]}); {again}"
    if not blobs or read_start(blobs[0], len(MAGIC)) != MAGIC:
        return f"Ollama's {name} is not a GGUF; pull one of its other tags"
    return None
