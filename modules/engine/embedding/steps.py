"""Fills a step with the texts of several requests, end to end and with no padding."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.batch import Batch, pages_for
from halfbyte.modules.engine.embedding.request import Embeddings, Ranking
from halfbyte.modules.engine.embedding.texts import Text
from halfbyte.modules.model.embedding.readout import Floats


@dataclass(slots=True, eq=False)
class Job:
    """A request, and how far it has come. Its texts run in order, so only the next can be partly done."""

    id: int
    texts: Sequence[Text]
    wanted: Sequence[range]  # of each text, the positions whose states are needed
    answer: Callable[[Floats], Embeddings | Ranking]  # given a row for each text
    results: list[Floats] = field(default_factory=list)
    next_text: int = 0
    done_tokens: int = 0  # of the next text, which keeps `pages` and `states` between steps
    pages: list[int] = field(default_factory=list)
    states: list[Floats] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Piece:
    """One text's share of a step."""

    job: Job
    index: int
    positions: range
    pages: Sequence[int]

    @property
    def text(self) -> Text:
        return self.job.texts[self.index]

    @property
    def outputs(self) -> range:
        wanted = self.job.wanted[self.index]
        return range(max(wanted.start, self.positions.start), min(wanted.stop, self.positions.stop))


class Planner:
    """Jobs take turns, so a query waits for one step of each other job, and never for the whole of one.

    An encoder has no pages, and takes each text whole. A decoder's text may span several steps.
    """

    def __init__(self, limits: Limits, step_rows: int) -> None:
        self.jobs: deque[Job] = deque()
        self._limits, self._step_rows = limits, min(step_rows, limits.max_rows)
        self._held: set[int] = set()  # the pages of texts that are partly done

    def remove(self, job: Job) -> None:
        self.jobs.remove(job)
        self._held.difference_update(job.pages)

    def plan(self) -> list[Piece]:
        """The next step, which it counts as done."""
        pieces: list[Piece] = []
        rows = self._step_rows
        free = (page for page in range(self._limits.pages) if page not in self._held)  # the lowest first
        spare, is_blocked = self._limits.pages - len(self._held), False
        for job in list(self.jobs):
            while rows > 0 and job.next_text < len(job.texts):
                tokens = job.texts[job.next_text].tokens
                if not self._limits.pages and tokens > rows and pieces:
                    break
                if self._limits.pages and not job.pages:
                    # Once a long text waits for pages, short ones must not keep taking them.
                    is_blocked |= pages_for(tokens) > spare
                    if is_blocked:
                        break
                    job.pages = [next(free) for _ in range(pages_for(tokens))]
                    spare -= len(job.pages)
                end = min(tokens, job.done_tokens + rows) if self._limits.pages else tokens
                pieces.append(Piece(job, job.next_text, range(job.done_tokens, end), job.pages))
                rows -= end - job.done_tokens
                job.done_tokens = end
                if end == tokens:
                    job.next_text, job.done_tokens, job.pages = job.next_text + 1, 0, []
        served = dict.fromkeys(piece.job for piece in pieces)
        self.jobs = deque([*(job for job in self.jobs if job not in served), *served])
        self._held = {page for job in self.jobs for page in job.pages}
        return pieces

    def batch(self, pieces: Sequence[Piece]) -> Batch:
        starts = np.cumsum([0, *(len(piece.positions) for piece in pieces)], dtype=np.int32)
        page_table = np.zeros((len(pieces), max(len(piece.pages) for piece in pieces)), np.int32)
        tokens, positions, outputs = [], [], []
        for piece, start, pages in zip(pieces, starts, page_table, strict=False):
            first, end, kept = piece.positions.start, piece.positions.stop, piece.outputs
            tokens.append(np.concatenate(piece.text.parts)[first:end])
            positions.append(np.arange(first, end))
            positions[-1][piece.text.typed_from :] += self._limits.max_positions  # see EncoderRunner
            outputs.append(np.arange(kept.start, kept.stop) + (start - first))
            pages[: len(piece.pages)] = piece.pages
        ids, places, rows = (np.concatenate(each, dtype=np.int32) for each in (tokens, positions, outputs))
        slots, saves = np.zeros(len(pieces), np.int32), np.full(len(ids), -1, np.int32)
        return Batch(ids, places, starts, page_table, rows, page_table, slots, saves)
