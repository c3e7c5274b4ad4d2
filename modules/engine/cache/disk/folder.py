"""The prompt cache's folder: private, and within one bound for all the models and processes that use it.

    usage           the format's version and the bytes in use. Whoever adds or evicts files holds its lock
    partial         the file that is being written
    MODEL/model     the path of a model's weights
    MODEL/NAME.kv   an entry. Its time of modification is its `stamp`, and the lowest is evicted first

Files with other names are never touched.
"""

import fcntl
import hashlib
import heapq
import os
import re
import shutil
import stat
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from halfbyte.kernels.errors import HalfbyteError

FOLDER_NAME = "prompt_cache"  # in the user-data folder
DIGEST = "[0-9a-f]" * 32  # as a glob
SUFFIX = ".kv"
BLOCK_BYTES = 4096  # a file counts as whole blocks
SPARED_BYTES = 256 << 20  # of the disk stay free for chats and everything else
REUSE_FACTOR = 100  # a scan is recent for so many times as long as it took


def make_private(root: Path) -> None:
    """Makes the folder if need be, for its owner alone. Raises HalfbyteError if it cannot be that."""
    try:
        root.mkdir(0o700, parents=True, exist_ok=True)
        if root.stat().st_uid == os.geteuid() and stat.S_IMODE(root.stat().st_mode) != 0o700:
            root.chmod(0o700)
        found = root.stat()
    except OSError as error:
        raise HalfbyteError(f"The prompt cache cannot be kept in {root}: {error.strerror}") from error
    if found.st_uid != os.geteuid() or found.st_mode & 0o077:
        raise HalfbyteError(
            f"The prompt cache holds prompts, and other users could read {root}; make it your own folder, "
            "on a file system with permissions, or choose another --user-data-dir"
        )


def held_bytes(root: Path) -> int:
    return sum(size for _, _, size in _entries(root))


def forget_deleted_models(root: Path) -> None:
    """Deletes the entries of each model whose weights have gone, and what a killed writer left."""
    if not root.is_dir():
        return
    with _locked(root) as usage:
        (root / "partial").unlink(missing_ok=True)
        for folder in filter(Path.is_dir, root.glob(DIGEST)):
            note = folder / "model"
            if not note.is_file() or not os.path.exists(note.read_bytes()):
                os.ftruncate(usage, 0)  # so the next writer counts again
                shutil.rmtree(folder)


class ModelFolder:
    """One model's entries. Only one thread may change them through this object."""

    def __init__(self, root: Path, limit_bytes: int, model: Path) -> None:
        self.root, self.limit_bytes = root, limit_bytes
        self._model = os.fsencode(model.parent.resolve() / model.name)
        self._folder = root / hashlib.blake2b(self._model, digest_size=16).hexdigest()
        self._oldest: list[tuple[int, str, int]] = []  # a heap of every model's entries, as last seen
        self._scan_expires = 0.0

    def path(self, name: bytes) -> str:
        return f"{self._folder}/{name.hex()}{SUFFIX}"

    def renew(self, name: bytes, stamp: int) -> bool:
        """Raises an entry's stamp, and says whether there is such an entry."""
        try:
            if _stamp(os.stat(self.path(name))) < stamp:
                os.utime(self.path(name), ns=(stamp, stamp))
        except FileNotFoundError:
            return False
        return True

    def add(self, name: bytes, stamp: int, pieces: Sequence[bytes]) -> bool:
        """Writes an entry whole or not at all, and only in place of older ones. False if it has no room."""
        size = _blocks(sum(map(len, pieces)))
        if not os.path.exists(self._model):
            raise HalfbyteError(f"{os.fsdecode(self._model)} has gone, so its prompts are not kept on disk")
        if size > self.limit_bytes:
            return False
        make_private(self.root)  # its owner may have deleted it
        with _locked(self.root) as usage:
            if self.renew(name, stamp):
                return True
            if not self._reserve(usage, size, stamp):
                return False
            if not (note := self._folder / "model").exists():
                self._folder.mkdir(0o700, exist_ok=True)
                self._write(str(note), [self._model], stamp)
            self._write(self.path(name), pieces, stamp)
        if time.monotonic() < self._scan_expires:
            heapq.heappush(self._oldest, (stamp, self.path(name), size))
        return True

    def trim(self) -> None:
        """Counts the entries anew, and evicts those that the bound does not hold."""
        make_private(self.root)
        with _locked(self.root) as usage:
            os.ftruncate(usage, 0)
            self._reserve(usage, 0, time.time_ns())

    def _reserve(self, usage: int, size: int, stamp: int) -> bool:
        """The count rises before a file is written, so after a kill or an error it is never too low."""
        recorded = re.fullmatch(rb"1 (\d{20})\n", os.pread(usage, 64, 0))
        used = int(recorded[1]) if recorded else self._scan()
        free = shutil.disk_usage(self.root).free - SPARED_BYTES
        has_scanned = not recorded
        while excess := max(0, used + size - self.limit_bytes, size - free):
            if not has_scanned and (not self._oldest or time.monotonic() >= self._scan_expires):
                used, has_scanned = self._scan(), True
            elif self._oldest and self._oldest[0][0] <= stamp:
                freed = self._evict_oldest()
                used, free = max(0, used - freed), free + freed
            else:
                break
        os.ftruncate(usage, os.pwrite(usage, b"1 %020d\n" % (used if excess else used + size), 0))
        return not excess

    def _scan(self) -> int:
        began = time.thread_time()
        self._oldest = sorted(_entries(self.root))
        self._scan_expires = time.monotonic() + REUSE_FACTOR * (time.thread_time() - began)
        return sum(size for _, _, size in self._oldest)

    def _evict_oldest(self) -> int:
        """The bytes that were freed: none if the entry has been renewed or deleted since it was seen."""
        stamp, path, size = heapq.heappop(self._oldest)
        with suppress(FileNotFoundError):
            if (renewed := _stamp(os.stat(path))) <= stamp:
                os.unlink(path)
                return size
            heapq.heappush(self._oldest, (renewed, path, size))
        return 0

    def _write(self, path: str, pieces: Sequence[bytes], stamp: int) -> None:
        """It does not wait for the disk: an entry that a power cut spoils fails its checksum."""
        partial = self.root / "partial"
        try:
            partial.unlink(missing_ok=True)
            with open(partial, "xb", opener=_private) as file:
                file.writelines(pieces)
            os.utime(partial, ns=(stamp, stamp))
            partial.replace(path)
        except OSError:
            partial.unlink(missing_ok=True)
            raise


@contextmanager
def _locked(root: Path) -> Iterator[int]:
    """The descriptor of `usage`. The system frees the lock of a process that is killed."""
    usage = _private(str(root / "usage"), os.O_RDWR | os.O_CREAT)
    try:
        fcntl.flock(usage, fcntl.LOCK_EX)
        yield usage
    finally:
        os.close(usage)


def _private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def _entries(root: Path) -> Iterator[tuple[int, str, int]]:
    """Each one's stamp, path and size."""
    for folder in root.glob(DIGEST):
        for path in folder.glob(DIGEST + SUFFIX):
            with suppress(FileNotFoundError):
                if stat.S_ISREG((found := path.stat()).st_mode):
                    yield _stamp(found), str(path), _blocks(found.st_size)


def _stamp(found: os.stat_result) -> int:
    """A time that has not come yet is from a wrong clock, and must not keep its entry for ever."""
    return found.st_mtime_ns if found.st_mtime_ns <= time.time_ns() else 0


def _blocks(size: int) -> int:
    return -(-size // BLOCK_BYTES) * BLOCK_BYTES
