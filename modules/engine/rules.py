"""What all of a request's choices share, worked out once."""

from typing import TYPE_CHECKING

from halfbyte.modules.engine.prompt.prepare import Prompt
from halfbyte.modules.engine.reply.plan import Plan
from halfbyte.modules.engine.request import Request
from halfbyte.modules.engine.sampling.constraints import Constraints
from halfbyte.modules.engine.sampling.grammars import Grammars
from halfbyte.modules.engine.sampling.sampler import SamplerContext

if TYPE_CHECKING:
    from halfbyte.loaders.tokenizer.tokenizer import Tokenizer


class Rules:
    """A request, with its strings and its grammar in the model's tokens. Nothing changes it."""

    def __init__(
        self,
        request: Request,
        prompt: Prompt,
        tokenizer: "Tokenizer | None",
        vocab_size: int,
        grammars: Grammars,
    ) -> None:
        """`prompt` is its first; the others are of the same kind."""
        self.request = request
        self.vocab_size = vocab_size
        self._tokenizer = tokenizer
        eos_ids = frozenset() if tokenizer is None else tokenizer.eos_ids | prompt.end_ids
        self.end_ids = frozenset(request.stop_token_ids) | (frozenset() if request.ignore_eos else eos_ids)
        self.constraints = Constraints(request, eos_ids | self.end_ids, vocab_size)
        self.plan = Plan(request, prompt.form, tokenizer, grammars)
        self.stand_ins = prompt.form.alphabet.stand_ins if prompt.form else {}
        self.hidden_ids = tokenizer.special_ids if tokenizer and request.skip_special_tokens else frozenset()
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
