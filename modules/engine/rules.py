"""What all of a request's choices share, worked out once."""

from typing import TYPE_CHECKING

from halfbyte.modules.engine.prompt.tools import CALL_CLOSES, CALL_OPENS
from halfbyte.modules.engine.request import Chat, Request
from halfbyte.modules.engine.sampling.constraints import Constraints, Grammars
from halfbyte.modules.engine.sampling.sampler import SamplerContext

if TYPE_CHECKING:
    from halfbyte.loaders.tokenizer.tokenizer import Tokenizer


class Rules:
    """A request, with its strings and its grammar in the model's tokens. Nothing changes it."""

    def __init__(
        self, request: Request, tokenizer: "Tokenizer | None", vocab_size: int, grammars: Grammars
    ) -> None:
        self.request = request
        self.vocab_size = vocab_size
        self._tokenizer = tokenizer
        eos_ids = frozenset() if tokenizer is None else tokenizer.eos_ids
        self.end_ids = frozenset(request.stop_token_ids) | (frozenset() if request.ignore_eos else eos_ids)
        self.constraints = Constraints(request, eos_ids | self.end_ids, vocab_size, grammars)
        self.hidden_ids = self._hidden_ids()
        sampling = request.sampling
        breakers = sampling.dry_sequence_breakers if sampling.dry_multiplier else ()
        self._breakers = tuple(token for text in breakers for token in self._last_token(text))
        self._spared = (*self._last_token("\n"), *eos_ids) if sampling.xtc_probability else ()

    def sampler_context(self, prompt_tokens: int) -> SamplerContext:
        return SamplerContext(prompt_tokens, self._breakers, self._spared)

    def piece(self, token: int) -> bytes:
        return b"" if self._tokenizer is None else self._tokenizer.token_bytes(token)

    def opens_without_space(self, token: int) -> bool:
        """SentencePiece puts a space before a text's first word, and takes it off again when decoding."""
        return self._tokenizer is not None and not self._tokenizer.decode([token]).startswith(" ")

    def _last_token(self, text: str) -> list[int]:
        """It is encoded after a letter, so that it is spelled as in the middle of a text."""
        return self._tokenizer.encode(f"a{text}", add_bos=False)[-1:] if self._tokenizer and text else []

    def _hidden_ids(self) -> frozenset[int]:
        tokenizer, prompt = self._tokenizer, self.request.prompt
        if tokenizer is None or not self.request.skip_special_tokens:
            return frozenset()
        if isinstance(prompt, Chat) and prompt.tools:
            tags = (CALL_OPENS.encode(), CALL_CLOSES.encode())
            return frozenset(token for token in tokenizer.special_ids if self.piece(token) not in tags)
        return tokenizer.special_ids
