"""Moves KV pages and recurrent states out of a program and into one, as bytes in the backend's own layout.

It imports no torch.
"""

from collections.abc import Sequence
from enum import IntEnum
from typing import Protocol

Bytes = bytes | bytearray | memoryview


class Kept(IntEnum):
    """The kinds of item that a `Span` names. An item holds its share of every layer."""

    PAGE = 0  # with the windowed layers too, if `Limits.window_pages` is None
    WINDOW_PAGE = 1
    SLOT = 2


class Transfer(Protocol):
    """Use it between steps, on the thread that runs them. A wrong index or length raises ValueError."""

    @property
    def layout(self) -> str:
        """Differs between two ways of dividing one model among programs."""

    def size(self, kind: Kept) -> int:
        """The bytes of one item, or 0 if no layer keeps that kind."""

    def read(self, kind: Kept, index: int) -> bytes: ...

    def write(self, kind: Kept, index: int, data: Bytes) -> None:
        """`data` is what `read` gave, in any program of the same ops, backend and build."""


def cut(data: Bytes, sizes: Sequence[int]) -> list[memoryview]:
    """`data` in consecutive pieces of these sizes."""
    if len(data) != sum(sizes):
        raise ValueError(f"an item of this cache has {sum(sizes)} bytes, not {len(data)}")
    rest, pieces = memoryview(data), []
    for size in sizes:
        pieces.append(rest[:size])
        rest = rest[size:]
    return pieces


class JoinedTransfer:
    """The items of several programs, end to end."""

    def __init__(self, parts: Sequence[Transfer]) -> None:
        self._parts = parts

    @property
    def layout(self) -> str:
        return " + ".join(part.layout for part in self._parts)

    def size(self, kind: Kept) -> int:
        return sum(part.size(kind) for part in self._parts)

    def read(self, kind: Kept, index: int) -> bytes:
        return b"".join(part.read(kind, index) for part in self._parts)

    def write(self, kind: Kept, index: int, data: Bytes) -> None:
        pieces = cut(data, [part.size(kind) for part in self._parts])
        for part, piece in zip(self._parts, pieces, strict=True):
            part.write(kind, index, piece)
