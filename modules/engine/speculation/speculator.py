"""Adds guesses to the steps that have rows to spare."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Protocol

from halfbyte.modules.engine.cache.sequence import Sequence
from halfbyte.modules.engine.generation import Generation
from halfbyte.modules.engine.scheduler import MAX_RUNNING, Scheduler
from halfbyte.modules.engine.speculation.draft_head import HeadDrafter
from halfbyte.modules.engine.speculation.draft_model import DraftModel
from halfbyte.modules.engine.speculation.lookup import PromptLookup
from halfbyte.modules.engine.speculation.record import DraftRecord
from halfbyte.modules.engine.speculation.shares import Costs, Offer, share_rows, surplus
from halfbyte.modules.engine.steps import Work
from halfbyte.modules.model.info import HeadShares

if TYPE_CHECKING:
    from halfbyte.modules.model.runner import Runner

FULL_STEP = 2.0  # once its sequences' rows alone take as long as so many lone steps, a step has none to spare


class Drafter(Protocol):
    """A model that guesses. Its costs are those of `Costs`."""

    step_cost: float
    row_cost: float

    def reach(self, sequence: Sequence) -> int:
        """The most guesses that it could make now."""

    def next_guesses(self, runs: Mapping[Generation, list[int]]) -> dict[Generation, int]:
        """One more guess for each run that it can go on with.

        The runs are all empty, or are the first of those of the last call, each with the guess that it gave.
        """

    def forget(self, sequence: Sequence) -> None:
        """The sequence has ended."""


class Speculator:
    """A sequence gets up to `most` guesses, by prompt lookup or from `draft`, whichever promises more."""

    def __init__(
        self, runner: "Runner", scheduler: Scheduler, most: int, draft: "Runner | HeadShares | None"
    ) -> None:
        drafter: Drafter | None = None
        if isinstance(draft, HeadShares):
            drafter = HeadDrafter(runner, scheduler, draft)
        elif draft:
            drafter = DraftModel(draft, runner)
        profile, state_bytes = runner.profile, runner.spec.cache.state_bytes
        self._scheduler, self._most, self._drafter = scheduler, most, drafter
        self._most_rows = min(MAX_RUNNING, runner.limits.max_rows)
        self._most_sequences = FULL_STEP / profile.row_cost
        self._costs = Costs(
            # Each row also writes a copy of any recurrent state.
            row=profile.row_cost + (state_bytes and state_bytes / (runner.weight_bytes + state_bytes)),
            draft_step=drafter.step_cost if drafter else 0,
            draft_row=drafter.row_cost if drafter else 0,
            # A GPU waits while such a step is sampled, which is reckoned at a row for each sequence.
            stall=profile.row_cost if profile.takes_device_tokens else 0,
        )
        self._followed: dict[Generation, tuple[PromptLookup, DraftRecord]] = {}

    def would_guess(self, work: Work) -> bool:
        """It computes no guess and takes no room."""
        return bool(self._chosen(work))

    def with_guesses(self, work: Work) -> Work:
        """A planned step, in which guesses follow the tokens of the sequences that they should pay for."""
        if not (chosen := self._chosen(work)):
            return work
        room = {
            generation: self._scheduler.reserve_guesses(generation.sequence, len(offer.hit_rates))
            for generation, offer in chosen.items()
        }
        guesses = self._drafted({own: room[own] for own, offer in chosen.items() if offer.tokens is None})
        guesses |= {own: offer.tokens[: room[own]] for own, offer in chosen.items() if offer.tokens}
        return [
            (own, self._scheduler.plan_guesses(own.sequence, guesses[own]) if own in guesses else span)
            for own, span in work
        ]

    def forget(self, generation: Generation) -> None:
        if self._followed.pop(generation, None) and self._drafter:
            self._drafter.forget(generation.sequence)

    def _chosen(self, work: Work) -> dict[Generation, Offer]:
        """The offers that are taken, each as far as it pays, the likeliest first. Prompts leave no row."""
        if not self._most or len(work) > self._most_sequences:
            return {}
        if any(generation.sequence.pending_tokens > 1 for generation, _ in work):
            return {}
        offers = [self._offer(generation, len(work)) for generation, _ in work]
        counts = share_rows(offers, self._most_rows - len(work), self._costs)
        taken = [
            (generation, offer._replace(hit_rates=offer.hit_rates[:count]))
            for (generation, _), offer, count in zip(work, offers, counts, strict=True)
            if count
        ]
        return dict(sorted(taken, key=lambda pair: -pair[1].hit_rates[0]))

    def _offer(self, generation: Generation, sequences: int) -> Offer:
        if generation.ended or not generation.reply_tokens:
            return Offer([])
        sequence, most = generation.sequence, min(self._most, generation.tokens_left - 1)
        if generation not in self._followed:
            self._followed[generation] = PromptLookup(sequence), DraftRecord(sequence)
        lookup, record = self._followed[generation]
        if not self._drafter:
            return lookup.offer(most)
        offers = lookup.offer(most), Offer(record.hit_rates(min(most, self._drafter.reach(sequence))))
        return max(offers, key=lambda offer: surplus(offer, sequences, self._costs))

    def _drafted(self, counts: Mapping[Generation, int]) -> dict[Generation, list[int]]:
        """Up to so many guesses for each, in as many steps of the drafter as the longest run has."""
        runs: dict[Generation, list[int]] = {generation: [] for generation in counts}
        going = sorted(runs, key=lambda own: -counts[own])
        while going := [own for own in going if len(runs[own]) < counts[own]]:
            assert self._drafter
            guesses = self._drafter.next_guesses({own: runs[own] for own in going})
            for generation, guess in guesses.items():
                runs[generation].append(guess)
            going = list(guesses)
        for generation, run in runs.items():
            self._followed[generation][1].note(run)
        return runs
