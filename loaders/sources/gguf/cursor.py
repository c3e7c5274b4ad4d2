"""Reads a GGUF header's values in order, and trusts no length before checking it against the file."""

import os
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from halfbyte.loaders.errors import LoadError

MAX_HEADER_BYTES = 64 << 20  # the largest vocabularies take about 16 MiB
WINDOW_BYTES = 1 << 18
LENGTH = struct.Struct("<Q")


def damaged(path: Path, reason: str) -> LoadError:
    return LoadError(f"{path} is damaged: {reason}; download it again")


def shown(value: object) -> str:
    """A file's own text or value, made short and printable for a message of one line."""
    text = str(value)[:100]
    if not text.isprintable():
        text = "".join(letter if letter.isprintable() else "?" for letter in text)
    return text or '""'


class Cursor:
    """A position in a file, and a window of the bytes there. What is skipped is never held."""

    def __init__(self, path: Path, file: BinaryIO, position: int) -> None:
        self.path, self.position = path, position
        self.file_bytes = os.fstat(file.fileno()).st_size
        self._file = file
        self._window, self._window_start = b"", 0

    def require(self, size: int, what: str) -> None:
        """Refuses `what` unless `size` more bytes can be part of the header."""
        if self.position + size > self.file_bytes:
            raise LoadError(
                f"{self.path} is truncated or damaged: its {self.file_bytes:,} bytes cannot hold {what}; "
                "download it again"
            )
        if self.position + size > MAX_HEADER_BYTES:
            raise damaged(self.path, f"with {what}, its header passes {MAX_HEADER_BYTES >> 20} MiB")

    def skip(self, size: int, what: str) -> None:
        self.require(size, what)
        self.position += size

    def numbers(self, layout: str, what: str) -> tuple[Any, ...]:
        """The values of a `struct` layout, little-endian."""
        size = struct.calcsize(f"<{layout}")
        offset = self._fill(size, what)
        self.position += size
        return struct.unpack_from(f"<{layout}", self._window, offset)

    def string(self, what: str, limit: int = MAX_HEADER_BYTES) -> str:
        return self.raw_string(what, limit).decode(errors="replace")

    def raw_string(self, what: str, limit: int = MAX_HEADER_BYTES) -> bytes:
        (size,) = self.numbers("Q", what)
        self.require(size, what)
        if size > limit:
            raise damaged(self.path, f"{what} takes {size:,} bytes, and the limit is {limit:,}")
        offset = self._fill(size, what)
        self.position += size
        return self._window[offset : offset + size]

    def skip_strings(self, count: int, what: str) -> None:
        """Most of a header's time is spent in this loop, so it leaves bounds to `unpack_from`."""
        unpack = LENGTH.unpack_from
        while count:
            offset, window = self._fill(LENGTH.size, what), self._window
            try:
                for done in range(count):  # noqa: B007
                    offset += 8 + unpack(window, offset)[0]
                count = 0
            except (struct.error, OverflowError):
                count -= done
            self.skip(self._window_start + offset - self.position, what)

    def strings(self, count: int, what: str) -> list[str]:
        unpack = LENGTH.unpack_from
        found: list[str] = []
        while len(found) < count:
            found.append(self.string(what))  # this moves the window, and the loop takes what else it holds
            offset, window = self.position - self._window_start, self._window
            last = len(window) - 8
            for _ in range(count - len(found)):
                if offset > last or (end := offset + 8 + unpack(window, offset)[0]) > last:
                    break
                found.append(window[offset + 8 : end].decode("utf-8", "replace"))
                offset = end
            self.position = self._window_start + offset
        return found

    def read_at(self, offset: int, size: int) -> bytes:
        """Bytes that are known to lie within the file."""
        self._file.seek(offset)
        if len(data := self._file.read(size)) < size:
            raise damaged(self.path, "it shrank while it was being read")
        return data

    def _fill(self, size: int, what: str) -> int:
        """Makes the window hold the next `size` bytes, and gives their offset in it."""
        self.require(size, what)
        if self.position + size > self._window_start + len(self._window):
            ahead = min(WINDOW_BYTES, self.file_bytes - self.position)
            self._window, self._window_start = self.read_at(self.position, max(size, ahead)), self.position
        return self.position - self._window_start


@contextmanager
def open_cursor(path: Path, position: int = 0) -> Iterator[Cursor]:
    try:
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would wait for ever
            raise LoadError(f"{path} is not a file; name a GGUF file")
        with path.open("rb") as file:
            yield Cursor(path, file, position)
    except FileNotFoundError:
        raise LoadError(f"{path} is missing; download it again") from None
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from error
