"""How much of a disk a model takes."""

import os
import stat
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.gguf.shards import shard_paths
from halfbyte.loaders.sources.local.model import LocalModel
from halfbyte.loaders.sources.weight_files import files_beside


def stored_bytes(model: LocalModel) -> int:
    """The size of its files, wherever their links lead, with any weights that lie beside its folder."""
    paths = list(_files(model))
    with suppress(LoadError, OSError):
        paths += [] if model.gguf else [path for files in files_beside(model.path) for path in files.shards()]
    return sum({(each.st_dev, each.st_ino): each.st_size for each in _statuses(paths, True)}.values())


def freed_bytes(model: LocalModel) -> int:
    """What removing it gives back: not a link's target, nor a file that has another name elsewhere."""
    if not model.gguf and model.path.is_symlink():
        return 0
    files = Counter(
        (each.st_dev, each.st_ino, each.st_nlink, each.st_size)
        for each in _statuses(list(_files(model)), False)
    )
    return sum(size for (_, _, names, size), found in files.items() if found >= names)


def _files(model: LocalModel) -> Iterator[Path]:
    if model.path.is_dir():
        yield from (Path(folder, name) for folder, _, names in os.walk(model.path) for name in names)
    else:
        yield from shard_paths(model.path)


def _statuses(paths: list[Path], through_links: bool) -> Iterator[os.stat_result]:
    for path in paths:
        with suppress(OSError):
            if stat.S_ISREG((status := path.stat(follow_symlinks=through_links)).st_mode):
                yield status
