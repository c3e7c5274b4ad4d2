"""The engine itself: synchronous, in one thread, with no process or event loop around it.

engine = Engine(runner)
engine.submit(0, Request((1, 2, 3), max_tokens=8))
while engine.busy:
    for request_id, event in engine.step(): ...
"""

import logging
from array import array
from collections.abc import Mapping
from dataclasses import replace
from itertools import count
from typing import TYPE_CHECKING

from halfbyte.kernels.batch import PAGE_TOKENS, Span
from halfbyte.kernels.errors import HalfbyteError
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.local.adapters import LocalAdapter
from halfbyte.modules.engine.choices import Choices
from halfbyte.modules.engine.echo import Echo
from halfbyte.modules.engine.errors import GenerationError, PromptTooLong, RequestError
from halfbyte.modules.engine.events import Activity, Delta, Finished, Progress, Started, Timings
from halfbyte.modules.engine.generation import Generation, Row
from halfbyte.modules.engine.pictures.encoder import PictureEncoder
from halfbyte.modules.engine.pictures.sight import Sight
from halfbyte.modules.engine.prompt.breaks import chat_breaks
from halfbyte.modules.engine.prompt.dialect import literal_of
from halfbyte.modules.engine.prompt.pictures import Placeholders
from halfbyte.modules.engine.prompt.prepare import Prompt, check_pictures, prepare, render
from halfbyte.modules.engine.request import Chat, Request, require_token_ids
from halfbyte.modules.engine.rules import Rules
from halfbyte.modules.engine.sampling.grammars import Grammars
from halfbyte.modules.engine.scheduler import Scheduler
from halfbyte.modules.engine.speculation.speculator import Speculator
from halfbyte.modules.engine.steps import Step, finish_step, start_step, work_ahead
from halfbyte.modules.model.cache_size import cache_bytes
from halfbyte.modules.model.info import ChatDefaults, HeadShares

if TYPE_CHECKING:
    from halfbyte.kernels.adapter import Adapter
    from halfbyte.loaders.tokenizer.tokenizer import Tokenizer
    from halfbyte.modules.engine.cache.disk.store import DiskStore
    from halfbyte.modules.model.adapters import Adapters
    from halfbyte.modules.model.runner import Runner
    from halfbyte.modules.model.vision.tower import Tower

logger = logging.getLogger(__name__)

LIMIT_ADVICE = "That limit is the request's own; to have more, raise truncation_length"

Outcome = tuple[int, Progress | Delta | Finished | HalfbyteError]  # a request's id, and one of its events


