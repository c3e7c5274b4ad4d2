"""Which folders are models: a Hugging Face folder, or a FasterTransformer export."""

import os
import re
from pathlib import Path

from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.weight_files import files_beside, files_inside

SPLIT_FOLDER = re.compile(r"[0-9]+-gpu")  # of a FasterTransformer export


def is_model(folder: Path) -> bool:
    return os.path.isfile(folder / "config.json") or export_folder(folder) is not None


def has_weights(folder: Path) -> bool:
    """Whether a model folder has weights other than GGUFs. Many a repository of GGUFs has a config.json."""
    try:
        return bool(export_folder(folder) or files_inside(folder) or files_beside(folder))
    except (LoadError, OSError):
        return False


def folder_of(path: Path) -> Path:
    """The folder with the config and tokenizer, for a result of `find_model`."""
    if not path.is_file():
        return path
    if is_model(path.parent):
        return path.parent
    folders = [each for each in path.parent.iterdir() if not each.name.startswith(".") and is_model(each)]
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
