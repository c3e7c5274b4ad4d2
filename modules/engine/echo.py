"""A prompt as it is sent back before its reply: worked out once, for all of its choices."""

from array import array
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from halfbyte.modules.engine.detokenizer import Detokenizer
from halfbyte.modules.engine.events import Delta, ScoredToken
from halfbyte.modules.engine.prompt.prepare import Prompt
from halfbyte.modules.engine.rules import Rules


class Echo:
    def __init__(self, prompt: Prompt, rules: Rules) -> None:
        detokenizer = Detokenizer()
        token_texts = [detokenizer.add(rules.piece(token)) for token in prompt.tokens]
        if rules.opens_without_space(prompt.tokens[0]):
            token_texts[0] = token_texts[0].removeprefix(" ")
        if rules.request.max_tokens == 0:  # otherwise the reply finishes a character that the prompt began
            token_texts[-1] += detokenizer.flush()
        self.text = "".join(token_texts) if prompt.text is None else prompt.text
        # Offsets count back from the end, because a BOS or a space that tokenizing added is not in the text.
        first = len(self.text) - sum(map(len, token_texts))
        self._offsets = array(
            "q", (max(0, each) for each in accumulate(map(len, token_texts), initial=first))
        )

    def part(self, start: int, scores: Sequence[ScoredToken]) -> Delta:
        """The tokens from `start` on that have these scores, with their share of the text."""
        offsets = self._offsets[start : start + len(scores) + 1]
        placed = (replace(score, offset=offset) for score, offset in zip(scores, offsets, strict=False))
        return Delta(self.text[offsets[0] if start else 0 : offsets[-1]], tuple(placed))
