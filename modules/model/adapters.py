"""The adapters that a loaded model has read. Any thread may ask for one."""

import hashlib
import logging
import os
import threading
from collections import OrderedDict
from weakref import WeakValueDictionary

from halfbyte.kernels.adapter import Adapter
from halfbyte.kernels.host import GIB, available_memory
from halfbyte.loaders.adapters.read import read_adapter
from halfbyte.loaders.checkpoints.checkpoint import Checkpoint
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.local.adapters import LocalAdapter, is_copy_of

logger = logging.getLogger(__name__)

KEPT_ADAPTERS, KEPT_BYTES = 16, GIB  # of those that no request is using; the latest always stays
COPIES = 3  # of its file: as read, as cut for the linears, and as repacked


class Adapters:
    def __init__(self, base: Checkpoint, ranks: int = 1) -> None:
        self._base, self._ranks = base, ranks
        self._alive: WeakValueDictionary[bytes, Adapter] = WeakValueDictionary()
        self._recent: OrderedDict[bytes, Adapter] = OrderedDict()  # the least recently used first
        self._reading, self._keeping = threading.Lock(), threading.Lock()

    def get(self, adapter: LocalAdapter) -> Adapter:
        """Files that have changed are read again, and share no cached page with what they held before."""
        if self._ranks > 1:
            raise LoadError(f"The adapter {adapter.name} cannot run with --tensor-parallel; drop that flag")
        key, size = _identity(adapter)
        if (found := self._alive.get(key)) is None:
            with self._reading:
                found = self._alive[key] = self._alive.get(key) or self._read(adapter, key, size)
        with self._keeping:
            recent = self._recent
            recent[key] = found
            recent.move_to_end(key)
            while len(recent) > (
                1 if sum(one.nbytes for one in recent.values()) > KEPT_BYTES else KEPT_ADAPTERS
            ):
                recent.popitem(last=False)
        return found

    def _read(self, adapter: LocalAdapter, key: bytes, size: int) -> Adapter:
        if COPIES * size > (free := available_memory()):
            needed = f"{COPIES * size / GIB:.2f} GiB of memory, but {free / GIB:.2f} GiB is free"
            raise LoadError(f"The adapter {adapter.name} needs {needed}; close other programs")
        found, base = read_adapter(adapter, self._base, key), self._base.name
        logger.info("Read the adapter %s for %s: %d MiB", adapter.name, base, found.nbytes >> 20)
        if (stated := adapter.stated_base()) and not is_copy_of(base, stated):
            logger.warning(
                "%s was trained on %s; check that %s is a copy of that", adapter.name, stated, base
            )
        return found


def _identity(adapter: LocalAdapter) -> tuple[bytes, int]:
    """A key that changes with its files, and their size."""
    try:
        found = [os.stat(path) for path in adapter.files]
    except OSError as error:
        raise LoadError(
            f"The adapter {adapter.name} cannot be read: {error.filename}: {error.strerror}"
        ) from error
    stamps = [(one.st_ino, one.st_size, one.st_mtime_ns, one.st_ctime_ns) for one in found]
    named = repr((adapter.path.resolve(), stamps))  # and not by its device, whose number a restart may change
    return hashlib.blake2b(named.encode(), digest_size=16).digest(), found[-1].st_size
