"""A generated text cut at its tokens, with how likely each was."""

import math
from dataclasses import dataclass

from halfbyte.modules.chat.generation import Generation
from halfbyte.modules.engine.events import ScoredToken

ALTERNATIVES = 5


@dataclass(frozen=True, slots=True)
class TokenChoice:
    """A generated token or one of its alternatives, with its probability."""

    text: str  # empty for an end of text, and for a token that only begins a character
    probability: float
    alternatives: tuple["TokenChoice", ...] = ()  # best first

    def as_json(self) -> list[object]:
        return [self.text, round(self.probability, 4), [other.as_json()[:2] for other in self.alternatives]]


def token_choices(generation: Generation, start: int = 0) -> list[TokenChoice]:
    """From token `start` on. Their texts join to the whole; one whose end is not yet known is held back."""
    tokens = generation.tokens[start:]
    ends = [token.offset for token in tokens[1:]] + ([len(generation.text)] if generation.done else [])
    return [
        _choice(token, generation.text[token.offset : end])
        for token, end in zip(tokens, ends, strict=False)
        if generation.done or end <= len(generation.text)
    ]


def _choice(token: ScoredToken, text: str) -> TokenChoice:
    others = tuple(_choice(other, other.piece.decode(errors="replace")) for other in token.alternatives)
    return TokenChoice(text, math.exp(token.logprob or 0), others)
