"""Gives the GGUFs of a folder their names."""

import struct
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath

from halfbyte.loaders.sources.local.model import LocalModel
from halfbyte.loaders.sources.local.walk import read_start
from halfbyte.loaders.sources.quantizations import GgufFiles, are_one_model, group_ggufs, split_tag

PEEK_BYTES = 1024  # writers put the architecture and the type first
STRING_TYPE = 8


def _entry(key: bytes, value: bytes) -> bytes:
    return struct.pack("<Q", len(key)) + key + struct.pack("<IQ", STRING_TYPE, len(value)) + value


COMPANION_ENTRIES = (
    _entry(b"general.architecture", b"clip"),
    *(_entry(b"general.type", kind) for kind in (b"adapter", b"imatrix", b"mmproj", b"projector")),
)


def is_adapter_gguf(path: Path) -> bool:
    return _entry(b"general.type", b"adapter") in read_start(path, PEEK_BYTES)


def models_in(group: str, paths: Mapping[str, Path], is_taken: bool = False) -> Iterator[LocalModel]:
    """The GGUFs of one folder or repository, as GROUP:TAG where that says which, and else by their files.

    `paths` has each file by its name within the group. `is_taken` if another model has the group's name.
    """
    found = _models(paths)
    tags, is_one_model = Counter(files.tag for files in found), are_one_model(found)
    for files in found:
        if len(found) == 1 and not is_taken and files.tag in ("", split_tag(PurePosixPath(group).name)[1]):
            name = group
        elif is_one_model and files.tag and tags[files.tag] == 1:
            name = f"{group}:{files.tag}"
        else:
            name = f"{group}/{files.stem}"
        yield _model(name, group, files, paths, (f"{group}/{files.stem}", PurePosixPath(files.stem).name))


def loose_models(paths: Mapping[str, Path]) -> Iterator[LocalModel]:
    """The GGUFs that lie in a model folder itself, each under its file's name."""
    for files in _models(paths):
        yield _model(files.stem, files.base, files, paths, (files.stem,))


def _models(paths: Mapping[str, Path]) -> list[GgufFiles]:
    """A companion may have any name, so each file's first bytes are searched for what marks one."""

    def is_companion(files: GgufFiles) -> bool:
        start = read_start(paths[files.names[0]], PEEK_BYTES) if files.names[0] in paths else b""
        return any(entry in start for entry in COMPANION_ENTRIES)

    return [files for files in group_ggufs(paths) if not is_companion(files)]


def _model(
    name: str, group: str, files: GgufFiles, paths: Mapping[str, Path], aliases: tuple[str, ...]
) -> LocalModel:
    path, problem = next(paths[shard] for shard in files.names if shard in paths), None
    if files.missing:
        absent = path.with_name(PurePosixPath(files.missing[0]).name)
        place = f"shard {files.names.index(files.missing[0]) + 1} of {len(files.names)}"
        problem = f"{absent} is missing: it is {place}; put it beside the others"
    return LocalModel(name=name, path=path, group=group, gguf=files, aliases=aliases, problem=problem)
