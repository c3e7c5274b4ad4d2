"""Finds a model on disk by what the user typed, downloading it if need be. It imports no torch."""

import os
import re
from pathlib import Path

from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.progress import Report
from halfbyte.loaders.sources.choice import ANY_WEIGHTS, WeightChoice
from halfbyte.loaders.sources.hub_id import HubModel
from halfbyte.loaders.sources.weight_files import files_beside

SPLIT_FOLDER = re.compile(r"[0-9]+-gpu")  # of a FasterTransformer export


def list_models(model_dir: Path) -> list[str]:
    """The names of the model folders in `model_dir`. A download appears only once it is whole."""
    try:
        names = os.listdir(model_dir)
    except OSError:
        return []
    found = (name for name in names if not name.startswith(".") and is_model(model_dir / name))
    return sorted(found, key=str.casefold)


def find_model(
    name: str, model_dir: Path, choice: WeightChoice = ANY_WEIGHTS, report: Report | None = None
) -> Path:
    """The folder of a model under `model_dir`, at a path, or on the Hub; or a named weight file.

    A Hub model is downloaded once, to `model_dir/ORG_NAME`. `choice` picks among its files.
    """
    hub, existing = _places(name, model_dir)
    for place in existing:
        if is_model(place) or place.is_file():
            return place
    if existing:
        raise LoadError(
            f"{existing[0]} has no config.json, so it is not a model folder; copy the model's there"
        )
    if hub:
        from halfbyte.loaders.sources.download import download_model  # the Hub client takes a while to import

        folder = Path(os.path.abspath(model_dir / hub.folder_name))
        return download_model(hub, folder, bits=choice.bits, group_size=choice.group_size, report=report)
    models = list_models(model_dir)
    choices = f"one of {', '.join(models)}" if models else "a folder that you have put there"
    raise LoadError(
        f"no model {name!r} in {model_dir}; give {choices}, a path, or a Hugging Face id (ORG/NAME)"
    )


def find_tokenizer(name: str, model_dir: Path) -> Path:
    """The folder that --tokenizer names. Of a Hub model that is not here, it downloads no weights."""
    hub, existing = _places(name, model_dir)
    if existing:
        return existing[0].parent if existing[0].is_file() else existing[0]
    if not hub:
        raise LoadError(f"--tokenizer {name} is not a name in {model_dir}, a path, or a Hugging Face id")
    from halfbyte.loaders.sources.download import download_model

    folder = Path(os.path.abspath(model_dir / ".tokenizers" / hub.folder_name))
    return folder if folder.exists() else download_model(hub, folder, with_weights=False)


def folder_of(path: Path) -> Path:
    """The folder with the config and tokenizer, for a result of `find_model`."""
    if not path.is_file():
        return path
    if is_model(path.parent):
        return path.parent
    folders = [path.parent / name for name in list_models(path.parent)]
    owners = [folder for folder in folders if any(path.name in files.names for files in files_beside(folder))]
    if len(owners) != 1:
        raise LoadError(f"cannot tell which config.json goes with {path}; move it into its model's folder")
    return owners[0]


def export_folder(folder: Path, ranks: int = 1) -> Path | None:
    """A FasterTransformer export: the folder itself, or its N-gpu folder for `ranks` or the lowest N."""
    try:
        names = [name for name in os.listdir(folder) if SPLIT_FOLDER.fullmatch(name)]
    except OSError:
        return None
    names.sort(key=lambda name: (name != f"{ranks}-gpu", len(name), name))
    places = [folder, *(folder / name for name in names)]
    return next((place for place in places if os.path.isfile(place / "config.ini")), None)


def is_model(folder: Path) -> bool:
    return os.path.isfile(folder / "config.json") or export_folder(folder) is not None


def _places(name: str, model_dir: Path) -> tuple[HubModel | None, list[Path]]:
    """What the name is on the Hub, if anything, and what it names here."""
    hub = HubModel.parse(name)
    if hub and Path(name).parent.resolve() == model_dir.resolve():
        hub = None  # models/typo
    places = [model_dir / name, Path(os.path.expanduser(name))] if name else []
    if hub:
        places.append(model_dir / hub.folder_name)
    return hub, [Path(os.path.abspath(place)) for place in places if os.path.exists(place)]
