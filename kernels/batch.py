"""One step's input: several sequences' new tokens, end to end."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

    from halfbyte.kernels.adapter import Adapter

PAGE_TOKENS = 32


def pages_for(tokens: int) -> int:
    """The KV pages that hold this many tokens."""
    return -(-tokens // PAGE_TOKENS)


class Pass(Enum):
    """Which of a program's `Section`s a step runs, and so whose logits it gives."""

    MODEL = auto()
    FIRST_GUESS = auto()  # the model's draft head, on each sequence's next token
    LATER_GUESS = auto()  # the same, on what the first rows of the pass before have guessed


@dataclass(frozen=True, slots=True)
class PictureRows:
    """What pictures change of a span's or a batch's rows. None is what text has."""

    pasted: NDArray[np.int32] | None = None  # [count], the rows that `Paste` ops write, ascending
    values: NDArray[np.float32] | None = None  # [levels, count, width], what they write
    rotary_positions: NDArray[np.int32] | None = None  # [rows, 3]: time, row, column; none past `positions`
    # [rows], the last position that each sees in attention that looks both ways. It lies in the row's own
    # span, and never falls from one row of that to the next.
    last_seen: NDArray[np.int32] | None = None


@dataclass(frozen=True, slots=True)
class Span:
    """One sequence's share of a step. It may not read a page that another span of the step writes."""

    tokens: Sequence[int]  # at least one
    cached_tokens: int  # already in `pages`, and so the position of tokens[0]
    pages: Sequence[int]  # covers the cached and the new tokens
    outputs: int = 1  # how many of the last tokens get logits
    # Like `pages`, for attention with a window. Entries that no new token sees are any page. None is `pages`.
    window_pages: Sequence[int] | None = None
    slot: int = 0  # holds the recurrent state after the cached tokens; with none cached, the state is zero
    # By an index into `tokens`, the slot that gets the state after that token. None puts the last in `slot`.
    # A step writes a slot once, reads no slot that another span writes, and overwrites `slot` only last.
    saves: Mapping[int, int] | None = None
    adapter: "Adapter | None" = None
    pictures: PictureRows | None = None


@dataclass(frozen=True, slots=True)
class Batch:
    tokens: NDArray[np.int32]  # [rows]
    positions: NDArray[np.int32]  # [rows], consecutive within a sequence
    starts: NDArray[np.int32]  # [sequences + 1], offsets into the rows
    page_table: NDArray[np.int32]  # [sequences, most pages], padded with zeros
    output_rows: NDArray[np.int32]  # [outputs], ascending
    window_table: NDArray[np.int32]  # shaped as `page_table`
    slots: NDArray[np.int32]  # [sequences], where each one's recurrent state is read from
    saves: NDArray[np.int32]  # [rows], the slot that gets the state after each row, or -1
    # [rows], in place of `tokens`: ids that a GPU is still computing, if its StepProfile takes them.
    device_tokens: "Tensor | None" = None
    adapters: "tuple[Adapter | None, ...]" = ()  # each sequence's, or empty if none has one
    pictures: PictureRows = PictureRows()
    kind: Pass = Pass.MODEL

    @classmethod
    def of(cls, spans: Sequence[Span]) -> Self:
        tokens: list[int] = []
        positions: list[int] = []
        output_rows: list[int] = []
        starts = [0]
        page_table = np.zeros((len(spans), max(len(span.pages) for span in spans)), np.int32)
        has_windows = any(span.window_pages is not None for span in spans)
        window_table = np.zeros_like(page_table) if has_windows else page_table
        saves = np.full(sum(len(span.tokens) for span in spans), -1, np.int32)
        for index, span in enumerate(spans):
            if span.saves is not None:
                saves[[len(tokens) + row for row in span.saves]] = list(span.saves.values())
            elif span.tokens:
                saves[len(tokens) + len(span.tokens) - 1] = span.slot
            tokens += span.tokens
            positions += range(span.cached_tokens, span.cached_tokens + len(span.tokens))
            output_rows += range(len(tokens) - span.outputs, len(tokens))
            starts.append(len(tokens))
            page_table[index, : len(span.pages)] = span.pages
            if has_windows:
                window_pages = span.pages if span.window_pages is None else span.window_pages
                window_table[index, : len(window_pages)] = window_pages
        return cls(
            np.array(tokens, np.int32),
            np.array(positions, np.int32),
            np.array(starts, np.int32),
            page_table,
            np.array(output_rows, np.int32),
            window_table,
            np.array([span.slot for span in spans], np.int32),
            saves,
            adapters=tuple(span.adapter for span in spans) if any(span.adapter for span in spans) else (),
            pictures=_joined(spans, starts, positions),
        )

    def row_adapters(self) -> "tuple[list[Adapter], NDArray[np.int32]]":
        """The step's adapters, each once, and for each row an index into them, or -1."""
        used = list(dict.fromkeys(filter(None, self.adapters)))
        indexes = np.full(len(self.starts) - 1, -1, np.int32)
        indexes[: len(self.adapters)] = [used.index(one) if one else -1 for one in self.adapters]
        return used, indexes.repeat(np.diff(self.starts))

    @classmethod
    def of_rows(cls, rows: int, adapter: "Adapter | None" = None) -> Self:
        """A batch for a program with no lookup and no attention, which needs only a count of rows."""
        return cls.of([Span([0] * rows, 0, [], rows, adapter=adapter)])


def _joined(spans: Sequence[Span], starts: Sequence[int], positions: Sequence[int]) -> PictureRows:
    pasted, values, rotary_positions, last_seen = [], [], None, None
    for span, start in zip(spans, starts, strict=False):
        if (own := span.pictures) is None:
            continue
        rows = slice(start, start + len(span.tokens))
        if own.pasted is not None and own.values is not None:
            pasted.append(own.pasted + start)
            values.append(own.values)
        if own.rotary_positions is not None:
            if rotary_positions is None:
                rotary_positions = np.array(positions, np.int32).repeat(3).reshape(-1, 3)
            rotary_positions[rows] = own.rotary_positions
        if own.last_seen is not None:
            last_seen = np.array(positions, np.int32) if last_seen is None else last_seen
            last_seen[rows] = own.last_seen
    if not pasted:
        return PictureRows(None, None, rotary_positions, last_seen)
    joined = np.ascontiguousarray(np.concatenate(values, 1), np.float32)
    return PictureRows(np.concatenate(pasted, dtype=np.int32), joined, rotary_positions, last_seen)
