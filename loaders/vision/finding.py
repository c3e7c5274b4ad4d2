"""The places where a model's tower may lie."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.gguf.header import read_header
from halfbyte.loaders.sources.source import Source
from halfbyte.loaders.vision.folder import folder_tower
from halfbyte.loaders.vision.gguf import gguf_tower
from halfbyte.loaders.vision.kinds import has_tower, mmprojs_of, takes_tower
from halfbyte.loaders.vision.stored import StoredTower

Opener = Callable[[], StoredTower | None]


def named_tower(path: Path) -> StoredTower:
    if not path.is_file():
        raise LoadError(f"--mmproj {path} is not a file; give the model's mmproj GGUF")
    return gguf_tower(read_header(path))


def own_towers(source: Source, manifest: Path | None) -> Iterator[Opener]:
    """The likeliest first. `manifest` is Ollama's."""
    if not takes_tower(source.config.get("model_type")):
        return
    if source.format != "gguf":
        yield partial(folder_tower, source)
        return
    if has_tower(header := read_header(source.path)):
        yield partial(gguf_tower, header)
    for path in mmprojs_of(source.path, manifest):
        yield partial(_read, path)


def _read(path: Path) -> StoredTower:
    return gguf_tower(read_header(path))
