"""Running sequences' window pages and recurrent slots, and where their snapshots are taken."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from halfbyte.kernels.batch import PAGE_TOKENS, Span, pages_for
from halfbyte.loaders.cache_shape import CacheShape
from halfbyte.modules.engine.cache.pages import PagePool
from halfbyte.modules.engine.cache.sequence import Sequence
from halfbyte.modules.engine.cache.shared_pool import SharedPool
from halfbyte.modules.engine.cache.snapshots import Snapshot, Snapshots, first_seen_page
from halfbyte.modules.model.cache_size import (
    TURN_SNAPSHOTS,
    snapshot_budget,
    snapshot_bytes,
    window_pages_for,
)

if TYPE_CHECKING:
    from halfbyte.kernels.backend import Limits

ENDING_TOKENS = 16  # the next prompt may differ in so many last tokens: a generation prompt, a stop string
LOOK_BACK_TOKENS = 256  # a prompt with no break near its end gets a snapshot so far before it
WORTHWHILE_PAGES = 2  # a break that would save fewer gets no snapshot


@dataclass(slots=True)
class _Held:
    """What one running sequence holds."""

    marks: set[int]  # the boundaries at which it wants lasting snapshots
    fork: int | None  # the one of them at which its match with earlier texts stopped
    look_back: int | None  # the one that no break calls for
    window_pages: list[int]  # its table, in which it holds those from `first_window_page` on
    first_window_page: int
    slot: int | None  # has the state after its cached tokens
    # By a count of tokens, the slots that steps not yet recorded write the state after them to.
    saves: dict[int, int] = field(default_factory=dict)
    lasting: list[Snapshot] = field(default_factory=list)  # the least valuable first
    passing: list[Snapshot] = field(default_factory=list)  # the newest, any of which may prove the last


class StateCache:
    """All that a model keeps beside the pages of full attention, which for most models is nothing.

    A slot is updated in place unless a snapshot or another sequence shares it, or the step may be taken back.
    """

    def __init__(self, cache: CacheShape, limits: "Limits", pool: PagePool, reuse_prefixes: bool) -> None:
        self._window = cache.window if cache.window_bytes and limits.window_pages else 0
        self._recurs = cache.state_bytes > 0
        self.is_needed = bool(self._window) or self._recurs
        self.takes_snapshots = self.is_needed and reuse_prefixes and (limits.slots > 1 or not self._recurs)
        window_bytes, budget = cache.in_bits(limits.kv_bits).window_bytes, snapshot_budget(cache, limits)
        self.window_pages = SharedPool(limits.window_pages or 0, PAGE_TOKENS * window_bytes)
        self.slots = SharedPool(limits.slots, cache.state_bytes)
        self.snapshots = Snapshots(pool, self.window_pages, self.slots, self._window, budget)
        self.snapshot_bytes = snapshot_bytes(cache, limits)
        self._step_pages = pages_for(limits.max_rows)
        self._held: dict[Sequence, _Held] = {}

    def limit_snapshots(self, memory_is_short: bool) -> None:
        """While memory is short they keep what they have, and room for one turn of a chat."""
        held = max(self.snapshots.retained_bytes, TURN_SNAPSHOTS * self.snapshot_bytes)
        self.snapshots.short_bytes = held if memory_is_short else None

    def resumable_pages(self, sequence: Sequence, matched_pages: int) -> int:
        """The last boundary, within the pages that match, from which the sequence can go on."""
        if not self.is_needed:
            return matched_pages
        snapshots = self.snapshots
        for boundary in range(matched_pages, 0, -1):
            if self._recurs and not snapshots.find(sequence, boundary):
                continue
            window = snapshots.window_before(boundary)
            if all(snapshots.window_page(sequence, index) is not None for index in window):
                return boundary
        return 0

    def admits(self, sequence: Sequence, boundary: int) -> bool:
        """Whether there is room to start it there, and no better start is on its way."""
        if not self._held or not self.is_needed:
            return True
        if self._recurs and 2 * (len(self._held) + 1) > self.slots.size:  # a step may read one and write one
            return False
        if self._window:
            most, pool = window_pages_for(self._window, 1), self.window_pages
            needed = sum(min(most, pages_for(len(each.tokens)) + 1) for each in (*self._held, sequence))
            left = pool.size - pool.used - len(self.snapshots.window_before(boundary))
            if needed + self._step_pages > pool.size or left < 1:
                return False
        return not any(
            max(boundary, other.cached_tokens // PAGE_TOKENS) < mark <= sequence.next_output // PAGE_TOKENS
            and other.page_key(mark - 1) == sequence.page_key(mark - 1)
            for other, held in self._held.items()
            for mark in held.marks
        )

    def start(self, sequence: Sequence, boundary: int, matched_pages: int) -> None:
        """Gives a sequence the state at a boundary that is resumable."""
        fork = matched_pages if matched_pages - boundary >= WORTHWHILE_PAGES else None
        look_back = _look_back(sequence)
        marks = set(filter(None, (*_marks(sequence), fork, look_back) if self.takes_snapshots else ()))
        window = self.snapshots.window_before(boundary)
        held = self._held[sequence] = _Held(marks, fork, look_back, [0] * window.start, window.start, None)
        if not boundary or not self.is_needed:
            return
        for index in window:
            page = self.snapshots.window_page(sequence, index)
            assert page is not None
            held.window_pages.append(self.window_pages.use(page))
        if not (resumed := self.snapshots.find(sequence, boundary)):  # its window is part of later ones
            resumed = self.snapshots.add(sequence, boundary, held.window_pages, None)
        if resumed.slot is not None:
            held.slot = self.slots.use(resumed.slot)
        self._supersede(held, self.snapshots.along(sequence, boundary))

    def cover(self, sequence: Sequence, tokens: int) -> int:
        """Takes window pages for its first so many tokens, and says how many of them have one."""
        if not self._window:
            return tokens
        table = self._held[sequence].window_pages
        while len(table) * PAGE_TOKENS < tokens:
            if (page := self.snapshots.take(self.window_pages)) is None:
                break
            table.append(page)
        return min(tokens, len(table) * PAGE_TOKENS)

    def uncover(self, sequence: Sequence, tokens: int) -> None:
        """Gives back the window pages that its first so many tokens do not need."""
        table = self._held[sequence].window_pages
        while len(table) > pages_for(tokens):
            self.window_pages.release(table.pop())

    def forget_saves(self, sequences: Iterable[Sequence]) -> None:
        """Gives back the slots of rows that were planned or computed, and never recorded."""
        for sequence in sequences if self._recurs else ():
            saves = self._held[sequence].saves
            while saves:
                self.slots.release(saves.popitem()[1])

    def plan_saves(self, work: list[tuple[Sequence, int]]) -> None:
        """Takes slots for a step of so many rows of each sequence: for their ends, then for snapshots."""
        if not self._recurs:
            return
        for sequence, rows in work:
            held = self._held[sequence]
            held.saves[sequence.cached_tokens + rows] = self._next_slot(held)
        for sequence, rows in work:
            for boundary in reversed(self._wanted(sequence, sequence.cached_tokens, rows - 1)):
                is_new = not self.snapshots.find(sequence, boundary)
                if is_new and (slot := self.snapshots.take(self.slots)) is not None:
                    self._held[sequence].saves[boundary * PAGE_TOKENS] = slot

    def plan_guesses(self, sequence: Sequence, guesses: int) -> int:
        """Plans anew a sequence's one row, with a slot to go back to for each guess. Says how many fit."""
        if not self._recurs:
            return guesses
        self.forget_saves([sequence])
        held = self._held[sequence]
        last, fitting = self._next_slot(held), 0
        while fitting < guesses and self.plan_ahead(sequence, len(sequence.tokens) + fitting):
            fitting += 1
        held.saves[len(sequence.tokens) + fitting] = last
        return fitting

    def plan_ahead(self, sequence: Sequence, tokens: int) -> bool:
        """Takes a slot for the state after so many tokens.

        Speed is not worth more than half the slots, or the snapshots of one turn.
        """
        if self._recurs:
            if (slot := self.snapshots.take(self.slots, max(self.slots.size // 2, TURN_SNAPSHOTS))) is None:
                return False
            assert tokens not in self._held[sequence].saves
            self._held[sequence].saves[tokens] = slot
        return True

    def span(self, sequence: Sequence, tokens: Iterable[int], start: int, outputs: int) -> Span:
        """The span of tokens at position `start`, whose pages and slots have been taken."""
        tokens, held = list(tokens), self._held[sequence]
        window_pages = held.window_pages if self._window else None
        if not self._recurs:
            return Span(tokens, start, sequence.pages, outputs, window_pages, adapter=sequence.adapter)
        end = start + len(tokens)
        saves = {
            count - start - 1: slot for count, slot in sorted(held.saves.items()) if start < count <= end
        }
        slot = held.saves.get(start, held.slot) if start else held.saves[end]
        assert slot is not None
        return Span(
            tokens, start, sequence.pages, outputs, window_pages, slot, saves, adapter=sequence.adapter
        )

    def advance(self, sequence: Sequence, rows: int) -> None:
        """Records the rows that have just become the last of its cached tokens."""
        if not self.is_needed:
            return
        held, end = self._held[sequence], sequence.cached_tokens
        for boundary in self._wanted(sequence, end - rows, rows):
            self._snapshot(sequence, held, boundary)
        while len(held.passing) > 1 and held.passing[1].boundary * PAGE_TOKENS + ENDING_TOKENS <= end:
            if (passed := held.passing.pop(0)).passing:
                self.snapshots.drop(passed)
        if self._recurs:
            if held.slot is not None:
                self.slots.release(held.slot)
            held.slot = held.saves.pop(end)
            for count in [count for count in held.saves if count < end]:
                self.slots.release(held.saves.pop(count))
        if self._window:
            self._release_window(held, first_seen_page(end, self._window))
        self.snapshots.trim()

    def release(self, sequence: Sequence) -> None:
        self.forget_saves([sequence])
        held = self._held.pop(sequence)
        if self._can_pause(sequence, held):
            boundary = sequence.cached_tokens // PAGE_TOKENS
            held.passing.append(self.snapshots.add(sequence, boundary, held.window_pages, held.slot))
        if held.slot is not None:
            self.slots.release(held.slot)
        if self._window:
            self._release_window(held, len(held.window_pages))
        for snapshot in held.passing:
            snapshot.passing = False
        self._renew(held)
        self.snapshots.trim()

    def _can_pause(self, sequence: Sequence, held: _Held) -> bool:
        """Whether all that it holds is a new snapshot, as it is between the chunks of most prompts."""
        boundary, rest = divmod(sequence.cached_tokens, PAGE_TOKENS)
        if not self.takes_snapshots or not boundary or self.snapshots.find(sequence, boundary):
            return False
        has_window = (
            not self._window or held.first_window_page <= self.snapshots.window_before(boundary).start
        )
        return has_window and not (self._recurs and rest)

    def _renew(self, held: _Held) -> None:
        """Makes its snapshots the last to go. An ending that the reply has passed is worth the least."""
        for snapshot in (*held.passing[:-1], *held.lasting, *held.passing[-1:]):
            self.snapshots.renew(snapshot)

    def _next_slot(self, held: _Held) -> int:
        if held.slot is not None and self.slots.is_private(held.slot):
            return self.slots.use(held.slot)
        slot = self.snapshots.take(self.slots)
        assert slot is not None  # `admits` leaves two for each
        return slot

    def _release_window(self, held: _Held, end: int) -> None:
        for page in held.window_pages[held.first_window_page : end]:
            self.window_pages.release(page)
        held.first_window_page = end

    def _wanted(self, sequence: Sequence, start: int, rows: int) -> list[int]:
        """The boundaries that these rows reach, and that are marked or may be the last of the text."""
        if not self.takes_snapshots:
            return []
        marks, ending = self._held[sequence].marks, (len(sequence.tokens) - ENDING_TOKENS) // PAGE_TOKENS
        reached = range(start // PAGE_TOKENS + 1, (start + rows) // PAGE_TOKENS + 1)
        return [boundary for boundary in reached if boundary in marks or boundary >= ending]

    def _snapshot(self, sequence: Sequence, held: _Held, boundary: int) -> None:
        snapshot, slot = self.snapshots.find(sequence, boundary), held.saves.get(boundary * PAGE_TOKENS)
        if not snapshot and (slot is not None or not self._recurs):
            snapshot = self.snapshots.add(sequence, boundary, held.window_pages, slot)
            if boundary not in held.marks:
                snapshot.passing = True
                held.passing.append(snapshot)
        if snapshot and boundary in held.marks:
            snapshot.passing = False
            snapshot.fork |= boundary == held.fork
            held.lasting.insert(0 if boundary == held.look_back else len(held.lasting), snapshot)
        self._renew(held)

    def _supersede(self, held: _Held, earlier: list[Snapshot]) -> None:
        """Of the snapshots that a sequence starts after, renews the last and those that serve its marks."""
        serving = {
            next((each for each in reversed(earlier) if each.boundary <= mark), None) for mark in held.marks
        }
        held.lasting = [each for each in earlier if each in serving or each is earlier[-1]]
        for snapshot in earlier:
            if snapshot in held.lasting:
                snapshot.passing = False
            elif not snapshot.fork:
                snapshot.superseded = True
        self._renew(held)


def _marks(sequence: Sequence) -> set[int]:
    """The boundaries before a prompt's breaks, and before its generation prompt."""
    marks = {each // PAGE_TOKENS for each in sequence.breaks if each >= WORTHWHILE_PAGES * PAGE_TOKENS}
    return {mark for mark in (*marks, (sequence.prompt_tokens - ENDING_TOKENS) // PAGE_TOKENS) if mark > 0}


def _look_back(sequence: Sequence) -> int | None:
    """The boundary for a change near the end of a long text or message, such as a question on a document."""
    boundary = (sequence.prompt_tokens - LOOK_BACK_TOKENS) // PAGE_TOKENS
    return boundary if boundary - max((0, *sequence.breaks)) // PAGE_TOKENS >= WORTHWHILE_PAGES else None
