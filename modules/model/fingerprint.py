"""Names all that decides the bytes of a model's pages, so that no other load takes them for its own."""

import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch

if TYPE_CHECKING:
    from halfbyte.kernels.backend import Limits

CODE_FOLDERS = ("kernels", "loaders", "modules/model", "modules/engine")
CODE_SUFFIXES = (".py", ".so", ".cu", ".cuh")
SAMPLES, SAMPLE_BYTES = 16, 4096  # of each file


class FileStamp(NamedTuple):
    path: Path
    contents: object  # changes with what the file holds
    status_ns: int = 0  # also changes with its permissions or links, and cannot be set back


def file_stamps(paths: Iterable[Path]) -> list[FileStamp]:
    """Changes with the files, which are too large to read whole. Samples stand in where times are fixed."""
    stamps = []
    for path in map(Path.resolve, paths):
        try:
            with path.open("rb", buffering=0) as file:
                found = os.fstat(file.fileno())
                starts = (found.st_size * index // SAMPLES for index in range(SAMPLES))
                samples = _digest(os.pread(file.fileno(), SAMPLE_BYTES, start) for start in starts)
            stamps.append(FileStamp(path, (found.st_size, found.st_mtime_ns, samples), found.st_ctime_ns))
        except OSError as error:  # whatever needs the file reports that
            stamps.append(FileStamp(path, error.errno))
    return stamps


def build_digest() -> str:
    """Of halfbyte's own code and compiled kernels. Unlike a version, it changes with every commit."""
    root = Path(__file__).resolve().parents[2]
    paths = sorted(path for folder in CODE_FOLDERS for path in (root / folder).rglob("*"))
    return _digest(path.read_bytes() for path in paths if path.suffix in CODE_SUFFIXES)


def fingerprint(origin: str, kernels: str, limits: "Limits") -> str:
    """`origin` is a LazyModel's, and `kernels` the backends' descriptions, whose threads change no value."""
    libraries = torch.__version__, torch.backends.cpu.get_cpu_capability()  # for rounding and rotary tables
    parts = origin, re.sub(r", \d+ threads?\b", "", kernels), limits.kv_bits, libraries, build_digest()
    return _digest([repr(parts).encode()])


def _digest(pieces: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for piece in pieces:
        digest.update(piece)
    return digest.hexdigest()
