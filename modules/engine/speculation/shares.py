"""Shares a step's spare rows among its sequences, so that it gives the most tokens for its time."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple


class Offer(NamedTuple):
    """The guesses that one sequence could have."""

    hit_rates: Sequence[float]  # how often each is right, if all before it are
    tokens: list[int] | None = None  # None if a drafter has yet to compute them

    @property
    def chances(self) -> list[float]:
        """That each is kept."""
        return list(accumulate(self.hit_rates, operator.mul))


@dataclass(frozen=True, slots=True, kw_only=True)
class Costs:
    """Times, as shares of a step with one row."""

    row: float  # one more in the step, be it a sequence's or a guess
    draft_step: float = 0.0  # a drafter's, less its rows; it takes one for each guess of the longest run
    draft_row: float = 0.0
    stall: float = 0.0  # for each sequence but the first, in a step that has any guess

    def of_step(self, sequences: int) -> float:
        return 1 + self.row * (sequences - 1)

    def of_guess(self, offer: Offer) -> float:
        return self.row + (self.draft_row if offer.tokens is None else 0)


def surplus(offer: Offer, sequences: int, costs: Costs) -> float:
    """About how many more tokens an offer gives than plain steps would in the same time."""
    cost = costs.of_guess(offer) + (costs.draft_step / sequences if offer.tokens is None else 0)
    price = cost * sequences / costs.of_step(sequences)
    return sum(max(0, chance - price) for chance in offer.chances)


def share_rows(offers: Sequence[Offer], spare_rows: int, costs: Costs) -> list[int]:
    """How many guesses each sequence gets. Those that give the most for their time come first."""
    ranked = sorted(
        (-chance / costs.of_guess(offer), depth, index, chance)
        for index, offer in enumerate(offers)
        for depth, chance in enumerate(offer.chances, 1)
    )
    tokens, time = float(len(offers)), costs.of_step(len(offers))
    counts, draft_steps = [0] * len(offers), 0
    best, best_speed = counts.copy(), tokens / time
    time += costs.stall * (len(offers) - 1)
    for _, depth, index, chance in ranked[:spare_rows]:
        counts[index] = depth
        tokens += chance
        time += costs.of_guess(offers[index])
        if offers[index].tokens is None and depth > draft_steps:
            draft_steps, time = depth, time + costs.draft_step
        if tokens / time > best_speed:
            best, best_speed = counts.copy(), tokens / time
    return best
