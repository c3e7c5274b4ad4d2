"""The Transfer of a native program."""

from types import ModuleType

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.transfer import Bytes, Kept, cut


class NativeTransfer:
    """The native module has a memory for each kind. Without `window_pages`, a page spans two of them."""

    def __init__(self, native: ModuleType, handle: object, limits: Limits) -> None:
        self._native, self._handle = native, handle
        memories = {kind: [kind] for kind in Kept}
        if limits.window_pages is None:
            memories[Kept.PAGE] += memories[Kept.WINDOW_PAGE]
            memories[Kept.WINDOW_PAGE] = []
        self._sizes = {  # by kind, and then by each memory that has a part of it
            kind: {int(memory): size for memory in own if (size := native.item_bytes(handle, int(memory)))}
            for kind, own in memories.items()
        }
        self.layout = str([self.size(kind) for kind in Kept])

    def size(self, kind: Kept) -> int:
        return sum(self._sizes[kind].values())

    def read(self, kind: Kept, index: int) -> bytes:
        return b"".join([self._native.read_item(self._handle, memory, index) for memory in self._sizes[kind]])

    def write(self, kind: Kept, index: int, data: Bytes) -> None:
        sizes = self._sizes[kind]
        for memory, piece in zip(sizes, cut(data, list(sizes.values())), strict=True):
            self._native.write_item(self._handle, memory, index, piece)
