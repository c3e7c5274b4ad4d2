"""One request from its prompt to its last token: takes rows of logits and gives events."""

import math
import secrets
import time
from array import array
from collections.abc import Iterator

import numpy as np

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.modules.engine.cache.sequence import Sequence
from halfbyte.modules.engine.detokenizer import Detokenizer
from halfbyte.modules.engine.echo import Echo
from halfbyte.modules.engine.events import Delta, Finished, FinishReason, Progress, ScoredToken, Timings
from halfbyte.modules.engine.prompt.prepare import Prompt
from halfbyte.modules.engine.reply.guide import Guide
from halfbyte.modules.engine.reply.parser import Parser
from halfbyte.modules.engine.reply.stream import ReplyStream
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
        self.sequence.pictures = prompt.pictures
        self.seed = secrets.randbits(31) if request.sampling.seed is None else request.sampling.seed + choice
        self._request = request
        self.prompt = prompt
        self.adapter_name: str | None = None
        self.ended = False  # the engine has let go of it
        self.scheduled = False
        self.mispredictions = 0
        self._rules, self._piece, self._echo = rules, rules.piece, echo
        self._needs_whole_rows = request.logprobs is not None or needs_whole_row(request.sampling)
        room = context_size - len(prompt.tokens)
        self._max_tokens = room if request.max_tokens is None else min(request.max_tokens, room)
        self._constraints = rules.constraints
        self._context = rules.sampler_context(len(prompt.tokens))
        self._detokenizer = Detokenizer(b"".join(map(self._piece, prompt.tokens[-3:])))
        chat = request.prompt if isinstance(request.prompt, Chat) else None
        self._parser = (
            Parser(prompt.form, prompt.place, chat, rules.hidden_ids) if prompt.form and chat else None
        )
        self._stream = ReplyStream(request, self._parser, prompt.stop)
        self._guide = Guide(rules.plan, self._parser)
        self.warnings = (*prompt.warnings, *rules.plan.warnings)
        # In "Assistant: Hello" the space belongs to the chat's layout, not to the reply.
        opens_turn = (
            chat is not None
            and chat.add_generation_prompt
            and not (chat.continue_last and chat.messages[-1].content)
        )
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
        return self._request.has_grammar

    @property
    def tokens_left(self) -> int:
        return self._max_tokens - self.reply_tokens

    @property
    def is_predictable(self) -> bool:
        """Whether a GPU, which knows nothing of penalties, has been predicting its tokens well enough."""
        allowed = FREE_MISPREDICTIONS + self.reply_tokens // TOKENS_A_MISPREDICTION
        return not self._guide.is_active and self.mispredictions <= allowed

    def needs(self, guesses: int = 0) -> RowNeeds:
        """What it needs of its next row of logits, or of the one after so many guesses."""
        sampling = self._request.sampling
        uniform = uniform_at(self.seed, len(self.sequence.tokens) + guesses)
        is_whole = self._needs_whole_rows or self._guide.is_active
        return RowNeeds(shortlist_size(sampling, self._is_adjusted), is_whole, sampling, uniform)

    @property
    def _is_adjusted(self) -> bool:
        return self._constraints.is_active(self.reply_tokens) or has_penalties(self._request.sampling)

    def pick(self, logits: Floats, guesses: list[int]) -> int | None:
        """What this request's sampler makes of a drafter's logits after `guesses`, unless they are broken.

        It has the same random numbers, so it often makes the same choice. It changes no state.
        """
        tokens = self.sequence.tokens + array("i", guesses)
        try:
            return sample(logits, self._request.sampling, tokens, self.seed, self._context)
        except HalfbyteError:
            return None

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
            if delta.text or delta.reasoning or delta.tokens:
                yield delta
            if reason is not None:
                yield self._finished(reason)
                return

    def stop(self) -> Iterator[Delta | Finished]:
        """Ends early, with the text that was held back."""
        last = self._stream.add(self._detokenizer.flush()) + self._stream.finish(ended=False)
        if last.text or last.reasoning:
            yield Delta(last.text, reasoning=last.reasoning)
        yield self._finished("cancelled")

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

    def _finished(self, reason: FinishReason) -> Finished:
        parser = self._parser
        calls = tuple(parser.calls) if parser else ()
        if parser and calls and not parser.cut_short and reason == "stop":
            reason = "tool_calls"
        return Finished(reason, self.timings(), calls, self._stream.stop_string, self._guide.thought_tokens)

    def _choose(self, row: Row) -> tuple[int, Floats | None]:
        """The next token, and the log probabilities if the request asks for them."""
        request, tokens = self._request, self.sequence.tokens
        if isinstance(row, Shortlist):
            if not self._guide.is_active:  # it may have become so since the row was asked for
                adjusted = self._adjusted(row)
                token = sample_shortlist(
                    row, adjusted, request.sampling, len(tokens), self.seed, self._context
                )
                if token is not None:
                    return token, None
            row = row.whole_row()
        logprobs = None if request.logprobs is None else log_softmax(row)
        self._constraints.apply(row, self.reply_tokens)
        self._guide.apply(row)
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
        if token in self._rules.end_ids:
            token = self._guide.instead_of_end(token)
        self.sequence.tokens.append(token)
        scores = () if logprobs is None else (self._score(token, logprobs, self._characters),)

        ended = self._guide.accept(token) or token in self._rules.end_ids
        is_last = ended or self.reply_tokens == self._max_tokens
        parts = self._stream.add(self._text_of(token, is_last))
        ended |= self._stream.stopped
        if ended or is_last:
            parts += self._stream.finish(ended)
        self._guide.follow(self._piece(token))
        reason: FinishReason | None = "length" if is_last or self._stream.is_cut else None
        if (ended or self._stream.stopped) and not self._stream.is_cut:
            reason = "stop"
        return Delta(parts.text, scores, parts.reasoning), reason

    def _text_of(self, token: int, is_last: bool) -> str:
        """What it adds, with a token of a mark as its stand-in."""
        rules, text = self._rules, ""
        if token in rules.end_ids:
            pass
        elif token not in rules.hidden_ids and token not in rules.stand_ins:
            text = self._detokenizer.add(self._piece(token))
        elif (
            not self._stream.stops_at(self._piece(token).decode(errors="replace"))
            and token in rules.stand_ins
        ):
            text = self._detokenizer.flush() + rules.stand_ins[token]
        if is_last or self._stream.stopped:
            text += self._detokenizer.flush()
        if text and not self._has_text:
            self._has_text = True
            if self._space_is_layout or (self.prompt.text == "" and rules.opens_without_space(token)):
                text = text.removeprefix(" ")
        self._characters += len(text)
        return text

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
