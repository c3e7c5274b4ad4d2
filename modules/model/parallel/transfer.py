"""Moves a follower's share of a page or a slot to rank 0, and back."""

import struct
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from halfbyte.kernels.transfer import Bytes, Kept, Transfer
from halfbyte.modules.model.parallel.peers import Peers

ITEM = b"item"  # starts a message that names an item. It asks for that item, unless its bytes follow
HEADER = struct.Struct("<4sii")  # ITEM, the kind and the index


class FollowerTransfer:
    """The Transfer of another rank, on rank 0. `sizes` are by kind."""

    def __init__(
        self,
        peers: Peers,
        rank: int,
        naming_losses: Callable[[], AbstractContextManager[None]],
        layout: str,
        sizes: Sequence[int],
    ) -> None:
        self.layout = layout
        self._peers, self._rank, self._naming_losses, self._sizes = peers, rank, naming_losses, sizes

    def size(self, kind: Kept) -> int:
        return self._sizes[kind]

    def read(self, kind: Kept, index: int) -> bytes:
        if not self._sizes[kind]:
            return b""
        with self._naming_losses():
            self._peers.send_bytes(HEADER.pack(ITEM, kind, index), [self._rank])
            return bytes(self._peers.receive_bytes(self._rank))

    def write(self, kind: Kept, index: int, data: Bytes) -> None:
        if self._sizes[kind]:
            with self._naming_losses():
                self._peers.send_bytes(HEADER.pack(ITEM, kind, index) + data, [self._rank])


def move_item(message: bytearray, own: Transfer, peers: Peers) -> None:
    """A follower's half of it."""
    _, kind, index = HEADER.unpack_from(message)
    if data := memoryview(message)[HEADER.size :]:
        own.write(Kept(kind), index, data)
    else:
        peers.send_bytes(own.read(Kept(kind), index), [0])
