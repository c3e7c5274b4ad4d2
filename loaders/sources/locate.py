"""Finds a model by what the user typed, downloading it if need be. It imports no torch."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.progress import Report
from halfbyte.loaders.sources.choice import ANY_WEIGHTS, WeightChoice
from halfbyte.loaders.sources.gguf.shards import is_gguf, model_stem, shard_paths
from halfbyte.loaders.sources.hub.id import HubModel
from halfbyte.loaders.sources.local import hf_cache
from halfbyte.loaders.sources.local.adapters import PEFT_CONFIG
from halfbyte.loaders.sources.local.listing import local_models, models_under
from halfbyte.loaders.sources.local.model import LocalModel
from halfbyte.loaders.sources.local.names import named, pick, refuse_unknown_tag, some_names
from halfbyte.loaders.sources.local.walk import walk
from halfbyte.loaders.sources.model_folders import has_weights, is_model
from halfbyte.loaders.sources.quantizations import GgufFiles, has_suffix, split_tag
from halfbyte.loaders.tokenizer.vocabulary import has_vocabulary

ModelDirs = Path | Sequence[Path]  # --model-dir, once or several times. Downloads go to the first


def list_models(model_dirs: ModelDirs) -> list[str]:
    """The names of the models in these folders alone. A download appears only once it is whole."""
    return [model.name for model in local_models(_each(model_dirs), stores=())]


def find_model(
    name: str, model_dirs: ModelDirs, choice: WeightChoice = ANY_WEIGHTS, report: Report | None = None
) -> Path:
    """A model's folder, its GGUF, or the weight file that was named."""
    return locate_model(name, model_dirs, choice, report).path


def locate_model(
    name: str, model_dirs: ModelDirs, choice: WeightChoice = ANY_WEIGHTS, report: Report | None = None
) -> LocalModel:
    """The model under `model_dirs`, at a path, in another program's store, or on the Hub, in that order.

    A Hub model is downloaded once, to ORG_NAME in the first folder. `choice` picks among its files.
    """
    folders = _each(model_dirs)
    if found := find_local(name, folders, choice):
        if found.problem:
            raise LoadError(found.problem)
        return found
    hub = _hub_model(name, folders)
    if existing := _places(name, folders):
        if os.path.isfile(existing[0] / PEFT_CONFIG):
            raise LoadError(f"{existing[0]} is a LoRA adapter; name its base model, and give this as --lora")
        if inside := local_models(existing[:1], stores=()):
            raise LoadError(
                f"{existing[0]} is a folder of models; make it a --model-dir, "
                f"and give one of {some_names(inside)}"
            )
        raise LoadError(
            f"{existing[0]} has no config.json or GGUF, so it is no model; copy the model's there"
        )
    if hub:
        from halfbyte.loaders.sources.hub.download import (
            download_model,  # the Hub client takes a while to import
        )

        path = download_model(hub, folders[0], bits=choice.bits, group_size=choice.group_size, report=report)
        return as_listed(_at(path), folders)
    models = local_models(folders)
    refuse_unknown_tag(models, name)
    choices = f"one of {some_names(models)}" if models else "a folder or GGUF that you have put there"
    raise LoadError(
        f"no model {name!r} in {' or '.join(map(str, folders))}; "
        f"give {choices}, a path, or a Hugging Face id (ORG/NAME)"
    )


def find_local(name: str, model_dirs: ModelDirs, choice: WeightChoice = ANY_WEIGHTS) -> LocalModel | None:
    """What a name means on this machine, if anything."""
    folders = _each(model_dirs)
    models = [] if os.path.isabs(name) else local_models(folders)
    if exact := next((model for model in models if model.name == name), None):
        return exact
    for place in _places(name, folders):
        if found := _at(place) if os.path.isfile(place) else _inside(place, None, choice.bits):
            return found
    if found := named(models, name.rstrip("/"), choice.bits):
        return found
    path, _, tag = name.rpartition(":")
    for place in filter(os.path.isdir, _places(path, folders) if tag else ()):
        try:
            if found := _inside(place, tag, choice.bits):
                return found
        except LoadError:
            if not _hub_model(name, folders):  # whose repository may have what this folder lacks
                raise
    return _without_suffix(Path(os.path.abspath(os.path.expanduser(name)))) if name else None


