"""What a block, a layer or a whole model keeps of each sequence."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class CacheShape:
    """Shapes add up. Windowed layers share one table of pages, which the widest window decides.

    Keys and values are counted in 16 bits, and `in_bits` gives the shape for a program's `kv_bits`.
    """

    full_bytes: int = 0  # for each token, in attention over all earlier tokens
    window_bytes: int = 0  # for each token inside the window
    window: int = 0
    state_bytes: int = 0  # in each slot of recurrent state
    full_saving: int = 0  # the part of `full_bytes` that 8 bits save
    window_saving: int = 0

    def in_bits(self, kv_bits: int) -> "CacheShape":
        if kv_bits == 16:
            return self
        full_bytes, window_bytes = self.full_bytes - self.full_saving, self.window_bytes - self.window_saving
        return CacheShape(full_bytes, window_bytes, self.window, self.state_bytes)

    def __add__(self, other: "CacheShape") -> "CacheShape":
        return CacheShape(
            self.full_bytes + other.full_bytes,
            self.window_bytes + other.window_bytes,
            max(self.window, other.window),
            self.state_bytes + other.state_bytes,
            self.full_saving + other.full_saving,
            self.window_saving + other.window_saving,
        )
