"""Which files are GGUFs, and which of them make up one model. It imports no torch."""

import re
from pathlib import Path

from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.gguf.cursor import shown
from halfbyte.loaders.sources.gguf.header import MAGIC, MAX_TENSORS, Header, read_header

SUFFIX = ".gguf"
SHARD_NAME = re.compile(r"(?P<stem>.*)-(?P<number>[0-9]{5})(?P<end>-of-(?P<count>[0-9]{5})\.gguf)", re.I)


def is_gguf(path: Path) -> bool:
    """Whether a path is a GGUF file, by its suffix or, as for Ollama's blobs, by its first bytes."""
    try:
        if not path.is_file():
            return False
        if path.suffix.lower() == SUFFIX:
            return True
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError:
        return False


def model_stem(name: str) -> str:
    """A file's name without `.gguf` or a shard's `-00001-of-00003.gguf`."""
    if match := SHARD_NAME.fullmatch(name):
        return match["stem"]
    return name[: -len(SUFFIX)] if name.lower().endswith(SUFFIX) else name


def shard_names(name: str) -> list[str]:
    """The names of all the shards, given any one's. A name that is no shard's stands alone.

    A name may have folders before it, as in a repository.
    """
    match = SHARD_NAME.fullmatch(name)
    if not match or not 1 <= int(match["number"]) <= int(match["count"]):
        return [name]
    return [f"{match['stem']}-{number:05}{match['end']}" for number in range(1, int(match["count"]) + 1)]


def shard_paths(path: Path) -> list[Path]:
    """Where all the shards should be, going by one's name alone."""
    return [path.with_name(name) for name in shard_names(path.name)]


def read_shards(path: Path) -> list[Header]:
    """The headers of the whole model that a file belongs to, in order. The first has the metadata."""
    given = read_header(path)
    number, count = _place(given)
    if count == 1:
        return [given]
    names = shard_names(path.name)
    if len(names) != count:
        raise LoadError(
            f"{path} is shard {number} of {count}, but its name does not say so; "
            f"name the shards like NAME-{number:05}-of-{count:05}.gguf"
        )
    headers: list[Header] = []
    owners: dict[str, Path] = {}
    for number, shard in enumerate(map(path.with_name, names), 1):
        if not shard.exists():
            raise LoadError(f"{shard} is missing: it is shard {number} of {count}; put it beside the others")
        header = given if shard == path else read_header(shard)
        headers.append(header)
        _check_belongs(header, number, count, headers[0])
        for name in header.tensors:
            if owners.setdefault(name, shard) != shard:
                raise _foreign(shard, f"{owners[name].name} has its tensor {shown(name)} too")
        if len(owners) > MAX_TENSORS:
            raise LoadError(f"{path} and the other shards have more than {MAX_TENSORS:,} tensors, the limit")
    if (stated := _tensor_count(headers[0])) not in (None, len(owners)):
        raise LoadError(
            f"the shards of {headers[0].path} hold {len(owners):,} tensors, and should hold {stated:,}; "
            "download them all again from one place"
        )
    return headers


def _place(header: Header) -> tuple[int, int]:
    """Which shard a file says it is, from 1, and of how many. A merged file says that it is of 0."""
    metadata = header.metadata
    return (metadata.integer("split.no") or 0) + 1, max(metadata.integer("split.count") or 1, 1)


def _tensor_count(header: Header) -> int | None:
    return header.metadata.integer("split.tensors.count")


def _check_belongs(header: Header, number: int, count: int, first: Header) -> None:
    own_number, own_count = _place(header)
    if own_count != count:
        raise _foreign(header.path, f"it is file {own_number} of {own_count}, not {number} of {count}")
    if own_number != number:
        raise LoadError(f"{header.path} is misnamed: it holds shard {own_number} of {count}; rename it")
    if _tensor_count(header) != _tensor_count(first):
        counts = f"{_tensor_count(header)} tensors, and {first.path.name} of {_tensor_count(first)}"
        raise _foreign(header.path, f"it is of a model of {counts}")


def _foreign(path: Path, reason: str) -> LoadError:
    return LoadError(f"{path} belongs to another split: {reason}; download all the shards from one place")
