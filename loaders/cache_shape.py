"""What a block, a layer or a whole model keeps of each sequence."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class CacheShape:
    """Shapes add up. Windowed layers share one table of pages, which the widest window decides."""

    full_bytes: int = 0  # for each token, in attention over all earlier tokens
    window_bytes: int = 0  # for each token inside the window
    window: int = 0
    state_bytes: int = 0  # in each slot of recurrent state

    def __add__(self, other: "CacheShape") -> "CacheShape":
        return CacheShape(
            self.full_bytes + other.full_bytes,
            self.window_bytes + other.window_bytes,
            max(self.window, other.window),
            self.state_bytes + other.state_bytes,
        )
