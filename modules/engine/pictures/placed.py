"""A prompt's pictures: where they lie, and what they change of its rows."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from halfbyte.kernels.batch import PictureRows, Span

Values = NDArray[np.float32]  # [levels, rows, width], as in PictureRows


@dataclass(frozen=True, slots=True, eq=False)
class Expansion:
    """What stands for one picture in a prompt."""

    key: bytes  # a digest of its file
    # Ordinary text around `tokens`. It is tokenized with its neighbours, as transformers' processors do.
    before: str
    after: str
    tokens: Sequence[int]
    rows: NDArray[np.int32]  # the indexes into `tokens` whose embeddings the tower gives, ascending
    grid: tuple[int, int] | None  # the height and width of `rows`, if they are turned by their place in it


@dataclass(frozen=True, slots=True, eq=False)
class Placed:
    expansion: Expansion
    position: int  # of its first token
    data: bytes = field(repr=False)

    @property
    def key(self) -> bytes:
        return self.expansion.key

    @property
    def positions(self) -> NDArray[np.int32]:
        """Of its rows."""
        return self.expansion.rows + self.position

    @property
    def start(self) -> int:
        return self.position + int(self.expansion.rows[0])

    @property
    def end(self) -> int:
        return self.position + int(self.expansion.rows[-1]) + 1


def runs_of(rows: NDArray[np.int32]) -> list[range]:
    """Ascending numbers, as runs of consecutive ones."""
    return [range(run[0], run[-1] + 1) for run in np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)]


class PromptPictures:
    """With `both_ways`, each run of a picture's rows sees itself whole, and so must lie in one step.

    `stand_in` is the token that the model looks up for those rows.
    """

    def __init__(self, placed: Sequence[Placed], both_ways: bool, stand_in: int) -> None:
        self.placed = placed
        self._stand_in = stand_in
        self._whole = [run for each in placed for run in runs_of(each.positions)] if both_ways else []

    def within(self, start: int, end: int | None = None) -> Iterator[Placed]:
        """Those that reach into these positions, in order."""
        return (each for each in self.placed if start < each.end and (end is None or each.start < end))

    def run_cut_at(self, position: int) -> range | None:
        """The rows that a step which ends before this position would wrongly part."""
        return next((run for run in self._whole if run.start < position < run.stop), None)

    def fill(self, span: Span, values_of: Callable[[Placed], Values]) -> Span:
        """A span of the prompt or of its reply, with what the pictures change of it."""
        start, end = span.cached_tokens, span.cached_tokens + len(span.tokens)
        rotary_positions = self._rotary_positions(start, end)
        rows, values = [], []
        for each in self.within(start, end):
            first, last = each.positions.searchsorted([start, end])
            rows.append(each.positions[first:last] - start)
            values.append(values_of(each)[:, first:last])
        if not rows:
            is_plain = rotary_positions is None
            return (
                span if is_plain else replace(span, pictures=PictureRows(rotary_positions=rotary_positions))
            )
        tokens, pasted = np.array(span.tokens), np.concatenate(rows)
        tokens[pasted] = self._stand_in
        own = PictureRows(pasted, np.concatenate(values, 1), rotary_positions, self._last_seen(start, end))
        return replace(span, tokens=tokens.tolist(), pictures=own)

    def _last_seen(self, start: int, end: int) -> NDArray[np.int32] | None:
        if not self._whole:
            return None
        last_seen = np.arange(start, end, dtype=np.int32)
        for run in self._whole:
            last_seen[max(0, run.start - start) : max(0, run.stop - start)] = run.stop - 1
        return last_seen

    def _rotary_positions(self, start: int, end: int) -> NDArray[np.int32] | None:
        """A grid takes only as many positions as its longer side, so the text after it falls behind."""
        grids = [(each, grid) for each in self.within(0, end) if (grid := each.expansion.grid)]
        if not grids:
            return None
        by_axis, behind = np.arange(start, end, dtype=np.int32).repeat(3).reshape(-1, 3), 0
        for each, (height, width) in grids:
            if start < each.end:
                places = np.arange(max(start, each.start), min(end, each.end)) - each.start
                offsets = np.stack([0 * places, places // width, places % width], 1)
                by_axis[places + each.start - start] = each.start - behind + offsets
            saved = height * width - max(height, width)
            by_axis[max(0, each.end - start) :] -= saved
            behind += saved
        return by_axis
