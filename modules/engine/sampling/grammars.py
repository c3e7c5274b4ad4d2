"""Compiles grammars, and follows a reply through one."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from halfbyte.modules.engine.errors import RequestError
from halfbyte.modules.engine.request import Grammar

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

    from halfbyte.loaders.tokenizer.tokenizer import Tokenizer

REMEMBERED_GRAMMARS = 16  # clients send one schema again and again


@dataclass(frozen=True, slots=True)
class Matcher:
    """A place in a grammar."""

    grammar: Grammar
    state: "LLMatcher"
    warnings: tuple[str, ...]

    @property
    def is_done(self) -> bool:
        return self.state.is_stopped()

    def copy(self) -> Self:
        return replace(self, state=self.state.deep_copy())

    def allowed(self) -> NDArray[np.bool_]:
        allowed = np.frombuffer(self.state.compute_logit_bias(), np.uint8) != 0
        self._check()
        return allowed

    def take(self, token: int) -> None:
        self.state.consume_token(token)
        self._check()

    def try_to_take(self, tokens: Sequence[int]) -> bool:
        """If the grammar does not allow them, this matcher is of no more use."""
        return self.state.consume_tokens(list(tokens)) and not self.state.is_error()

    def _check(self) -> None:
        if self.state.is_error():
            raise _unusable(self.grammar, self.state.get_error())


class Grammars:
    """Compiles grammars for one model, from any thread. Indexing its vocabulary waits for the first one."""

    def __init__(self, tokenizer: "Tokenizer | None", vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._indexed: LLTokenizer | None = None
        self._indexing = threading.Lock()
        self._compiled = lru_cache(REMEMBERED_GRAMMARS)(self._compile)

    def compile(self, grammar: Grammar) -> Matcher:
        """A matcher at the grammar's start, of the caller's own."""
        if isinstance(compiled := self._compiled(grammar), str):
            raise _unusable(grammar, compiled)
        return compiled.copy()

    def is_special(self, token: int) -> bool:
        """Whether a grammar matches the token only by its id, and never by its spelling."""
        return self._vocabulary().is_special_token(token)

    def spell(self, text: str) -> list[int]:
        return self._vocabulary().greedy_tokenize(text)

    def _compile(self, grammar: Grammar) -> Matcher | str:
        """Or why it cannot be done, which is as worth remembering."""
        import llguidance  # the engine runs without it until a request has a grammar

        from halfbyte.modules.engine.sampling.grammar_trial import tried

        try:
            text, left_out = tried(grammar.kind, grammar.text)
            limits = llguidance.LLParserLimits(verbose_errors=False)
            matcher = llguidance.LLMatcher(self._vocabulary(), text, log_level=0, limits=limits)
        except ValueError as error:
            return str(error)
        matcher.compute_bitmask()  # the first mask costs the most, and copies keep what it has worked out
        if matcher.is_error():
            return matcher.get_error()
        warning = f"In {grammar.param}, all is enforced but {', '.join(left_out)[:500]}"
        return Matcher(grammar, matcher, (warning,) if left_out else ())

    def _vocabulary(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        tokenizer = self._tokenizer
        if tokenizer is None:
            raise ValueError("this engine has no tokenizer")
        with self._indexing:
            if self._indexed is None:
                size = max(self._vocab_size, tokenizer.vocab_size)
                ends = sorted(token for token in tokenizer.eos_ids if token < size)
                self._indexed = LLTokenizer(tokenizer.backend.to_str(), size, ends or None)
            return self._indexed


def _unusable(grammar: Grammar, reason: str) -> RequestError:
    reason = "it has too many rules" if "symbols.len() <" in reason else reason
    return RequestError(f"{grammar.param} cannot be enforced: {reason.strip()[:500]}", grammar.param)
