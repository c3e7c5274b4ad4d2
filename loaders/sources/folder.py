"""The source that is a Hugging Face folder: config.json, and safetensors or pickles in it or beside it."""

from functools import cached_property
from pathlib import Path

from halfbyte.loaders.config import Config
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.formats.format import QuantizeConfig
from halfbyte.loaders.sources.choice import WeightChoice
from halfbyte.loaders.sources.model_folders import folder_of
from halfbyte.loaders.sources.source import Source
from halfbyte.loaders.sources.weight_files import (
    WeightFiles,
    by_preference,
    files_beside,
    files_inside,
    named_bits,
)
from halfbyte.loaders.tensors import TensorStore


class FolderSource(Source):
    def __init__(self, folder: Path, config: Config, files: WeightFiles) -> None:
        super().__init__(folder, config)
        self.path, self.variant, self.named_bits = files.path, files.variant, named_bits(files.stem)
        self._files = files

    @cached_property
    def tensors(self) -> TensorStore:
        return TensorStore(self.path, self._files.shards())


def find(path: Path, choice: WeightChoice, ranks: int) -> list[Source]:
    """One source for each set of weight files. `path` is the folder, or the one file to use."""
    folder = folder_of(path)
    config = Config.read(folder / "config.json")
    if path.is_file():
        found = [files for files in files_inside(path.parent) if path.name in files.names]
        found = found or [WeightFiles(path.parent, path.stem, path.suffix, (path.name,))]
    else:
        found = _weight_files(folder, choice, QuantizeConfig.read(folder, config).base_name)
    return [FolderSource(folder, config, files) for files in found]


def _weight_files(folder: Path, choice: WeightChoice, base_name: str) -> list[WeightFiles]:
    bits, group_size = choice.bits, choice.group_size
    inside = by_preference(files_inside(folder), bits, group_size, base_name)
    # A neighbour is tied to the folder by its name alone, so it is used only when asked for or needed.
    beside = by_preference(files_beside(folder), bits, group_size) if bits or not inside else []
    if not inside and not beside:
        raise LoadError(
            f"{folder} has no weights: put a .safetensors, .pt or .bin file in it, "
            f"or {folder.name}-{bits or 4}bit.pt beside it"
        )
    return inside + beside
