"""A generated text cut at its tokens, with how likely each was."""

import math
from dataclasses import dataclass

from halfbyte.modules.chat.runs import Run
from halfbyte.modules.engine.events import ScoredToken

ALTERNATIVES = 5


@dataclass(frozen=True, slots=True)
class Choice:
    text: str  # empty for an end of text, and for a token that only begins a character
    probability: float
    alternatives: tuple["Choice", ...] = ()  # best first

    def as_json(self) -> list[object]:
        return [self.text, round(self.probability, 4), [other.as_json()[:2] for other in self.alternatives]]


def choices(run: Run, start: int = 0) -> list[Choice]:
    """From token `start` on. Their texts join to the run's; one whose end is not yet known is held back."""
    tokens = run.tokens[start:]
    ends = [token.offset for token in tokens[1:]] + ([len(run.text)] if run.done else [])
    return [
        _choice(token, run.text[token.offset : end])
        for token, end in zip(tokens, ends, strict=False)
        if run.done or end <= len(run.text)
    ]


def _choice(token: ScoredToken, text: str) -> Choice:
    others = tuple(_choice(other, other.piece.decode(errors="replace")) for other in token.alternatives)
    return Choice(text, math.exp(token.logprob or 0), others)
