"""Decides which tokens each step computes: continuous batching, chunked prefill, and preemption."""

from collections import deque
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING

from halfbyte.kernels.batch import PAGE_TOKENS, Span, pages_for
from halfbyte.modules.engine.cache.disk.restorer import Restorer
from halfbyte.modules.engine.cache.disk.saver import Saver
from halfbyte.modules.engine.cache.headroom import Headroom
from halfbyte.modules.engine.cache.idle import idle_pages_kept
from halfbyte.modules.engine.cache.pages import PagePool
from halfbyte.modules.engine.cache.sequence import Sequence
from halfbyte.modules.engine.cache.state import StateCache
from halfbyte.modules.engine.errors import Overloaded
from halfbyte.modules.engine.pictures.encoder import PictureEncoder

if TYPE_CHECKING:
    from halfbyte.modules.engine.cache.disk.store import DiskStore
    from halfbyte.modules.model.runner import Runner

MAX_RUNNING = 64
LOOK_AHEAD = 16  # waiting sequences, among which a short prompt is sought to run beside a long one
SCORED_ROWS = 64  # each takes a whole row of logits, so a step scores only so many prompt tokens


class Scheduler:
    """Plans steps, first come, first served. The first to start loses its pages to no other, so all end.

    A sequence whose next picture is still with the `encoder` keeps its pages, and has no rows until then.
    """

    def __init__(
        self,
        runner: "Runner",
        reuse_prefixes: bool,
        encoder: PictureEncoder | None = None,
        disk: "DiskStore | None" = None,
    ) -> None:
        limits = runner.limits
        self.running: list[Sequence] = []  # in the order in which they started
        self.waiting: deque[Sequence] = deque()  # oldest first; they have no pages
        self.preemptions = 0
        self._headroom = Headroom(limits)
        self.pool = PagePool(limits.pages, idle_pages_kept(runner, 0), self._headroom.spares)
        self.state = StateCache(runner.spec.cache, limits, self.pool, reuse_prefixes)
        assert not disk or (reuse_prefixes and self.state.takes_snapshots == self.state.is_needed)
        self.saver = disk and Saver(disk, self.pool, self.state.snapshots)
        self._restorer = disk and Restorer(disk, self.pool, self.state, self._headroom)
        self._runner = runner
        self._encoder = encoder
        self._max_rows = limits.max_rows
        self._prefill_rows_beside_decode = runner.profile.prefill_rows_beside_decode
        self._max_running = min(MAX_RUNNING, limits.max_rows)
        self._reuse_prefixes = reuse_prefixes

    def shortage(self) -> Overloaded:
        """Why the plan is empty though a sequence waits: memory does not hold the oldest, even alone."""
        return Overloaded(
            f"The text has {len(self.waiting[0].tokens):,} tokens, but free memory now holds "
            f"{self._headroom.most_pages() * PAGE_TOKENS:,}; close other programs, unload another model "
            "or shorten the prompt"
        )

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence.pages:
            self.running.remove(sequence)
            self._release(sequence)
            self.release_pictures()
        else:
            self.waiting.remove(sequence)

    def release_pictures(self) -> None:
        """Tells the encoder which pictures the running sequences have yet to read."""
        if self._encoder and not self._encoder.is_idle:
            self._encoder.keep_only({each.key for own in self.running for each in own.pictures_ahead})

    def plan(self) -> list[tuple[Sequence, Span]]:
        """The next step, which is empty only with no sequences, in a `shortage`, or for want of a picture.

        Rows not yet recorded are taken back.
        """
        self._headroom.begin_step(self.pool.touched_pages)
        self.state.forget_saves(self.running)
        self._release_unneeded_pages()
        self._grow()
        work = [(sequence, 1) for sequence in self.running if sequence.pending_tokens == 1]
        if len(work) < len(self.running) or self.waiting:
            work += self._prefills(len(work))
        self.state.plan_saves(work)
        return [(sequence, self._span(sequence, rows)) for sequence, rows in work]

    def reserve_guesses(self, sequence: Sequence, guesses: int) -> int:
        """How many guesses can follow a sequence's one planned row. `plan_guesses` must come next for it."""
        return self.state.plan_guesses(sequence, self._make_room(sequence, guesses))

    def plan_guesses(self, sequence: Sequence, guesses: list[int]) -> Span:
        """In place of a sequence's one planned row: that, and as many guesses with room as have slots."""
        tokens = [sequence.tokens[-1], *guesses[: self.state.plan_guesses(sequence, len(guesses))]]
        return self._filled(sequence, self.state.span(sequence, tokens, sequence.cached_tokens, len(tokens)))

    def plan_draft(self, sequence: Sequence, guesses: list[int]) -> Span:
        """A draft head's row for a sequence's last token or guess, in reserved room. It saves no state."""
        token, position = (guesses or sequence.tokens)[-1], sequence.cached_tokens + len(guesses)
        return replace(self._filled(sequence, self.state.span(sequence, [token], position, 1)), saves={})

    def plan_ahead(self, sequence: Sequence, token: int, earlier_guesses: int = 0) -> Span | None:
        """A step for a guess at what follows a sequence's tokens and earlier guesses, if there is room."""
        position = len(sequence.tokens) + earlier_guesses
        if self._make_room(sequence, earlier_guesses + 1) <= earlier_guesses:
            return None
        has_slot = self.state.plan_ahead(sequence, position + 1)
        return self._filled(sequence, self.state.span(sequence, [token], position, 1)) if has_slot else None

    def advance(self, sequence: Sequence, rows: int) -> None:
        """Records that a step has computed the sequence's next `rows` tokens."""
        full_pages = sequence.cached_tokens // PAGE_TOKENS
        sequence.cached_tokens += rows
        sequence.next_output = max(sequence.next_output, sequence.cached_tokens)
        self._headroom.note_written(sequence.pages[full_pages : pages_for(sequence.cached_tokens)])
        self._publish(sequence, full_pages)
        self.state.advance(sequence, rows)
        if self.saver:
            self.saver.note_step(sequence, full_pages)

    def _make_room(self, sequence: Sequence, guesses: int) -> int:
        """How many of `guesses` more rows fit in a running sequence's step. It takes free pages for them."""
        known = len(sequence.tokens)
        tokens = self._take_pages(sequence, known + min(guesses, self._max_rows - 1))
        return max(0, self.state.cover(sequence, tokens) - known)

    def _release_unneeded_pages(self) -> None:
        """Those that were taken for wrong guesses, for which another sequence might be preempted."""
        for sequence in self.running:
            if len(sequence.pages) > (needed := pages_for(len(sequence.tokens))):
                self.pool.release(sequence.pages[needed:])
                del sequence.pages[needed:]
                self.state.uncover(sequence, len(sequence.tokens))

    def _span(self, sequence: Sequence, rows: int) -> Span:
        start, end = sequence.cached_tokens, sequence.cached_tokens + rows
        outputs = max(0, end - sequence.next_output)
        return self._filled(sequence, self.state.span(sequence, sequence.tokens[start:end], start, outputs))

    def _filled(self, sequence: Sequence, span: Span) -> Span:
        return (
            sequence.pictures.fill(span, self._encoder.values)
            if sequence.pictures and self._encoder
            else span
        )

    def _chunk_end(self, sequence: Sequence, end: int, free_rows: int) -> int:
        """Where a chunk ends that may go as far as `end`. It takes the window pages for that.

        It stops before a picture that is not encoded yet. One that must be whole is left for the next step,
        or if it comes first, takes up to `free_rows`.
        """
        start, pictures = sequence.cached_tokens, sequence.pictures
        if not pictures or not self._encoder:
            return self.state.cover(sequence, end)
        ready = map(self._encoder.request, pictures.within(start))
        for picture, is_ready in zip(pictures.within(start), ready, strict=True):
            if not is_ready:
                next(ready, None)  # so the tower works on while this one is read
                end = min(end, max(start, picture.start))
            if picture.start >= end or not is_ready:
                break
        if run := pictures.run_cut_at(end):
            end = (
                run.stop
                if start < end and run.start <= start and run.stop - start <= free_rows
                else run.start
            )
        end = self.state.cover(sequence, max(start, end))
        if run := pictures.run_cut_at(end):
            end = max(start, run.start)
            self.state.uncover(sequence, end + 1)  # or two sequences might each hold what the other lacks
        return end

    def _prefills(self, decode_rows: int) -> list[tuple[Sequence, int]]:
        """The sequences that have several tokens to compute or are admitted now, with their rows."""
        rows_left = self._max_rows - decode_rows
        if decode_rows:
            rows_left = min(rows_left, self._prefill_rows_beside_decode)
        scored_rows_left, work = SCORED_ROWS, list[tuple[Sequence, int]]()
        prefilling = deque(sequence for sequence in self.running if sequence.pending_tokens > 1)

        def add(sequence: Sequence, rows: int, scored_rows: int) -> None:
            nonlocal rows_left, scored_rows_left
            start = sequence.cached_tokens
            end = min(len(sequence.tokens), start + rows, sequence.next_output + scored_rows)
            end = self._chunk_end(sequence, end, self._max_rows - decode_rows - sum(own for _, own in work))
            if end > start:
                work.append((sequence, end - start))
            rows_left -= end - start
            scored_rows_left -= max(0, end - sequence.next_output)

        kept, scored_kept = rows_left - rows_left // 2, SCORED_ROWS // 2  # for the oldest prompt
        while rows_left > kept and scored_rows_left > scored_kept:
            if not (sequence := self._take_shorter(prefilling)):
                break
            add(sequence, rows_left - kept, scored_rows_left - scored_kept)
        while rows_left > 0 and scored_rows_left:
            if not (sequence := prefilling.popleft() if prefilling else self._admit_oldest()):
                break
            add(sequence, rows_left, scored_rows_left)
        return work

    def _take_shorter(self, prefilling: deque[Sequence]) -> Sequence | None:
        """A prompt with at most half as much left as the first. Such prompts share half of each step."""
        if not prefilling or prefilling[0].pending_tokens <= self._max_rows:
            return None
        if (pictures := prefilling[0].pictures) and pictures.run_cut_at(prefilling[0].cached_tokens + 1):
            return None  # half of a step may not hold its next picture
        most = prefilling[0].pending_tokens // 2
        if running := next((each for each in prefilling if each.pending_tokens <= most), None):
            prefilling.remove(running)
            return running
        for index, sequence in enumerate(islice(self.waiting, LOOK_AHEAD)):
            matched_pages = self._match(sequence)
            if len(sequence.tokens) - matched_pages * PAGE_TOKENS <= most:
                return self._admit(index, matched_pages)
        return None

    def _grow(self) -> None:
        """Gives each sequence the pages for its next row, from the youngest if none is free."""
        for sequence in self.running:  # preemption shortens the list from its end
            while sequence.pages and not self._take_next_row(sequence):
                youngest = self.running.pop()
                self._release(youngest)
                self.waiting.appendleft(youngest)
                self.preemptions += 1

    def _take_next_row(self, sequence: Sequence) -> bool:
        tokens, end = len(sequence.tokens), sequence.cached_tokens + 1
        return self._take_pages(sequence, tokens) == tokens and self.state.cover(sequence, end) == end

    def _take_pages(self, sequence: Sequence, tokens: int) -> int:
        """Takes free pages for its first so many tokens, and says how many of them have one."""
        while len(sequence.pages) * PAGE_TOKENS < tokens and self._has_room(1):
            sequence.pages.append(self.pool.take())
        return min(tokens, len(sequence.pages) * PAGE_TOKENS)

    def _has_room(self, pages: int) -> bool:
        return pages <= self.pool.free_pages and self._headroom.allows(self.pool.used_pages + pages)

    def _has_room_for_state(self) -> bool:
        """Whether one more sequence's windows and slots fit. If not, snapshots take no more either."""
        if not self.state.is_needed:
            return True
        is_short = not self._headroom.spares_state(2 * self.state.snapshot_bytes)
        self.state.limit_snapshots(is_short)
        return not (is_short and self.running)

    def _match(self, sequence: Sequence) -> int:
        """How many of a waiting sequence's first pages are in the cache."""
        reusable_pages = sequence.next_output // PAGE_TOKENS if self._reuse_prefixes else 0
        return self.pool.match(map(sequence.page_key, range(reusable_pages)))

    def _admit_oldest(self) -> Sequence | None:
        return self._admit(0, self._match(self.waiting[0])) if self.waiting else None

    def _admit(self, index: int, matched_pages: int, restores: bool = True) -> Sequence | None:
        """Starts a waiting sequence, if there are pages for all of its tokens and none is left to restore."""
        if len(self.running) == self._max_running or not self._has_room_for_state():
            return None
        sequence = self.waiting[index]
        reused_pages = self.state.resumable_pages(sequence, matched_pages)
        if not self.state.admits(sequence, reused_pages):
            return None
        shared = self.pool.share(map(sequence.page_key, range(reused_pages)))
        missing_pages = pages_for(len(sequence.tokens)) - reused_pages
        # A page is left for each running sequence, or the newcomer would soon be preempted again.
        if not self._has_room(missing_pages + len(self.running)):
            self.pool.release(shared)
            return None
        if restores and self._restorer:
            self.pool.release(shared)
            is_done = self._restorer.restore(sequence, reused_pages, at_once=not self.running)
            return self._admit(index, self._match(sequence), restores=False) if is_done else None
        sequence.pages = shared + [self.pool.take() for _ in range(missing_pages)]
        sequence.cached_tokens = sequence.reused_tokens = reused_pages * PAGE_TOKENS
        self.state.start(sequence, reused_pages, matched_pages)
        del self.waiting[index]
        self.running.append(sequence)
        return sequence

    def _publish(self, sequence: Sequence, first_page: int) -> None:
        if self._reuse_prefixes:
            for index in range(first_page, sequence.cached_tokens // PAGE_TOKENS):
                self.pool.publish(sequence.pages[index], sequence.page_key(index))

    def _release(self, sequence: Sequence) -> None:
        self._publish(sequence, sequence.reused_tokens // PAGE_TOKENS)  # another's copies may have gone idle
        self.pool.release(sequence.pages)
        kept = idle_pages_kept(self._runner, sequence.cached_tokens // PAGE_TOKENS)
        self.pool.idle_pages_kept = max(self.pool.idle_pages_kept, kept)
        self.state.release(sequence)
        if self.saver:
            self.saver.note_end(sequence)
        sequence.pages, sequence.cached_tokens = [], 0
