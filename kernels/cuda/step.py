"""A batch as the kernels read it: checked on the host, and copied to fixed addresses in one transfer."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.batch import PAGE_TOKENS, Batch, PictureRows, pages_for
from halfbyte.kernels.cuda.gpu import Gpu

Words = NDArray[np.int32]

GRAPH_ROWS = 64  # up to here a step that keeps every row is padded to a power of two, and replayed
SHORT_SPAN = 16  # up to this many new tokens of a sequence attend row by row
SHORT_TABLE = 256  # up to this many pages, every row of a step may be a sequence with a table of its own


def most_outputs(limits: Limits) -> int:
    """The rows that the buffers after KeepOutputRows need, a replayed step's padding included."""
    return min(limits.max_rows, max(limits.max_outputs or limits.max_rows, GRAPH_ROWS))


@dataclass(frozen=True, slots=True)
class _Paging:
    """Where a step's words hold what attention needs of one table of pages."""

    jobs: slice  # those of csrc/attend.cu, then those of csrc/prompt.cu
    places: slice  # of prompts' rows in the cache


class Step:
    """The tensors stay where they are; `load` changes their contents and the counts.

    `windowed` has False if some attention has no window, and True if some has one. `encodes` says that
    some looks both ways, `has_axes` that some has three rotary positions, and `sees_ahead` that some
    looks both ways within pictures.
    """

    def __init__(
        self,
        gpu: Gpu,
        limits: Limits,
        windowed: Collection[bool],
        recurrent: bool,
        handoff_rows: int,
        encodes: bool = False,
        has_axes: bool = False,
        sees_ahead: bool = False,
    ) -> None:
        self._gpu, self._limits, self._recurrent, self._handoff_rows = gpu, limits, recurrent, handoff_rows
        rows, self._fixed_words = limits.max_rows, 0
        self._tokens, self._positions, self._output_rows = (self._reserve(rows) for _ in range(3))
        self._live_rows = self._reserve(1)
        self._spans, self._saves = self._reserve(4 * rows * recurrent), self._reserve(rows * recurrent)
        self._encodes, self._sequences = encodes, self._reserve(4 * rows * encodes)
        self._has_axes, self._rotary_positions = has_axes, self._reserve(3 * rows * has_axes)
        self._sees_ahead, self._last_seen = sees_ahead, self._reserve(rows * sees_ahead)
        self._pagings = {kind: _Paging(self._reserve(4 * rows), self._reserve(rows)) for kind in windowed}
        self._page_columns = pages_for(limits.max_positions)
        short_tables = rows * min(self._page_columns, SHORT_TABLE)
        self._table_words = max(short_tables, most_outputs(limits) * self._page_columns)
        table_words = len(windowed) * self._table_words
        words = self._words = gpu.empty(self._fixed_words + table_words, dtype=torch.int32)

        self.tokens, self.positions = words[self._tokens], words[self._positions]
        self.output_rows = words[self._output_rows]
        self.live_rows = words[self._live_rows]  # one count, without the padding
        self.spans, self.saves = words[self._spans], words[self._saves]  # as in csrc/recurrent.cu
        self.sequences = words[self._sequences]  # as prompts in csrc/prompt.cu; positions are rows
        self.rotary_positions, self.last_seen = words[self._rotary_positions], words[self._last_seen]
        self.pictures = PictureRows()
        self.page_tables = words[self._fixed_words :]  # end to end

        self.rows = self.outputs = self.job_count = self.span_count = 0  # each with its padding
        self.replayable = False  # if so, the launches depend on `rows` alone
        self.hands_on = False  # each launch prepares the input of the next (handoff.py)
        self.prompt_count = self.longest_span = 0
        self.used_pages = 0  # of `Limits.pages`: one more than the highest that any step has named

    def jobs(self, windowed: bool) -> Tensor:
        return self._words[self._pagings[windowed].jobs]

    def places(self, windowed: bool) -> Tensor:
        return self._words[self._pagings[windowed].places]

    def load(self, batch: Batch) -> None:
        """Raises ValueError for a batch that would send a kernel out of bounds, or make blocks race."""
        rows, outputs = len(batch.tokens), len(batch.output_rows)
        counts = batch.starts[1:] - batch.starts[:-1]
        self._check_rows(batch, counts)
        fixed = np.zeros(self._fixed_words, np.int32)
        fixed[self._tokens][:rows], fixed[self._positions][:rows] = batch.tokens, batch.positions
        fixed[self._output_rows][:outputs], fixed[self._live_rows] = batch.output_rows, rows
        self.span_count, self.longest_span = len(counts), int(counts.max())

        if self._pagings or self._recurrent:
            self._check_positions(batch, counts)
        if self._recurrent:
            self._check_slots(batch, counts)
            self._plan_recurrence(batch, counts, fixed)
        if self._encodes:
            sequences = fixed[self._sequences].reshape(-1, 4)[: len(counts)]
            sequences[:, :2], sequences[:, 3] = batch.starts[:-1, None], counts
        self._plan_pictures(batch, fixed)
        tables: list[Words] = []
        for windowed, paging in self._pagings.items():
            table = (batch.window_table if windowed else batch.page_table)[:, : self._page_columns]
            self._check_pages(batch, table, windowed)
            jobs, places = fixed[paging.jobs].reshape(-1, 4), fixed[paging.places]
            self._plan_attention(batch, table, sum(map(len, tables)), jobs, places)
            tables.append(table.ravel())

        self.rows, self.outputs = rows, outputs
        is_plain = not (self.prompt_count or self._encodes) and batch.pictures.pasted is None
        self.replayable = outputs == rows <= GRAPH_ROWS and is_plain
        if self.replayable:
            padded = min(1 << (rows - 1).bit_length(), self._limits.max_rows)
            self.rows = self.outputs = self.job_count = self.span_count = self.longest_span = padded
        self.hands_on = self.replayable and self.rows <= self._handoff_rows and not batch.adapters
        words = np.concatenate([fixed, *tables], dtype=np.int32)
        self._gpu.upload(words, self._words[: len(words)])
        if batch.device_tokens is not None:
            self.tokens[:rows].copy_(batch.device_tokens)

    def _reserve(self, words: int) -> slice:
        """Each part starts on 16 bytes."""
        first = self._fixed_words
        self._fixed_words += words + -words % 4
        return slice(first, first + words)

    def _plan_attention(self, batch: Batch, table: Words, table_at: int, jobs: Words, places: Words) -> None:
        """Fills in a job for each row of a short span and for each prompt, and prompts' places."""
        starts, counts = batch.starts[:-1], np.diff(batch.starts)
        sequences = np.arange(len(counts)).repeat(counts)
        is_prompt = counts > SHORT_SPAN
        if (last_seen := batch.pictures.last_seen) is not None:  # only the prompts' kernel looks ahead
            is_prompt[sequences[last_seen > batch.positions]] = True
        firsts, in_prompt = batch.positions[starts], is_prompt[sequences]
        [short], [long] = (~in_prompt).nonzero(), is_prompt.nonzero()
        owners, pages_at = sequences[short], table_at + np.arange(len(counts)) * table.shape[1]
        jobs[:, 0] = -1
        jobs[: len(short)].T[:] = short, batch.positions[short], pages_at[owners], firsts[owners]
        jobs[len(short) :][: len(long)].T[:] = starts[long], firsts[long], pages_at[long], counts[long]
        self.job_count, self.prompt_count = len(short), len(long)
        if len(long):
            pages = table[sequences, batch.positions // PAGE_TOKENS]
            places[: len(pages)] = np.where(
                in_prompt, pages * PAGE_TOKENS + batch.positions % PAGE_TOKENS, -1
            )

    def _plan_pictures(self, batch: Batch, fixed: Words) -> None:
        self.pictures, positions = batch.pictures, batch.positions
        turns, last_seen = batch.pictures.rotary_positions, batch.pictures.last_seen
        if turns is not None and ((turns < 0) | (turns > positions[:, None])).any():
            raise ValueError("a rotary position is past its row's own")
        if self._has_axes:
            by_row = fixed[self._rotary_positions].reshape(-1, 3)
            by_row[: len(positions)] = positions[:, None] if turns is None else turns
        if last_seen is not None and self._sees_ahead:
            most, ends = np.roll(last_seen, -1), batch.starts[1:] - 1
            most[ends] = positions[ends]
            if ((last_seen < positions) | (last_seen > most)).any():
                raise ValueError("a row sees past its span, or less than the one before")
            fixed[self._last_seen][: len(positions)] = last_seen

    def _plan_recurrence(self, batch: Batch, counts: Words, fixed: Words) -> None:
        starts, spans = batch.starts[:-1], fixed[self._spans].reshape(-1, 4)[: len(counts)]
        sources = np.where(batch.positions[starts] > 0, batch.slots, -1)
        overwrites = (batch.saves >= 0) & (batch.saves == sources.repeat(counts))
        rows = np.where(overwrites, np.arange(len(overwrites)) - starts.repeat(counts), -1)
        spans.T[:] = starts, counts, sources, np.maximum.reduceat(rows, starts)
        fixed[self._saves][: len(batch.saves)] = batch.saves

    def _check_rows(self, batch: Batch, counts: Words) -> None:
        rows, kept = len(batch.tokens), batch.output_rows
        if rows > self._limits.max_rows:
            raise ValueError("the batch has too many rows")
        if len(kept) > most_outputs(self._limits):
            raise ValueError("the batch has too many output rows")
        if counts.min() < 1 or batch.starts[0] or batch.starts[-1] != rows:
            raise ValueError("a sequence has no tokens, or the starts do not span the rows")
        if len(kept) and (kept[0] < 0 or kept[-1] >= rows or (kept[1:] <= kept[:-1]).any()):
            raise ValueError("the output rows do not ascend within the batch")

    def _check_positions(self, batch: Batch, counts: Words) -> None:
        offsets = batch.positions - np.arange(len(batch.positions))
        if len(counts) < len(offsets) and (offsets != offsets[batch.starts[:-1]].repeat(counts)).any():
            raise ValueError("positions are not consecutive")
        # As unsigned, a negative number is too large.
        if batch.positions.view(np.uint32).max() >= self._limits.max_positions:
            raise ValueError("a position is past the context")

    def _check_pages(self, batch: Batch, table: Words, windowed: bool) -> None:
        if batch.positions.max() // PAGE_TOKENS >= table.shape[1]:
            raise ValueError("a sequence has too few KV pages")
        if table.size > self._table_words:
            raise ValueError("the batch has too many sequences for so long a one")
        highest, window = int(table.view(np.uint32).max()), 1 if windowed else None
        if highest >= self._limits.pages_of(window):
            raise ValueError("no such KV page")
        if self._limits.grows(window):
            self.used_pages = max(self.used_pages, highest + 1)

    def _check_slots(self, batch: Batch, counts: Words) -> None:
        saving = batch.saves != -1
        written = batch.saves[saving]
        if np.concatenate([batch.slots, written]).view(np.uint32).max() >= self._limits.slots:
            raise ValueError("no such slot of recurrent state")
        spans, writers = np.arange(len(counts)), np.full(self._limits.slots, -1)
        writers[written] = spans.repeat(counts)[saving]
        if (writers >= 0).sum() < len(written):
            raise ValueError("a slot of recurrent state is written twice")
        others = (writers[batch.slots] >= 0) & (writers[batch.slots] != spans)
        if (others & (batch.positions[batch.starts[:-1]] > 0)).any():
            raise ValueError("a sequence reads a slot of recurrent state that another writes")
