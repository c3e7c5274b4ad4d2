"""Lists the models of the model folders and the stores, each under a name of its own."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, count
from pathlib import Path

from halfbyte.loaders.sources.gguf.shards import model_stem
from halfbyte.loaders.sources.hub.id import HubModel
from halfbyte.loaders.sources.local import hf_cache, ollama
from halfbyte.loaders.sources.local.adapters import PEFT_CONFIG
from halfbyte.loaders.sources.local.ggufs import loose_models, models_in
from halfbyte.loaders.sources.local.model import LocalModel
from halfbyte.loaders.sources.local.stores import LM_STUDIO, Store, known_stores
from halfbyte.loaders.sources.local.walk import Folder, walk
from halfbyte.loaders.sources.model_folders import has_weights, is_model
from halfbyte.loaders.sources.quantizations import is_model_name, split_tag

Parts = tuple[str, ...]  # a folder's path from the root of a walk


def local_models(model_dirs: Sequence[Path], stores: Sequence[Store] | None = None) -> list[LocalModel]:
    """The models of each folder in turn, and then of each store; by default, of the known ones.

    A name that is taken gets `@` and its folder's position or its program: llama@2, llama@lmstudio.
    """
    stores = known_stores() if stores is None else stores
    programs = {os.path.realpath(store.folder): store.program for store in reversed(stores)}
    roots = [(Path(os.path.abspath(folder)), str(number)) for number, folder in enumerate(model_dirs, 1)]
    roots += [(store.folder, re.sub(r"\W", "", store.program.lower())) for store in stores]
    models: dict[str, LocalModel] = {}
    seen, walked = set[tuple[Path, str]](), set[str]()
    for index, (root, label) in enumerate(roots):
        if (real := os.path.realpath(root)) in walked:
            continue
        walked.add(real)
        is_given, earlier = index < len(model_dirs), set(seen)
        # A folder has a name before a file does, as it had before there were GGUFs.
        found = sorted(models_under(root, is_given), key=lambda model: (bool(model.gguf), model.name))
        for model in found:
            # One root may lie inside another. Several of Ollama's names may share a blob.
            identity = model.path, model.name if model.store == ollama.STORE else ""
            if identity in earlier:
                continue
            seen.add(identity)
            name = next(name for name in _names(model, label) if _is_free(name, models, is_given))
            store = model.store or programs.get(real)
            aliases = (*model.aliases, *_lm_studio_names(model)) if store == LM_STUDIO else model.aliases
            models[name] = replace(model, name=name, aliases=aliases, store=store, root=root)
    order = {root: index for index, (root, _) in reversed(list(enumerate(roots)))}
    return sorted(models.values(), key=lambda model: (order[model.root or Path()], model.name.casefold()))


def models_under(root: Path, is_given: bool = True, only: str | None = None) -> Iterator[LocalModel]:
    """The models in one folder, or in `only` that subfolder of it.

    A store that the user did not give holds much that cannot run here, such as LM Studio's MLX folders.
    """
    return map(LocalModel.with_task, _models_under(root, is_given, only))


def _models_under(root: Path, is_given: bool, only: str | None) -> Iterator[LocalModel]:
    folders: dict[Parts, Path] = {}
    ggufs: dict[Parts, dict[str, Path]] = {}
    for folder in walk(root / only if only else root):
        parts = (only, *folder.parts) if only else folder.parts
        if folder.is_repeat:
            if len(parts) == 1 and is_given and is_model(folder.path):  # a second name for a model
                folders[parts] = folder.path
        elif hf_cache.is_repository(folder):
            folder.folders.clear()
            cached = hf_cache.cached_models(folder.path, text_only=not is_given)
            yield from (replace(model, store=hf_cache.STORE) for model in cached)
        elif ollama.is_store(folder):
            folder.folders.clear()
            yield from (replace(model, store=ollama.STORE) for model in ollama.ollama_models(folder.path))
        else:
            folder.folders[:] = [
                name for name in folder.folders if not name.startswith(hf_cache.OTHER_PREFIXES)
            ]
            is_inside = any(parts[:length] in folders for length in range(len(parts)))
            if parts and is_given and not is_inside and _is_listed(folder, parts):
                folders[parts] = folder.path
            for name in filter(is_model_name, folder.files):
                home = parts[:-1] if len(parts) > 1 and _is_quantization(parts[-1], name) else parts
                ggufs.setdefault(home, {})["/".join((*parts[len(home) :], name))] = folder.path / name
    for parts, paths in ggufs.items():
        is_taken = parts in folders and has_weights(folders[parts])
        found = list(models_in("/".join(parts), paths, is_taken) if parts else loose_models(paths))
        if found and not is_taken:
            folders.pop(parts, None)
        yield from found
    for parts, path in folders.items():
        yield LocalModel(name="/".join(parts), path=path, group="/".join(parts))


def _is_listed(folder: Folder, parts: Parts) -> bool:
    """Further down, a config.json may be anything's, so there it takes weights too. So does an adapter's."""
    may_be = "config.json" in folder.files or "config.ini" in folder.files or bool(folder.folders)
    is_plain = len(parts) == 1 and PEFT_CONFIG not in folder.files
    return may_be and is_model(folder.path) and (is_plain or has_weights(folder.path))


def _is_quantization(folder: str, file: str) -> bool:
    """Whether a subfolder only holds one quantization of its parent's model: Q8_0/, or llama-Q8_0/."""
    base, tag = split_tag(folder)
    return bool(tag) and base.casefold() in ("", split_tag(model_stem(file))[0].casefold())


def _names(model: LocalModel, label: str) -> Iterator[str]:
    """The names that a model may have, the best first."""
    plain = [model.name]
    if label == "1" and model.gguf and model.name == model.gguf.stem:
        plain.append(model.gguf.names[0])
    return chain(plain, [f"{model.name}@{label}"], (f"{model.name}@{label}.{number}" for number in count(2)))


def _is_free(name: str, models: dict[str, LocalModel], is_given: bool) -> bool:
    """A name also belongs to the download of that id, and to a path before a store."""
    if name in models or (not is_given and os.path.exists(name)):
        return False
    hub = HubModel.parse(name) if "/" in name else None
    download = hub and models.get(hub.folder_name)
    return not download or download.gguf is not None


def _lm_studio_names(model: LocalModel) -> list[str]:
    """As LM Studio's own server names it: qwen3-4b for Qwen/Qwen3-4B-GGUF, and qwen3-4b@q8_0."""
    key = re.sub(r"[-_.]gguf$", "", model.group.rpartition("/")[2].lower())
    return [key, f"{key}@{model.gguf.tag.lower()}"] if model.gguf else []
