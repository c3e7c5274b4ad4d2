"""A folder with one document for each named thing: the characters, or the presets."""

import itertools
import logging
import re
import threading
import time
from collections.abc import Callable, Container, Iterator
from pathlib import Path
from typing import Generic, TypeVar

from halfbyte.modules.library.documents import Document, to_yaml, write_atomically
from halfbyte.modules.library.errors import ActionError, BadFile

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
SUFFIXES = (".yaml", ".yml", ".json", ".txt")  # of files with one stem, the first is read
LONGEST_NAME = 200


def safe_stem(name: str) -> str:
    """A file name that stays in its folder and is legal on every system."""
    stem = re.sub(r'[\x00-\x1f\x7f<>:"/\\|?*]', "_", name).encode()[:120].decode(errors="ignore").strip(". ")
    return f"{stem}_" if re.fullmatch(r"|con|prn|aux|nul|(com|lpt)\d", stem, re.IGNORECASE) else stem


def require_name(name: str) -> None:
    if not 0 < len(name.strip()) <= LONGEST_NAME:
        raise ActionError(f"Give it a name of 1 to {LONGEST_NAME} characters")


def unique_name(name: str, taken: Container[str], pattern: str = "{} ({})") -> str:
    numbered = (pattern.format(name, count) for count in itertools.count(2))
    return next(each for each in itertools.chain([name], numbered) if each not in taken)


class DocumentFolder(Generic[Item]):
    """The documents in a folder, by the names that they hold.

    Other programs may add and remove files. One that cannot be read is logged, and never overwritten.
    """

    def __init__(self, folder: Path, read: Callable[[str, bytes], tuple[str, Item]]) -> None:
        self.lock = threading.RLock()  # hold it from a look at the names until the write that relies on it
        self._folder = folder
        self._read = read  # (file name, contents) -> (the thing's name, the thing)
        self._seen: dict[tuple[Path, int, int], tuple[str, Item] | None] = {}

    def entries(self) -> dict[str, tuple[Path, Item]]:
        found: dict[str, tuple[Path, Item]] = {}
        with self.lock:
            for path, (name, item) in self._readable():
                found[unique_name(name, found)] = path, item
        return dict(sorted(found.items(), key=lambda entry: entry[0].casefold()))

    def save(self, name: str, document: Document) -> Path:
        data = to_yaml(document)
        with self.lock:
            entry = self.entries().get(name)
            path = entry[0].with_suffix(".yaml") if entry else self._new_path(name)
            write_atomically(path, data)
        return path

    def delete(self, path: Path) -> None:
        """Its files move to a subfolder, from where they can be put back."""
        destination = self._folder / "deleted" / f"{time.time_ns()}"
        destination.mkdir(parents=True)
        for file in self._files():
            if file.stem == path.stem:
                file.rename(destination / file.name)

    def _new_path(self, name: str) -> Path:
        require_name(name)
        taken = {path.stem.casefold() for path in self._files()}  # some file systems ignore case
        stem = safe_stem(name)
        return self._folder / f"{stem}{unique_name(stem.casefold(), taken)[len(stem.casefold()) :]}.yaml"

    def _files(self) -> list[Path]:
        files = sorted(self._folder.iterdir()) if self._folder.is_dir() else []
        return [path for path in files if path.is_file() and not path.name.startswith(".")]

    def _readable(self) -> Iterator[tuple[Path, tuple[str, Item]]]:
        files = self._files()
        preferred = {path.stem: path for suffix in SUFFIXES[::-1] for path in files if path.suffix == suffix}
        earlier, self._seen = self._seen, {}
        for _, path in sorted(preferred.items()):
            try:
                status = path.stat()
            except FileNotFoundError:  # it has just been deleted
                continue
            key = path, status.st_mtime_ns, status.st_ino
            named = self._seen[key] = earlier[key] if key in earlier else self._read_or_warn(path)
            if named is not None:
                yield path, named

    def _read_or_warn(self, path: Path) -> tuple[str, Item] | None:
        try:
            return self._read(path.name, path.read_bytes())
        except (BadFile, OSError) as error:
            logger.warning("Skipped a file in %s: %s", self._folder, error)
            return None