def as_listed(model: LocalModel, model_dirs: ModelDirs) -> LocalModel:
    """A model that a path named, as the listing has it if it does: a blob or a snapshot has no good name."""
    if model.root is not None:
        return model
    path = shard_paths(model.path)[0]
    return next((each for each in local_models(_each(model_dirs)) if each.path == path), model)


def find_tokenizer(name: str, model_dirs: ModelDirs) -> Path:
    """The folder or GGUF that --tokenizer names. Of a Hub model that is not here, it downloads no weights."""
    folders = _each(model_dirs)
    hub = _hub_model(name, folders)
    places = _places(name, folders) + (_places(hub.folder_name, folders) if hub else [])
    if places and has_vocabulary(places[0]):
        return places[0]
    if found := find_local(name, folders):
        if found.problem:
            raise LoadError(found.problem)
        return found.path if found.gguf or found.path.is_dir() else found.path.parent
    if places:
        return places[0]
    if not hub:
        raise LoadError(f"--tokenizer {name} is not a name in {folders[0]}, a path, or a Hugging Face id")
    from halfbyte.loaders.sources.hub.download import download_tokenizer

    folder = folders[0] / ".tokenizers" / hub.folder_name
    return folder if folder.exists() else download_tokenizer(hub, folder)


def _each(model_dirs: ModelDirs) -> list[Path]:
    folders = [model_dirs] if isinstance(model_dirs, Path) else model_dirs
    return [Path(os.path.abspath(folder)) for folder in folders]


def _places(name: str, folders: Sequence[Path]) -> list[Path]:
    """The files and folders that a name is the path of."""
    places = [*(folder / name for folder in folders), Path(os.path.expanduser(name))] if name else []
    return [Path(os.path.abspath(place)) for place in places if os.path.exists(place)]


def _hub_model(name: str, folders: Sequence[Path]) -> HubModel | None:
    """What the name is on the Hub, unless it is a mistyped path, such as models/typo."""
    if not (hub := HubModel.parse(name)) or "\0" in name:
        return None
    parent = Path(name).parent
    if has_suffix(name) and os.path.isdir(parent):
        return None
    starts = {os.path.realpath(parent), os.path.realpath(Path(name).parts[0])}
    return hub if starts.isdisjoint(map(os.path.realpath, folders)) else None


def _at(path: Path) -> LocalModel:
    """A file or a model folder that is not known from a listing."""
    if not is_gguf(path):
        return LocalModel(name="", path=path).with_task()
    stem = model_stem(path.name)
    base, tag = split_tag(stem)
    return LocalModel(name=stem, path=path, gguf=GgufFiles((path.name,), (), tag, base)).with_task()


def _inside(folder: Path, tag: str | None, bits: int | None) -> LocalModel | None:
    """A folder's own model, or one of its GGUFs."""
    if not tag and is_model(folder) and has_weights(folder):
        return _at(folder)
    found = list(models_under(folder.parent, only=folder.name)) if folder.name else []
    group = folder.name.removeprefix(hf_cache.PREFIX).replace("--", "/")
    members = [model for model in found if model.group in (folder.name, group)]
    picked = pick(members, str(folder), tag, bits)
    if picked and picked.gguf:  # named as if its own path had been given; the folder may be Downloads
        return replace(picked, name=model_stem(picked.path.name))
    return picked or (_at(folder) if not tag and is_model(folder) else None)


def _without_suffix(path: Path) -> LocalModel | None:
    """The GGUF whose path was typed without `.gguf`, or with it in another letter case."""
    folder = next(walk(path.parent), None) if os.path.isdir(path.parent) else None
    stem = model_stem(path.name)
    files = [name for name in folder.files if has_suffix(name) and model_stem(name) == stem] if folder else []
    return _at(path.with_name(files[0])) if files else None
