"""One request from its prompt to its last token: takes rows of logits and gives events."""

import math
import secrets
import time
from array import array
from collections.abc import Iterator

import numpy as np

from halfbyte.modules.engine.cache.sequence import Sequence
from halfbyte.modules.engine.detokenizer import Detokenizer, StopFilter
from halfbyte.modules.engine.echo import Echo
from halfbyte.modules.engine.events import Delta, Finished, FinishReason, Progress, ScoredToken, Timings
from halfbyte.modules.engine.prompt.prepare import Prompt
from halfbyte.modules.engine.request import Chat
from halfbyte.modules.engine.rules import Rules
from halfbyte.modules.engine.sampling.penalties import Floats, has_penalties, penalize
from halfbyte.modules.engine.sampling.sampler import (
    log_softmax,
    sample,
    sampled_logprobs,
    top_ids,
    uniform_at,
)
from halfbyte.modules.engine.sampling.shortlist import (
    RowNeeds,
    Shortlist,
    needs_whole_row,
    sample_shortlist,
    shortlist_size,
)

Row = Floats | Shortlist  # of logits

# A wrong prediction of a token costs a step. So many are borne, and one more for each so many tokens.
FREE_MISPREDICTIONS, TOKENS_A_MISPREDICTION = 2, 50


class Generation:
    def __init__(
        self, request_id: int, rules: Rules, prompt: Prompt, echo: Echo | None, choice: int, context_size: int
    ) -> None:
        """`choice` counts among those of its prompt."""
        request = rules.request
        is_scored = request.echo and request.logprobs is not None
        self.sequence = Sequence(request_id, prompt.tokens, is_scored, prompt.breaks)
        self.seed = secrets.randbits(31) if request.sampling.seed is None else request.sampling.seed + choice
        self._request = request
        self.prompt = prompt
        self.ended = False  # the engine has let go of it
        self.scheduled = False
        self.mispredictions = 0
        self._rules, self._piece, self._echo = rules, rules.piece, echo
        self._needs_whole_rows = (
            request.logprobs is not None or request.grammar is not None or needs_whole_row(request.sampling)
        )
        room = context_size - len(prompt.tokens)
        self._max_tokens = room if request.max_tokens is None else min(request.max_tokens, room)
        self._constraints = rules.constraints.copy()
        self._context = rules.sampler_context(len(prompt.tokens))
        self._detokenizer = Detokenizer(b"".join(map(self._piece, prompt.tokens[-3:])))
        self._stop_filter = StopFilter(request.stop + prompt.stop)
        # In "Assistant: Hello" the space belongs to the chat's layout, not to the reply.
        chat = request.prompt
        opens_turn = isinstance(chat, Chat) and not (chat.continue_last and chat.messages[-1].content)
        self._space_is_layout = opens_turn and not (prompt.text or "")[-1:].isspace()
        self._has_text = False
        self._characters = len(echo.text) if echo else 0  # decoded so far, held text included
        self._reused_tokens = 0
        self._submitted = time.perf_counter()
        self._first_step: float | None = None
        self._prompt_done: float | None = None

    @property
    def reply_tokens(self) -> int:
        return len(self.sequence.tokens) - self.sequence.prompt_tokens

    @property
    def has_grammar(self) -> bool:
        return self._request.grammar is not None

    @property
    def tokens_left(self) -> int:
        return self._max_tokens - self.reply_tokens

    @property
    def is_predictable(self) -> bool:
        """Whether a GPU, which knows nothing of penalties, has been predicting its tokens well enough."""
        allowed = FREE_MISPREDICTIONS + self.reply_tokens // TOKENS_A_MISPREDICTION
        return self._request.grammar is None and self.mispredictions <= allowed

    def needs(self) -> RowNeeds:
        """What it needs of its next row of logits."""
        sampling = self._request.sampling
        uniform = uniform_at(self.seed, len(self.sequence.tokens))
        return RowNeeds(
            shortlist_size(sampling, self._is_adjusted), self._needs_whole_rows, sampling, uniform
        )

    @property
    def _is_adjusted(self) -> bool:
        return self._constraints.is_active(self.reply_tokens) or has_penalties(self._request.sampling)

    def pick(self, logits: Floats, tokens: "array[int]") -> int:
        """What this request's sampler makes of another model's logits. It changes no state."""
        return sample(logits, self._request.sampling, tokens, self.seed, self._context)

    def begin_step(self, now: float) -> None:
        if self._first_step is None:
            self._first_step, self._reused_tokens = now, self.sequence.reused_tokens

    def take(self, rows: list[Row], first_position: int) -> Iterator[Progress | Delta | Finished]:
        """Turns logits into events.

        `rows` are the logits at consecutive positions; each predicts the token after its position.
        """
        if self._request.report_progress and self._prompt_done is None and self.sequence.pending_tokens:
            yield Progress(self.sequence.cached_tokens, self.sequence.prompt_tokens, self._reused_tokens)
        known = len(self.sequence.tokens) - first_position - 1  # rows whose token is the prompt's
        if scored := rows[:known]:
            yield self._scored_echo(scored, first_position + 1)
        for logits in rows[known:]:
            if self._prompt_done is None:
                self._prompt_done = time.perf_counter()
                if self._echo and self._request.logprobs is None:
                    yield Delta(self._echo.text)
                elif self._echo and self.sequence.prompt_tokens == 1:
                    yield self._scored_echo([], 1)
            if self._max_tokens == 0:
                yield Finished("length", self.timings())
                return
            delta, reason = self._next_token(logits)
            if delta.text or delta.tokens:
                yield delta
            if reason is not None:
                yield Finished(reason, self.timings())
                return

    def stop(self) -> Iterator[Delta | Finished]:
        """Ends early, with the text that was held back."""
        if text := self._stop_filter.add(self._detokenizer.flush()) + self._stop_filter.flush():
            yield Delta(text)
        yield Finished("cancelled", self.timings())

    def timings(self) -> Timings:
        now = time.perf_counter()
        prompt_done = self._prompt_done or now
        return Timings(
            cache_n=self._reused_tokens,
            prompt_n=self.sequence.prompt_tokens - self._reused_tokens,
            prompt_ms=1000 * (prompt_done - (self._first_step or now)),
            predicted_n=self.reply_tokens,
            predicted_ms=1000 * (now - prompt_done),
            total_ms=1000 * (now - self._submitted),
            first_token_ms=1000 * (prompt_done - self._submitted),
        )

    def _choose(self, row: Row) -> tuple[int, Floats | None]:
        """The next token, and the log probabilities if the request asks for them."""
        request, tokens = self._request, self.sequence.tokens
        if isinstance(row, Shortlist):
            token = sample_shortlist(
                row, self._adjusted(row), request.sampling, len(tokens), self.seed, self._context
            )
            if token is not None:
                return token, None
            row = row.whole_row()
        logprobs = None if request.logprobs is None else log_softmax(row)
        self._constraints.apply(row, self.reply_tokens)
        if logprobs is not None and request.score_after_sampling:
            logprobs = sampled_logprobs(row, request.sampling, tokens, self.seed, self._context)
        return sample(row, request.sampling, tokens, self.seed, self._context), logprobs

    def _adjusted(self, shortlist: Shortlist) -> Floats | None:
        """The shortlist's logits after bans and penalties, if any apply."""
        if not self._is_adjusted:
            return None
        logits, context = np.full(self._rules.vocab_size, -np.inf, np.float32), self._context
        logits[shortlist.ids] = shortlist.logits
        self._constraints.apply(logits, self.reply_tokens)
        penalize(
            logits, self._request.sampling, self.sequence.tokens, context.prompt_tokens, context.dry_breakers
        )
        return logits[shortlist.ids]

    def _next_token(self, row: Row) -> tuple[Delta, FinishReason | None]:
        token, logprobs = self._choose(row)
        self.sequence.tokens.append(token)
        scores = () if logprobs is None else (self._score(token, logprobs, self._characters),)

        reason: FinishReason | None = None
        if self._constraints.accept(token):
            reason = "stop"
        elif self.reply_tokens == self._max_tokens:
            reason = "length"
        text = ""
        if token in self._rules.end_ids:
            reason = "stop"
        elif token not in self._rules.hidden_ids:
            text = self._detokenizer.add(self._piece(token))
        elif self._piece(token).decode(errors="replace") in self._stop_filter.stops:
            reason = "stop"
        if reason is not None:
            text += self._detokenizer.flush()
        if text and not self._has_text:
            self._has_text = True
            if self._space_is_layout or (self.prompt.text == "" and self._rules.opens_without_space(token)):
                text = text.removeprefix(" ")
        self._characters += len(text)

        text = self._stop_filter.add(text)
        if self._stop_filter.stopped:
            reason = "stop"
        elif reason is not None:
            text += self._stop_filter.flush()
        return Delta(text, scores), reason

    def _scored_echo(self, rows: list[Row], start: int) -> Delta:
        """The prompt's tokens from `start` on, as each step scores them. The very first has no score."""
        tokens = self.prompt.tokens
        scores = [ScoredToken(tokens[0], self._piece(tokens[0]), None)] if start == 1 else []
        for position, logits in enumerate(rows, start):
            assert not isinstance(logits, Shortlist)
            scores.append(self._score(tokens[position], log_softmax(logits)))
        assert self._echo is not None
        return self._echo.part(0 if start == 1 else start, scores)

    def _score(self, token: int, logprobs: Floats, offset: int = 0) -> ScoredToken:
        count = min(self._request.logprobs or 0, len(logprobs))
        ids = top_ids(logprobs, count) if count else None
        best = (
            []
            if ids is None
            else sorted(ids[logprobs[ids] > -math.inf].tolist(), key=lambda id_: -logprobs[id_])
        )
        alternatives = tuple(ScoredToken(id_, self._piece(id_), float(logprobs[id_])) for id_ in best[:count])
        return ScoredToken(token, self._piece(token), float(logprobs[token]), alternatives, offset)
