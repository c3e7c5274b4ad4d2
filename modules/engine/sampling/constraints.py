"""Which tokens a request allows next: biases, bans, a minimum length and a grammar."""

import copy
import threading
from collections.abc import Collection
from functools import lru_cache
from typing import TYPE_CHECKING, Self

import numpy as np

from halfbyte.modules.engine.errors import RequestError
from halfbyte.modules.engine.request import Grammar, Request, require_token_ids
from halfbyte.modules.engine.sampling.penalties import Floats

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

    from halfbyte.loaders.tokenizer.tokenizer import Tokenizer

REMEMBERED_GRAMMARS = 16  # clients send one schema again and again


class Grammars:
    """Compiles grammars for one model, from any thread. Indexing its vocabulary waits for the first one."""

    def __init__(self, tokenizer: "Tokenizer | None", vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._indexed: LLTokenizer | None = None
        self._indexing = threading.Lock()
        self._compiled = lru_cache(REMEMBERED_GRAMMARS)(self._compile)

    def compile(self, grammar: Grammar) -> "LLMatcher":
        """A matcher at the grammar's start, of the caller's own."""
        return self._compiled(grammar).deep_copy()

    def _compile(self, grammar: Grammar) -> "LLMatcher":
        import llguidance  # the engine runs without it until a request has a grammar

        from halfbyte.modules.engine.sampling.grammar_trial import tried

        try:
            text = tried(grammar.kind, grammar.text)
            limits = llguidance.LLParserLimits(verbose_errors=False)
            matcher = llguidance.LLMatcher(self._vocabulary(), text, log_level=0, limits=limits)
        except ValueError as error:
            raise _unusable(grammar, str(error)) from error
        matcher.compute_bitmask()  # the first mask costs the most, and copies keep what it has worked out
        if matcher.is_error():
            raise _unusable(grammar, matcher.get_error())
        return matcher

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


class Constraints:
    """One request's constraints. Only the grammar has state, and it moves only in `accept`."""

    def __init__(
        self, request: Request, end_ids: Collection[int], vocab_size: int, grammars: Grammars
    ) -> None:
        biases = dict(request.sampling.logit_bias)
        require_token_ids("logit_bias", list(biases), vocab_size)
        require_token_ids("banned_tokens", request.sampling.banned_tokens, vocab_size)
        require_token_ids("stop_token_ids", request.stop_token_ids, vocab_size)
        biases |= dict.fromkeys(request.sampling.banned_tokens, -np.inf)
        self._biased = np.array(list(biases), np.intp)
        self._biases = np.array(list(biases.values()), np.float32)
        self._min_tokens = request.min_tokens
        self._end_ids = np.array([token for token in end_ids if token < vocab_size], np.intp)
        self._grammar = request.grammar
        self._matcher = grammars.compile(request.grammar) if request.grammar else None

    def copy(self) -> Self:
        """The same for another choice."""
        other = copy.copy(self)
        other._matcher = self._matcher and self._matcher.deep_copy()
        return other

    def is_active(self, reply_tokens: int) -> bool:
        """Whether `apply` may change anything."""
        return bool(len(self._biased)) or reply_tokens < self._min_tokens or self._matcher is not None

    def apply(self, logits: Floats, reply_tokens: int) -> None:
        if len(self._biased):
            logits[self._biased] += self._biases
        if reply_tokens < self._min_tokens:
            logits[self._end_ids] = -np.inf
        if self._matcher is not None:
            allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(logits)]
            self._check()
            np.putmask(logits, allowed == 0, -np.inf)

    def accept(self, token: int) -> bool:
        """Moves the grammar past a token, and says whether it allows nothing more."""
        if self._matcher is None:
            return False
        self._matcher.consume_token(token)
        self._check()
        return self._matcher.is_stopped()

    def _check(self) -> None:
        assert self._matcher is not None and self._grammar is not None
        if self._matcher.is_error():
            raise _unusable(self._grammar, self._matcher.get_error())


def _unusable(grammar: Grammar, reason: str) -> RequestError:
    return RequestError(f"{grammar.param} cannot be enforced: {reason.strip()[:500]}", grammar.param)
