"""Hands a request's choices to the scheduler a few at a time, so that other requests get in between."""

from collections import deque
from collections.abc import Iterator, Sequence

from halfbyte.modules.engine.generation import Generation

AT_ONCE = 32  # half of what a step can run
AT_ONCE_WITH_GRAMMAR = 8  # each one's mask is worked out between two steps


class Choices:
    def __init__(self, generations: Sequence[Generation]) -> None:
        self.held = deque(generations)
        self._released: list[Generation] = []
        self._most = AT_ONCE_WITH_GRAMMAR if generations[0].has_grammar else AT_ONCE

    def release(self, step_rows: int) -> Iterator[Generation]:
        """Those whose turn has come. While the earlier ones' prompts fill a step, no other is released."""
        self._released = released = [each for each in self._released if not each.ended]
        rows = sum(each.sequence.pending_tokens - 1 for each in released)
        while self.held and len(released) < self._most and rows < step_rows:
            generation = self.held.popleft()
            if not generation.ended:
                released.append(generation)
                rows += generation.sequence.pending_tokens - 1
                yield generation
