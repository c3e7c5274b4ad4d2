"""The Transfer of a program that keeps its pages and states in tensors."""

from collections.abc import Callable

import torch
from torch import Tensor

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.transfer import Bytes, Kept, cut


class TensorTransfer:
    """An item crosses to or from the tensors' device in one copy.

    `views` gives an item's part of each tensor, which it lengthens if the item lies past the end.
    """

    def __init__(self, limits: Limits, views: Callable[[Kept, int], list[Tensor]]) -> None:
        self._counts = limits.pages, limits.window_pages or 0, limits.slots  # by kind
        self._views = views
        self._sizes = [sum(view.nbytes for view in views(kind, 0)) for kind in Kept]
        self.layout = str(self._sizes)

    def size(self, kind: Kept) -> int:
        return self._sizes[kind]

    def read(self, kind: Kept, index: int) -> bytes:
        if not self._sizes[kind]:
            return b""
        return torch.cat([view.flatten() for view in self._as_bytes(kind, index)]).numpy(force=True).tobytes()

    def write(self, kind: Kept, index: int, data: Bytes) -> None:
        (whole,) = cut(data, [self._sizes[kind]])
        if whole:
            views = self._as_bytes(kind, index)
            values = torch.frombuffer(bytearray(whole), dtype=torch.uint8).to(views[0].device)
            for view, piece in zip(views, values.split([view.nbytes for view in views]), strict=True):
                view.copy_(piece.view(view.shape))

    def _as_bytes(self, kind: Kept, index: int) -> list[Tensor]:
        if not 0 <= index < self._counts[kind]:
            raise ValueError("no such page or slot")
        return [view.view(torch.uint8) for view in self._views(kind, index) if view.nbytes]
