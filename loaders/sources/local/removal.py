"""Deletes a model from the folder that halfbyte writes to, and from nowhere else."""

import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.gguf.shards import shard_paths
from halfbyte.loaders.sources.local import hf_cache, ollama
from halfbyte.loaders.sources.local.model import LocalModel
from halfbyte.loaders.sources.local.stores import is_store, known_stores
from halfbyte.loaders.sources.mmproj import own_mmprojs


def require_removable(model: LocalModel, folder: Path, listed: Iterable[LocalModel]) -> None:
    """Refuses unless removing the model changes `folder` alone, and none of the other `listed` models."""
    if model.store:
        raise LoadError(f"{model.name} belongs to {model.store}; delete it with that program")
    place = Path(os.path.realpath(model.path.parent), model.path.name)  # a link goes without its target
    if not place.parent.is_relative_to(os.path.realpath(folder)):
        raise LoadError(f"{model.name} lies outside {folder}, in {place.parent}; delete it there")
    is_tree = place.is_dir() and not place.is_symlink()
    if is_store(place.parent) or (is_tree and _holds_foreign_folder(place)):
        raise LoadError(f"{model.name} shares a folder with another program's models or another disk")
    for other in listed:
        if other.path != model.path and Path(os.path.realpath(other.path)).is_relative_to(place):
            raise LoadError(f"{other.name} has its files in {model.name}; delete that one first")


def orphaned_mmprojs(model: LocalModel, folder: Path) -> list[Path]:
    """The towers that go with the last GGUF of a folder of its own."""
    return own_mmprojs(model.path) if model.gguf and not model.path.parent.samefile(folder) else []


def remove_model(model: LocalModel, folder: Path, listed: Iterable[LocalModel]) -> None:
    """Deletes a model's folder, or a GGUF's shards, and the folders that this leaves empty."""
    require_removable(model, folder, listed)
    if model.gguf:
        for path in (*shard_paths(model.path), *orphaned_mmprojs(model, folder)):
            path.unlink(missing_ok=True)
    elif model.path.is_symlink():
        model.path.unlink()
    else:  # hidden first, so that half of a model is never listed
        hidden = model.path.with_name(f".{model.path.name}.deleting")
        shutil.rmtree(hidden, ignore_errors=True)
        shutil.rmtree(model.path.rename(hidden))
    top = Path(os.path.realpath(folder))
    with suppress(OSError):
        for parent in Path(os.path.realpath(model.path.parent), model.path.name).parents:
            if parent == top:
                break
            parent.rmdir()


def _holds_foreign_folder(tree: Path) -> bool:
    """Whether a store or a mount lies anywhere in it, hidden folders included."""
    if any(Path(os.path.realpath(store.folder)).is_relative_to(tree) for store in known_stores()):
        return True
    return any(
        os.path.ismount(path) or Path(path).name.startswith(hf_cache.PREFIX) or ollama.FOLDERS.issubset(names)
        for path, names, _ in os.walk(tree)
    )
