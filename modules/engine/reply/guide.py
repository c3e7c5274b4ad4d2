"""Holds a reply to its constraints, each where it applies: a thought is free, up to its budget."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from halfbyte.modules.engine.reply.form import Place
from halfbyte.modules.engine.reply.parser import Parser
from halfbyte.modules.engine.reply.plan import Plan
from halfbyte.modules.engine.sampling.grammars import Matcher

if TYPE_CHECKING:
    from halfbyte.modules.engine.sampling.penalties import Floats

LONGEST_HEAD = 600  # characters; what is not sure to be a call by then is left alone


@dataclass(slots=True)
class Way:
    """One way for the reply to go on: these tokens, and then a grammar or anything."""

    tokens: tuple[int, ...]
    matcher: Matcher | None = None

    def take(self, token: int) -> bool:
        if not self.tokens:
            return self.matcher is not None and self.matcher.try_to_take([token])
        first, self.tokens = self.tokens[0], self.tokens[1:]
        return first == token


class Guide:
    def __init__(self, plan: Plan, parser: Parser | None) -> None:
        self._plan, self._parser = plan, parser
        self._ways: list[Way] = []  # none is a free hand
        self._may_close = True  # false while a forced close has had no effect
        self._watches_calls = plan.calls is not None
        self.thought_tokens = 0
        self._was_thinking = self._is_thinking
        if plan.answer and (plan.rules_thought or not self._is_thinking):
            self._begin_answer(())
            if plan.opens and parser and parser.place is Place.START:
                self._ways.append(Way(plan.opens))
        self._check_budget()

    @property
    def is_active(self) -> bool:
        """Whether `apply` changes anything."""
        return bool(self._ways)

    @property
    def _is_thinking(self) -> bool:
        return self._parser is not None and self._parser.place is Place.THOUGHT

    def apply(self, logits: "Floats") -> None:
        if not self._ways:
            return
        allowed = np.zeros(len(logits), bool)
        for way in self._ways:
            if way.tokens:
                allowed[way.tokens[0]] = True
            elif way.matcher:
                allowed |= way.matcher.allowed()[: len(logits)]
        if self._plan.calls and not self._plan.answer:
            if not allowed.any():  # the vocabulary cannot spell the rest of a call
                self._ways = []
                return
            self._end_in_place_of_text(logits, allowed)
        np.putmask(logits, ~allowed, -np.inf)
        if len(self._ways) == 1 and (tokens := self._ways[0].tokens):
            logits[tokens[0]] = 0  # even if the request bans it

    def instead_of_end(self, token: int) -> int:
        """A reply that owes an answer ends its thought where the model would end it all."""
        if self._plan.answer and self._is_thinking and not self._ways and self._close_thought():
            return self._ways[0].tokens[0]
        return token

    def accept(self, token: int) -> bool:
        """Moves past a token, and says whether nothing more may follow."""
        if len(self._ways) == 1 and not self._ways[0].tokens and (matcher := self._ways[0].matcher):
            matcher.take(token)
        else:
            self._ways = [way for way in self._ways if way.take(token) and (way.tokens or way.matcher)]
        return bool(self._ways) and all(
            not way.tokens and way.matcher and way.matcher.is_done for way in self._ways
        )

    def follow(self, piece: bytes) -> None:
        """Looks where the parser stands, now that it has read a token with this text."""
        plan, parser = self._plan, self._parser
        self.thought_tokens += self._was_thinking or self._is_thinking
        self._was_thinking = self._is_thinking
        self._may_close |= not self._is_thinking
        if self._ways or parser is None:
            return
        if self._is_thinking:
            self._check_budget()
        elif plan.answer:
            self._begin_answer(() if piece[-1:].isspace() else plan.gap)
        elif self._watches_calls and parser.reader and parser.place is Place.CALLS:
            self._watches_calls = len(parser.call_text) < LONGEST_HEAD
            if parser.reader.is_sure(parser.call_text):
                assert plan.calls is not None
                self._watches_calls, matcher = False, plan.calls.copy()
                if matcher.try_to_take(plan.call_tokens(parser.call_text.lstrip())):
                    self._ways = [Way((), matcher)]

    def _end_in_place_of_text(self, logits: "Floats", allowed: NDArray[np.bool_]) -> None:
        """Or a model that would write text after its calls would be pushed into one more."""
        ends = (each for each in self._plan.end_ids if each < len(logits) and allowed[each])
        if (end := next((each for each in ends if logits[each] > -np.inf), None)) is not None:
            logits[end] = logits.max(where=~allowed, initial=logits[end])

    def _begin_answer(self, gap: tuple[int, ...]) -> None:
        plan = self._plan
        assert plan.answer is not None
        self._ways = [Way(gap, plan.answer.copy())]
        if self._parser is None or self._parser.place not in (Place.START, Place.ANSWER):
            return
        if plan.text_opens:
            self._ways.append(Way(gap + plan.text_opens, plan.answer.copy()))
        if plan.calls:
            self._ways.append(Way(gap, plan.calls.copy()))

    def _check_budget(self) -> None:
        budget = self._plan.budget
        if self._is_thinking and not self._ways and budget is not None and self.thought_tokens >= budget:
            self._close_thought()

    def _close_thought(self) -> bool:
        if self._may_close and self._plan.closes:
            self._may_close, self._ways = False, [Way(self._plan.closes)]
        return bool(self._ways)
