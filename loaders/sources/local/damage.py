"""Finds what a broken download or copy leaves behind, from the files' ends alone. It imports no torch.

What passes may still not load. What fails cannot.
"""

import os
import zipfile
from pathlib import Path

from safetensors import SafetensorError, safe_open

from halfbyte.loaders.config import Config, read_file
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.gguf.model import read_model
from halfbyte.loaders.sources.gguf.shards import is_gguf
from halfbyte.loaders.sources.model_folders import export_folder
from halfbyte.loaders.sources.weight_files import WeightFiles, files_beside, files_inside
from halfbyte.loaders.tokenizer.vocabulary import has_vocabulary

END_BYTES = 64


def find_damage(path: Path, *, tokenizer: bool = True) -> str | None:
    """Why a GGUF or a model folder cannot load, if that shows at once. `tokenizer` if it needs its own."""
    try:
        if is_gguf(path):
            read_model(path)
        elif (path / "config.json").exists():
            _check_folder(path)
        if tokenizer and path.is_dir():
            _check_tokenizer(path)
    except (LoadError, OSError) as error:
        return str(error)
    return None


def _check_tokenizer(folder: Path) -> None:
    """It is not parsed, which would hold the GIL for a large part of a second."""
    export = export_folder(folder)
    places = [export, export.parent, *folder.glob("*-gpu")] if export else [folder]
    if not (place := next(filter(has_vocabulary, places), None)):
        raise LoadError(f"{folder} has no tokenizer; copy the original model's tokenizer files there")
    if (vocabulary := place / "tokenizer.json").exists():
        read_file(vocabulary, END_BYTES)
        if _last_byte(vocabulary) not in (b"}", b""):
            raise _cut(vocabulary)


def _check_folder(folder: Path) -> None:
    """One whole copy of the weights is enough, since options choose among them."""
    Config.read(folder / "config.json")
    faults = []
    for files in [*files_inside(folder), *files_beside(folder)]:
        try:
            return _check_weights(files)
        except LoadError as error:
            faults.append(error)
    raise faults[0] if faults else LoadError(f"{folder} has no weights; download it again")


def _check_weights(files: WeightFiles) -> None:
    for shard in files.shards():
        start = read_file(shard, END_BYTES)
        if shard.suffix.lower() == ".safetensors" or start[8:10] == b'{"':
            try:
                with safe_open(shard, "numpy"):  # which checks the header against the file's size
                    pass
            except SafetensorError as error:
                raise _cut(shard) from error
        elif not start.startswith(b"\x80") and not zipfile.is_zipfile(shard):  # a bare pickle has no index
            raise _cut(shard)


def _last_byte(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - END_BYTES))
        return file.read().rstrip()[-1:]


def _cut(path: Path) -> LoadError:
    return LoadError(f"{path} is truncated or damaged; download it again")
