"""A loaded model's entries on disk: each is one page or slot, checked when read and written by a thread."""

import hashlib
import logging
import os
import struct
import threading
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.kernels.transfer import Kept, Transfer
from halfbyte.modules.engine.cache.disk.folder import BLOCK_BYTES, ModelFolder, forget_deleted_models

logger = logging.getLogger(__name__)

MAGIC, VERSION = b"halfbyte", 1
HEADER = struct.Struct("<8sI16sI")  # those two, the entry's name, and the CRC-32 of the item that follows
PENDING_BYTES = 64 << 20  # wait for the disk, and at most one item more
READERS = 3  # so that the disk, the checksums and the copies into the cache overlap


class DiskStore:
    """The engine's thread uses it. No fault of the disk reaches the caller.

    `fingerprint` names the model and its kernels. A `key` is a page's, and a slot has that of the page
    before it.
    """

    def __init__(self, folder: ModelFolder, transfer: Transfer, fingerprint: str) -> None:
        self.transfer = transfer
        self._folder = folder
        self._salt = hashlib.blake2b(f"{VERSION} {fingerprint} {transfer.layout}".encode()).digest()
        self._unreadable: set[bytes] = set()  # and they could not be deleted
        self._readers = ThreadPoolExecutor(READERS, "prompt-cache-reader")
        self._writer = ThreadPoolExecutor(1, "prompt-cache-writer")
        self._changed = threading.Condition()
        self._pending_bytes = 0
        self._pending_names: set[bytes] = set()
        self._last_fault = ""
        self._submit(partial(forget_deleted_models, folder.root))
        self._submit(folder.trim)

    def holds(self, kind: Kept, key: bytes) -> bool:
        name = self._name(kind, key)
        return name not in self._unreadable and os.path.exists(self._folder.path(name))

    def load(self, kind: Kept, key: bytes) -> memoryview | None:
        """After None, it no longer `holds` that entry."""
        name, size = self._name(kind, key), HEADER.size + self.transfer.size(kind)
        path = self._folder.path(name)
        try:
            with open(path, "rb", opener=lambda path, flags: os.open(path, flags | os.O_NONBLOCK)) as file:
                entry = memoryview(file.read(size + 1) or b"")  # one more, so that a longer file shows
            if len(entry) == size and entry[: HEADER.size] == _header(name, entry[HEADER.size :]):
                return entry[HEADER.size :]
            fault = "is damaged" if len(entry) == size else "has the wrong size"
        except FileNotFoundError:  # another process has just evicted it
            return None
        except OSError as error:
            fault = f"cannot be read ({error.strerror})"
        logger.warning("%s of the prompt cache %s, so it is dropped and computed again", path, fault)
        try:
            os.unlink(path)
        except OSError:
            self._unreadable.add(name)
        return None

    def load_each(self, kind: Kept, keys: Iterable[bytes]) -> Iterator[memoryview | None]:
        """Like `load`, with a few read ahead."""
        ahead: deque[Future[memoryview | None]] = deque()
        for key in keys:
            ahead.append(self._readers.submit(self.load, kind, key))
            if len(ahead) > READERS:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()

    def save(self, kind: Kept, key: bytes, index: int, stamp: int) -> int:
        """Has the item at `index` written, or its entry renewed. Gives the bytes that this counts as."""
        name = self._name(kind, key)
        if name in self._pending_names or os.path.exists(self._folder.path(name)):
            return self._submit(partial(self._folder.renew, name, stamp))
        item = self.transfer.read(kind, index)
        self._pending_names.add(name)
        return self._submit(partial(self._write, name, stamp, item), len(item))

    def has_room(self, seconds: float = 0) -> bool:
        """Whether more may be saved, once the disk has had up to so long to catch up."""
        with self._changed:
            return self._changed.wait_for(lambda: self._pending_bytes < PENDING_BYTES, seconds)

    def flush(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._pending_bytes)

    def _name(self, kind: Kept, key: bytes) -> bytes:
        return hashlib.blake2b(self._salt + bytes([kind]) + key, digest_size=16).digest()

    def _submit(self, work: Callable[[], object], item_bytes: int = 0) -> int:
        counted = BLOCK_BYTES + item_bytes
        with self._changed:
            self._pending_bytes += counted
        self._writer.submit(self._do, work, counted)
        return counted

    def _do(self, work: Callable[[], object], counted: int) -> None:
        try:
            work()
        except OSError as error:
            self._warn(f"The prompt cache in {self._folder.root} cannot be written: {error.strerror}")
        except HalfbyteError as error:
            self._warn(str(error))
        except Exception:
            logger.exception("The prompt cache failed")
        finally:
            with self._changed:
                self._pending_bytes -= counted
                self._changed.notify_all()

    def _write(self, name: bytes, stamp: int, item: bytes) -> None:
        try:
            if not self._folder.add(name, stamp, [_header(name, item), item]):
                self._warn(
                    "Part of a prompt is not kept, since --prompt-cache or the disk has no room for it"
                )
        finally:
            self._pending_names.discard(name)

    def _warn(self, fault: str) -> None:
        """Once, and not for each page."""
        if fault != self._last_fault:
            self._last_fault = fault
            logger.warning("%s", fault)


def _header(name: bytes, item: bytes | memoryview) -> bytes:
    return HEADER.pack(MAGIC, VERSION, name, zlib.crc32(item))
