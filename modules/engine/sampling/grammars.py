"""Compiles grammars, and follows a reply through one."""

import json
import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from halfbyte.loaders.tokenizer.literal import any_of
from halfbyte.modules.engine.errors import RequestError
from halfbyte.modules.engine.request import Grammar

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

    from halfbyte.loaders.tokenizer.tokenizer import Tokenizer

REMEMBERED_GRAMMARS = 16  # clients send one schema again and again
QUOTED = re.compile(r'"(?:[^"\\\n]|\\.)*+"?')
SPECIAL_MARK = b"\xff"  # llguidance takes what starts so for a special token; UTF-8 never does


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


class _Pieces:
    """A vocabulary as llguidance's wrapper wants it: each token's bytes, and then a token for each byte."""

    bos_token_id = None

    def __init__(self, tokenizer: "Tokenizer", size: int, ends: Sequence[int]) -> None:
        pieces = map(tokenizer.token_bytes, range(size))
        self.tokens = [b"" if each.startswith(SPECIAL_MARK) else each for each in pieces]
        self.tokens += [bytes([byte]) for byte in range(SPECIAL_MARK[0])]
        self.special_token_ids = sorted(tokenizer.special_ids.union(ends))
        self.eos_token_id = ends[0] if ends else None
        self._size = size

    def __call__(self, data: bytes) -> list[int]:
        return [self._size + byte for byte in data]


class Grammars:
    """Compiles grammars for one model, from any thread. Indexing its vocabulary waits for the first one."""

    def __init__(self, tokenizer: "Tokenizer | None", vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._indexed: dict[bool, LLTokenizer] = {}
        self._indexing = threading.Lock()
        self._compiled = lru_cache(REMEMBERED_GRAMMARS)(self._compile)

    def compile(self, grammar: Grammar, *, by_text: bool = False) -> Matcher:
        """A matcher at the grammar's start, of the caller's own.

        llguidance reads only some kinds of tokenizer, and takes added tokens such as `<table>` for special.
        `by_text` has neither fault, but lets the model cut a fixed text into any tokens.
        """
        if isinstance(compiled := self._compiled(grammar, by_text), str):
            raise _unusable(grammar, compiled)
        return compiled.copy()

    def is_special(self, token: int) -> bool:
        """Whether a grammar that is not `by_text` matches the token only by its id."""
        try:
            return self._vocabulary(by_text=False).is_special_token(token)
        except ValueError:  # compiling reports it
            return False

    def spell(self, text: str) -> list[int]:
        """For a matcher that is `by_text`."""
        return self._vocabulary(by_text=True).tokenize_str(text)

    def _compile(self, grammar: Grammar, by_text: bool) -> Matcher | str:
        """Or why it cannot be done, which is as worth remembering."""
        import llguidance  # the engine runs without it until a request has a grammar

        from halfbyte.modules.engine.sampling.grammar_trial import tried

        try:
            text, left_out = tried(grammar.kind, grammar.text)
            if by_text := by_text or self._spells_a_token(grammar):
                text = _without_forcing(text)
            limits = llguidance.LLParserLimits(verbose_errors=False)
            matcher = llguidance.LLMatcher(self._vocabulary(by_text), text, log_level=0, limits=limits)
        except ValueError as error:
            return str(error)
        matcher.compute_bitmask()  # the first mask costs the most, and copies keep what it has worked out
        if matcher.is_error():
            return matcher.get_error()
        warning = f"In {grammar.param}, all is enforced but {', '.join(left_out)[:500]}"
        return Matcher(grammar, matcher, (warning,) if left_out else ())

    def _spells_a_token(self, grammar: Grammar) -> bool:
        """Such as `"<think>"`. llguidance would force that token, and then refuse it as no text."""
        if self._tokenizer is None or grammar.kind == "calls":
            return False
        added = self._tokenizer.backend.get_added_tokens_decoder().values()
        spellings = [each.content for each in added if each.special or each.content.startswith("<")]
        spelling = re.compile(any_of({*spellings, *(json.dumps(each)[1:-1] for each in spellings)}))
        names_one = grammar.kind == "grammar" and spelling.search(QUOTED.sub("", grammar.text))  # as Lark can
        return not names_one and spelling.search(grammar.text) is not None

    def _vocabulary(self, by_text: bool) -> "LLTokenizer":
        from llguidance import LLTokenizer, TokenizerWrapper

        tokenizer = self._tokenizer
        if tokenizer is None:
            raise ValueError("this engine has no tokenizer")
        with self._indexing:
            if by_text not in self._indexed:
                size = max(self._vocab_size, tokenizer.vocab_size)
                ends = sorted(token for token in tokenizer.eos_ids if token < size)
                source = (
                    TokenizerWrapper(_Pieces(tokenizer, size, ends))
                    if by_text
                    else tokenizer.backend.to_str()
                )
                self._indexed[by_text] = LLTokenizer(source, size, ends or None)
            return self._indexed[by_text]


def _without_forcing(compiled: str) -> str:
    """Of Lark, or of llguidance's own JSON. It then never asks how a text is tokenized."""
    own = json.loads(compiled)["grammars"][0] if compiled.startswith("{") else {"lark_grammar": compiled}
    lark = own.get("lark_grammar") or f"start: %json {json.dumps(own['json_schema'])}"
    return f'%llguidance {{"no_forcing": true}}\n{lark}'


def _unusable(grammar: Grammar, reason: str) -> RequestError:
    reason = "it has too many rules" if "symbols.len() <" in reason else reason
    return RequestError(f"{grammar.param} cannot be enforced: {reason.strip()[:500]}", grammar.param)
