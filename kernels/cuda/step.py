"""A batch as the kernels read it: checked on the host, and copied to fixed addresses in one transfer."""

import numpy as np
import torch
from numpy.typing import NDArray

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.batch import PAGE_TOKENS, Batch, pages_for
from halfbyte.kernels.cuda.gpu import Gpu

Words = NDArray[np.int32]

GRAPH_ROWS = 64  # up to here a step that keeps every row is padded to a power of two, and replayed
SHORT_SPAN = 16  # up to this many new tokens of a sequence attend row by row


def most_outputs(limits: Limits) -> int:
    """The rows that the buffers after KeepOutputRows need, a replayed step's padding included."""
    return min(limits.max_rows, max(limits.max_outputs or limits.max_rows, GRAPH_ROWS))


class Step:
    """The tensors stay where they are; `load` changes their contents and the counts."""

    def __init__(self, gpu: Gpu, limits: Limits, attends: bool, handoff_rows: int) -> None:
        self._gpu = gpu
        self._limits = limits
        self._attends = attends
        self._handoff_rows = handoff_rows
        rows = limits.max_rows
        self._page_columns = pages_for(limits.max_positions) if attends else 0
        self._words = gpu.empty(rows * (8 + self._page_columns), dtype=torch.int32)
        self.jobs = self._words[: 4 * rows]  # those of csrc/attend.cu, then those of csrc/prompt.cu
        self.tokens, self.positions, self.slots, self.output_rows = self._words[4 * rows : 8 * rows].view(
            4, rows
        )
        self.page_table = self._words[8 * rows :]

        self.rows = self.outputs = self.job_count = 0  # each with its padding
        self.replayable = False  # if so, the launches depend on `rows` alone
        self.hands_on = False  # each launch prepares the input of the next (handoff.py)
        self.prompt_count = self.longest_span = 0

    def load(self, batch: Batch) -> None:
        """Raises ValueError for a batch that would send a kernel out of bounds."""
        rows, outputs, most_rows = len(batch.tokens), len(batch.output_rows), self._limits.max_rows
        counts = batch.starts[1:] - batch.starts[:-1]
        self._check_rows(batch, counts)
        table = batch.page_table[:, : self._page_columns]
        words = np.zeros(8 * most_rows + table.size, np.int32)
        jobs = words[: 4 * most_rows].reshape(most_rows, 4)
        tokens, positions, slots, output_rows = words[4 * most_rows : 8 * most_rows].reshape(4, most_rows)
        tokens[:rows], positions[:rows], output_rows[:outputs] = (
            batch.tokens,
            batch.positions,
            batch.output_rows,
        )
        words[8 * most_rows :] = table.ravel()

        if self._attends:
            self._check_pages(batch, table, counts)
            self._plan_attention(batch, table, jobs, slots)

        self.rows, self.outputs = rows, outputs
        self.replayable = outputs == rows <= GRAPH_ROWS and not self.prompt_count
        if self.replayable:
            self.rows = self.outputs = self.job_count = min(1 << (rows - 1).bit_length(), most_rows)
        self.hands_on = self.replayable and self.rows <= self._handoff_rows
        self._gpu.upload(words, self._words[: len(words)])
        if batch.device_tokens is not None:
            self.tokens[:rows].copy_(batch.device_tokens)

    def _plan_attention(self, batch: Batch, table: Words, jobs: Words, slots: Words) -> None:
        """Fills in a job for each row of a short span and for each prompt, and the slots of prompts' rows."""
        starts, counts, columns = batch.starts[:-1], np.diff(batch.starts), table.shape[1]
        sequences = np.arange(len(counts)).repeat(counts)
        firsts, in_prompt = batch.positions[starts], counts[sequences] > SHORT_SPAN
        [short], [long] = (~in_prompt).nonzero(), (counts > SHORT_SPAN).nonzero()
        owners = sequences[short]
        jobs[:, 0] = -1
        jobs[: len(short)].T[:] = short, batch.positions[short], owners * columns, firsts[owners]
        jobs[len(short) :][: len(long)].T[:] = starts[long], firsts[long], long * columns, counts[long]
        self.job_count, self.prompt_count, self.longest_span = len(short), len(long), int(counts.max())
        if len(long):
            pages = table[sequences, batch.positions // PAGE_TOKENS]
            slots[: len(pages)] = np.where(in_prompt, pages * PAGE_TOKENS + batch.positions % PAGE_TOKENS, -1)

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

    def _check_pages(self, batch: Batch, table: Words, counts: Words) -> None:
        offsets = batch.positions - np.arange(len(batch.positions))
        if len(counts) < len(offsets) and (offsets != offsets[batch.starts[:-1]].repeat(counts)).any():
            raise ValueError("positions are not consecutive")
        # As unsigned, a negative number is too large.
        last = int(batch.positions.view(np.uint32).max())
        if last >= self._limits.max_positions:
            raise ValueError("a position is past the context")
        if last // PAGE_TOKENS >= table.shape[1]:
            raise ValueError("a sequence has too few KV pages")
        if table.view(np.uint32).max() >= self._limits.pages:
            raise ValueError("no such KV page")
