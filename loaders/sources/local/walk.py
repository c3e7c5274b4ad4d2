"""Reads folders and small files that may be huge, looped, damaged or not ours to read."""

import json
import os
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

MAX_DEPTH = 5  # folders below the root
MAX_ENTRIES = 50_000  # files and folders seen, after which only the root's own folders are opened
MAX_DOCUMENT_BYTES = 1 << 20


@dataclass(slots=True)
class Folder:
    path: Path
    parts: tuple[str, ...]  # its path from the root
    is_repeat: bool = False  # a link to a folder that was walked already; it is not walked again
    files: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)  # emptied by the caller to keep the walk out of them


def walk(root: Path) -> Iterator[Folder]:
    """The folders under `root`, the shallowest first. Links are followed and hidden names left out."""
    waiting, seen, entries = deque([Folder(root, ())]), set[tuple[int, int]](), 0
    while waiting and (entries < MAX_ENTRIES or len(waiting[0].parts) == 1):
        folder = waiting.popleft()
        try:
            status = os.stat(folder.path)
            with os.scandir(folder.path) as listing:
                found = sorted(listing, key=lambda entry: entry.name)
        except OSError:
            continue
        entries += len(found)
        for entry in found:
            with suppress(OSError, UnicodeError):
                entry.name.encode()  # a name that is not text cannot be shown or sent
                if not entry.name.startswith(".") and (entry.is_file() or entry.is_dir()):
                    (folder.files if entry.is_file() else folder.folders).append(entry.name)
        folder.is_repeat = (status.st_dev, status.st_ino) in seen
        seen.add((status.st_dev, status.st_ino))
        yield folder
        if not folder.is_repeat and len(folder.parts) < MAX_DEPTH:
            waiting.extend(Folder(folder.path / name, (*folder.parts, name)) for name in folder.folders)


def read_start(path: Path, count: int = MAX_DOCUMENT_BYTES) -> bytes:
    """A plain file's first bytes; none if it cannot be read."""
    with suppress(OSError, ValueError):
        if os.path.isfile(path):
            with open(path, "rb", buffering=0) as file:
                return file.read(min(count, os.fstat(file.fileno()).st_size))
    return b""


def read_object(path: Path) -> dict[str, Any]:
    """A file's JSON object; an empty one if it holds anything else."""
    try:
        document = json.loads(read_start(path))
    except (ValueError, RecursionError):
        return {}
    return document if isinstance(document, dict) else {}
