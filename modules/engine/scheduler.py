"""Decides which tokens each step computes: continuous batching, chunked prefill, and preemption."""

from array import array
from collections import deque
from collections.abc import Iterable

from halfbyte.kernels.batch import PAGE_TOKENS, Span, pages_for
from halfbyte.modules.engine.pages import PagePool, page_key

MAX_RUNNING = 64
SCORED_ROWS = 64  # each takes a whole row of logits, so a step scores only so many prompt tokens


class Sequence:
    """A request's tokens, and the pages that hold their keys and values."""

    def __init__(self, request_id: int, prompt: Iterable[int], score_prompt: bool = False) -> None:
        self.request_id = request_id
        self.tokens = array("i", prompt)
        self.prompt_tokens = len(self.tokens)
        self.cached_tokens = 0  # the first tokens, which are in `pages`
        self.reused_tokens = 0  # how many were there already when it was last admitted
        # The first position whose logits are still owed. Everything before it may come from the cache.
        self.next_output = 0 if score_prompt else self.prompt_tokens - 1
        self.pages: list[int] = []
        self._keys: list[bytes] = []

    @property
    def pending_tokens(self) -> int:
        return len(self.tokens) - self.cached_tokens

    def page_key(self, index: int) -> bytes:
        while len(self._keys) <= index:
            start = len(self._keys) * PAGE_TOKENS
            previous = self._keys[-1] if self._keys else b""
            self._keys.append(page_key(previous, self.tokens[start : start + PAGE_TOKENS].tobytes()))
        return self._keys[index]

    def span(self, rows: int) -> Span:
        end = self.cached_tokens + rows
        tokens = self.tokens[self.cached_tokens : end]
        return Span(tokens, self.cached_tokens, self.pages, max(0, end - self.next_output))


class Scheduler:
    """Plans steps, first come, first served. The oldest sequence never loses its pages, so every one ends."""

    def __init__(
        self, pool: PagePool, max_rows: int, prefill_rows_beside_decode: int, reuse_prefixes: bool
    ) -> None:
        self.running: list[Sequence] = []  # oldest first
        self.waiting: deque[Sequence] = deque()  # oldest first, all younger than the running; no pages
        self.preemptions = 0
        self._pool = pool
        self._max_rows = max_rows
        self._prefill_rows_beside_decode = prefill_rows_beside_decode
        self._max_running = min(MAX_RUNNING, max_rows)
        self._reuse_prefixes = reuse_prefixes

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        (self.running if sequence.pages else self.waiting).remove(sequence)
        self._release(sequence)

    def plan(self) -> list[tuple[Sequence, Span]]:
        """The next step. It is empty only if there are no sequences."""
        self._grow()
        plan = [(sequence, sequence.span(1)) for sequence in self.running if sequence.pending_tokens == 1]
        if len(plan) == len(self.running) and not self.waiting:
            return plan

        rows_left = self._max_rows - len(plan)
        if plan:
            rows_left = min(rows_left, self._prefill_rows_beside_decode)
        scored_rows_left = SCORED_ROWS
        prefilling = (sequence for sequence in list(self.running) if sequence.pending_tokens > 1)
        while rows_left and scored_rows_left and (sequence := next(prefilling, None) or self._admit()):
            unscored_rows = sequence.next_output - sequence.cached_tokens
            span = sequence.span(min(sequence.pending_tokens, rows_left, unscored_rows + scored_rows_left))
            plan.append((sequence, span))
            rows_left -= len(span.tokens)
            scored_rows_left -= span.outputs
        return plan

    def make_room(self, sequence: Sequence, guesses: int) -> int:
        """How many of `guesses` more rows fit in a running sequence's step. It takes free pages for them."""
        guesses = min(guesses, self._max_rows - 1)
        while self._pool.free_pages and len(sequence.pages) < pages_for(len(sequence.tokens) + guesses):
            sequence.pages.append(self._pool.take())
        return min(guesses, len(sequence.pages) * PAGE_TOKENS - len(sequence.tokens))

    def advance(self, sequence: Sequence, rows: int) -> None:
        """Records that a step has computed the sequence's next `rows` tokens."""
        full_pages = sequence.cached_tokens // PAGE_TOKENS
        sequence.cached_tokens += rows
        sequence.next_output = max(sequence.next_output, sequence.cached_tokens)
        if self._reuse_prefixes:
            for index in range(full_pages, sequence.cached_tokens // PAGE_TOKENS):
                self._pool.publish(sequence.pages[index], sequence.page_key(index))

    def _grow(self) -> None:
        """Gives a page to each sequence whose newest token needs one, from the youngest if none is free."""
        for sequence in self.running:  # preemption shortens the list from its end
            while sequence.pages and len(sequence.tokens) > len(sequence.pages) * PAGE_TOKENS:
                if self._pool.free_pages:
                    sequence.pages.append(self._pool.take())
                else:
                    youngest = self.running.pop()
                    self._release(youngest)
                    self.waiting.appendleft(youngest)
                    self.preemptions += 1

    def _admit(self) -> Sequence | None:
        """Starts the oldest waiting sequence if there are pages for all of its tokens."""
        if not self.waiting or len(self.running) == self._max_running:
            return None
        sequence = self.waiting[0]
        reusable_pages = sequence.next_output // PAGE_TOKENS if self._reuse_prefixes else 0
        shared = self._pool.share(map(sequence.page_key, range(reusable_pages)))
        missing_pages = pages_for(len(sequence.tokens)) - len(shared)
        # A page is left for each running sequence, or the newcomer would soon be preempted again.
        if missing_pages + len(self.running) > self._pool.free_pages:
            self._pool.release(shared)
            return None
        sequence.pages = shared + [self._pool.take() for _ in range(missing_pages)]
        sequence.cached_tokens = sequence.reused_tokens = len(shared) * PAGE_TOKENS
        self.running.append(self.waiting.popleft())
        return sequence

    def _release(self, sequence: Sequence) -> None:
        self._pool.release(sequence.pages)
        sequence.pages, sequence.cached_tokens = [], 0