class Engine:
    """Runs requests on a model, a step at a time.

    Without a tokenizer it takes token ids, makes no text, and stops only at `max_tokens`.

    Where it pays, a request has up to `speculate` tokens guessed for a step, by prompt lookup or `draft`:
    a smaller model, or the head that the runner was loaded with.

    `prepare`, `render`, `tokenize` and `detokenize` change nothing, and may run in other threads.
    """

    def __init__(
        self,
        runner: "Runner",
        tokenizer: "Tokenizer | None" = None,
        *,
        name: str = "",
        reuse_prefixes: bool = True,
        speculate: int = 0,
        draft: "Runner | HeadShares | None" = None,
        sampling_defaults: Mapping[str, float] | None = None,
        chat_defaults: ChatDefaults | None = None,
        context_advice: str = "",
        tower: "Tower | None" = None,
        adapters: "Adapters | None" = None,
        default_adapter: LocalAdapter | None = None,
        disk: "DiskStore | None" = None,
    ) -> None:
        limits = runner.limits
        self.context_size = min(limits.max_positions, limits.pages * PAGE_TOKENS)
        self.cache_bytes = cache_bytes(runner.spec.cache, limits)
        self._sight = Sight(tower, tokenizer, runner) if tower and tokenizer else None
        self._encoder = PictureEncoder(self._sight.encode) if self._sight else None
        self._scheduler = Scheduler(runner, reuse_prefixes, self._encoder, disk)
        self.saver = self._scheduler.saver  # whoever steps the engine gives it turns
        self.pool, self.state = self._scheduler.pool, self._scheduler.state
        self._vocab_size = runner.spec.vocab_size
        self._grammars = Grammars(tokenizer, self._vocab_size)
        self._activity = Activity()
        self._runner = runner
        self._tokenizer = tokenizer
        self._name = name
        self._context_advice = context_advice
        self._sampling_defaults = sampling_defaults or {}
        self._chat_defaults = chat_defaults or ChatDefaults()
        self._adapters, self._default_adapter = adapters, default_adapter
        self._generations: dict[int, Generation] = {}
        self._choices: list[Choices] = []  # of the requests that still hold some back
        self._speculator = Speculator(runner, self._scheduler, speculate, draft)
        self._queued: Step | None = None  # started before the last one's tokens were known

    @property
    def busy(self) -> bool:
        return bool(self._generations)

    @property
    def decoding(self) -> int:
        """How many requests are past their prompts, and get a token in each step."""
        return sum(sequence.cached_tokens >= sequence.prompt_tokens for sequence in self._scheduler.running)

    def submit(self, request_id: int, request: Request) -> Started:
        """Queues a request's choices under unused ids from this on, or raises RequestError."""
        return self.admit(self.prepare(request_id, request))[0]

    def prepare(self, first_id: int, request: Request) -> list[Generation]:
        """The slow half of `submit`: the template, the tokenizer and the grammar, once for all choices."""
        request = request.with_defaults(self._sampling_defaults).with_chat_defaults(self._chat_defaults)
        context_size = self._context_for(request)
        prompts = [self._prompt(replace(request, prompt=each, more_prompts=())) for each in request.prompts]
        rules = Rules(request, prompts[0], self._tokenizer, self._vocab_size, self._grammars)
        ids = count(first_id)
        echoes = [Echo(prompt, rules) if request.echo else None for prompt in prompts]
        generations = [
            Generation(next(ids), rules, prompt, echo, choice, context_size)
            for prompt, echo in zip(prompts, echoes, strict=True)
            for choice in range(request.n)
        ]
        if isinstance(chosen := request.adapter or self._default_adapter, LocalAdapter):
            adapter = self._adapter(chosen)
            for own in generations:
                own.sequence.adapter, own.adapter_name = adapter, chosen.name
        return generations

    def choose_adapter(self, adapter: LocalAdapter | None) -> None:
        """Makes it the default for later requests, or raises RequestError."""
        if adapter:
            self._adapter(adapter)
        self._default_adapter = adapter

    def admit(self, generations: list[Generation]) -> list[Started]:
        for generation in generations:
            assert generation.sequence.request_id not in self._generations
            self._generations[generation.sequence.request_id] = generation
        self._choices.append(Choices(generations))
        self._release_choices()
        return [
            Started(
                own.adapter_name or self._name,
                len(own.prompt.tokens),
                own.seed,
                own.prompt.dropped_messages,
                own.prompt.dropped_tokens,
                own.warnings,
            )
            for own in generations
        ]

    def render(self, request: Request) -> Prompt:
        request = request.with_chat_defaults(self._chat_defaults)
        prompt = render(request, self._tokenizer, self._context_for(request), self._placeholders(request))
        return replace(prompt, tokens=array("q", prompt.tokens), form=None, pictures=None)

    def tokenize(self, text: str, add_bos: bool) -> "array[int]":
        """An array, which unlike a list crosses to the front process as one copy."""
        assert self._tokenizer is not None
        return array("i", self._tokenizer.encode(text, add_bos))

    def detokenize(self, tokens: list[int], skip_special: bool) -> str:
        assert self._tokenizer is not None
        require_token_ids("tokens", tokens, self._vocab_size)
        return self._tokenizer.decode(tokens, skip_special)

    def tokenize_many(self, texts: list[tuple[str, bool]], parse_special: bool) -> "list[array[int]]":
        """Without `parse_special`, the spelling of a special token is ordinary text."""
        if parse_special:
            return [self.tokenize(text, add_bos) for text, add_bos in texts]
        assert self._tokenizer is not None
        literal = literal_of(self._tokenizer)
        return [array("i", literal.encode(literal.hide(text), add_bos)) for text, add_bos in texts]

    def pieces(self, tokens: list[int]) -> dict[int, bytes]:
        """What each token adds in the middle of a text."""
        assert self._tokenizer is not None
        require_token_ids("tokens", tokens, self._vocab_size)
        return {token: self._tokenizer.token_bytes(token) for token in set(tokens)}

    def cancel(self, request_id: int) -> list[Delta | Finished]:
        """Frees a request, and gives its last events. There are none if it has ended."""
        if not (generation := self._generations.get(request_id)):
            return []
        events = list(generation.stop())
        self._end(generation, generation.timings(), "cancelled")
        return events

    def take_activity(self) -> Activity:
        activity, self._activity, scheduler = self._activity, Activity(), self._scheduler
        activity.preemptions, scheduler.preemptions = scheduler.preemptions, 0
        activity.running = len(scheduler.running)
        activity.used_pages, activity.pages = self.pool.pages - self.pool.free_pages, self.pool.pages
        return activity

    def step(self) -> list[Outcome]:
        """Runs the model once. Finished or an error is a request's last event."""
        self._release_choices()
        if failures := self._picture_failures():
            return failures
        step, self._queued = self._queued, None
        would_guess = False
        if step is not None and any(map(step.is_valid, range(len(step.work)))):
            # A guess needs the token before it, so a text that has begun to repeat lets the queue run dry.
            would_guess = self._speculator.would_guess(step.work)
        else:
            plan = self._scheduler.plan()
            if not plan and self._scheduler.running and self._encoder:
                self._encoder.wait()
                return []
            if not plan:
                return self._refuse_oldest() if self._scheduler.waiting else []
            work = [(self._generations[own.request_id], span) for own, span in plan]
            step = start_step(self._runner, self._speculator.with_guesses(work))
        valid = [step.is_valid(index) for index in range(len(step.work))]
        ahead = (
            work_ahead(self._runner, self._scheduler, step.work) if all(valid) and not would_guess else None
        )
        rows, self._queued = finish_step(self._runner, step, ahead)
        events: list[Outcome] = []
        first = 0
        for (generation, span), is_valid in zip(step.work, valid, strict=True):
            if is_valid:
                generation.begin_step(step.began)
                events += self._take_span(generation, span, rows[first : first + span.outputs])
            first += span.outputs
        if queued := self._queued:
            for index, (generation, _) in enumerate(queued.work):
                generation.mispredictions += not queued.is_valid(index)
        return events

    def _adapter(self, adapter: LocalAdapter) -> "Adapter":
        assert self._adapters is not None
        try:
            return self._adapters.get(adapter)
        except LoadError as error:
            raise RequestError(str(error), "model") from error

    def _prompt(self, request: Request) -> Prompt:
        context_size = self._context_for(request)
        placeholders = self._placeholders(request)
        try:
            if placeholders:
                check_pictures(request, placeholders, context_size)
            prompt = prepare(request, self._tokenizer, self._vocab_size, context_size, placeholders)
        except PromptTooLong as error:
            advice = self._context_advice if context_size == self.context_size else LIMIT_ADVICE
            raise PromptTooLong(error.prompt_tokens, context_size, error.param or "", advice) from None
        logger.debug("Prompt: %r", prompt.tokens if prompt.text is None else prompt.text)
        if self.state.takes_snapshots and isinstance(request.prompt, Chat) and self._tokenizer:
            return replace(prompt, breaks=chat_breaks(request.prompt, prompt, self._tokenizer, placeholders))
        return prompt

    def _placeholders(self, request: Request) -> Placeholders | None:
        has_pictures = isinstance(request.prompt, Chat) and request.prompt.pictures
        return Placeholders(self._sight) if self._sight and has_pictures else None

    def _picture_failures(self) -> list[Outcome]:
        """Ends the requests whose pictures the tower has failed on."""
        failures: list[Outcome] = []
        if self._encoder and not self._encoder.is_idle:
            for sequence in list(self._scheduler.running):
                if error := next(filter(None, map(self._encoder.failure, sequence.pictures_ahead)), None):
                    logger.error("%s", error)
                    failures.append((sequence.request_id, error))
                    generation = self._generations[sequence.request_id]
                    self._end(generation, generation.timings(), "error")
            self._scheduler.release_pictures()
        return failures

    def _refuse_oldest(self) -> list[Outcome]:
        error, request_id = self._scheduler.shortage(), self._scheduler.waiting[0].request_id
        logger.error("%s", error)
        self._end(self._generations[request_id], self._generations[request_id].timings(), "error")
        return [(request_id, error)]

    def _release_choices(self) -> None:
        for choices in self._choices:
            for generation in choices.release(self._runner.limits.max_rows):
                generation.scheduled = True
                self._scheduler.add(generation.sequence)
        self._choices = [choices for choices in self._choices if choices.held]

    def _take_span(self, generation: Generation, span: Span, rows: list[Row]) -> list[Outcome]:
        """The keys and values of a wrong guess stay in the page, uncounted, until they are overwritten."""
        guesses = span.tokens[generation.sequence.pending_tokens :]
        known = len(rows) - len(guesses)
        events = self._take(generation, len(span.tokens) - len(guesses), rows[:known])
        for guess, row in zip(guesses, rows[known:], strict=True):
            if generation.ended or guess != generation.sequence.tokens[-1]:
                break
            events += self._take(generation, 1, [row])
        return events

    def _take(self, generation: Generation, computed_tokens: int, rows: list[Row]) -> list[Outcome]:
        """Advances a sequence. `rows` are the logits of the last of its newly computed tokens."""
        sequence = generation.sequence
        self._scheduler.advance(sequence, computed_tokens)
        events: list[Outcome] = []
        made = generation.reply_tokens
        try:
            for event in generation.take(rows, sequence.cached_tokens - len(rows)):
                events.append((sequence.request_id, event))
                if isinstance(event, Finished):
                    self._end(generation, event.timings, event.reason)
        except (GenerationError, RequestError) as error:
            logger.error("%s", error)
            events.append((sequence.request_id, error))
            self._end(generation, generation.timings(), "error")
        self._count(generation, made)
        return events

    def _context_for(self, request: Request) -> int:
        return min(self.context_size, request.context_limit or self.context_size)

    def _count(self, generation: Generation, earlier_tokens: int) -> None:
        activity = self._activity
        activity.generated_tokens += generation.reply_tokens - earlier_tokens
        if generation.reply_tokens and not earlier_tokens:
            timings = generation.timings()
            activity.prompt_tokens += generation.sequence.prompt_tokens
            activity.cached_tokens += timings.cache_n
            activity.first_token_seconds.append(timings.first_token_ms / 1000)

    def _end(self, generation: Generation, timings: Timings, reason: str) -> None:
        self._activity.endings.append(reason)
        generation.ended = True
        del self._generations[generation.sequence.request_id]
        self._speculator.forget(generation)
        if generation.scheduled:
            self._scheduler.remove(generation.sequence)
        logger.info(
            "Output generated in %.2f seconds (%.2f tokens/s, %d tokens, context %d, seed %d)",
            timings.total_ms / 1000,
            timings.tokens_per_second,
            timings.predicted_n,
            generation.sequence.prompt_tokens,
            generation.seed,
        )
