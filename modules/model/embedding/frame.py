"""The tokens that a model wants around a text, or around a query and a document."""

from dataclasses import dataclass

from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.tokenizer.tokenizer import Tokenizer

QWEN_END = "<|endoftext|>"
QWEN_TASK = "Judge whether the Document meets the requirements based on the Query and the Instruct provided."
QWEN_SYSTEM = f'{QWEN_TASK} Note that the answer can only be "yes" or "no".'
QWEN_PARTS = (
    f"<|im_start|>system\n{QWEN_SYSTEM}<|im_end|>\n<|im_start|>user\n",
    "<Document>:",
    "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
)
QWEN_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


@dataclass(frozen=True, slots=True)
class Frame:
    """A model reads `before`, the query if it takes one, `between`, the text, and `after`."""

    before: tuple[int, ...] = ()
    between: tuple[int, ...] = ()
    after: tuple[int, ...] = ()
    typed: bool = False  # the text and `after` have token type 1
    query_format: str = "{query}"  # it may have an {instruction} too
    text_prefix: str = ""

    @property
    def tokens(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)


def text_frame(tokenizer: Tokenizer) -> Frame:
    """What the tokenizer's own post-processor adds."""
    encoding = tokenizer.backend.encode("a")
    first, last = _ends(encoding.sequence_ids, 0)
    return Frame(tuple(encoding.ids[:first]), (), tuple(encoding.ids[last:]))


def pair_frame(tokenizer: Tokenizer, has_types: bool) -> Frame:
    encoding = tokenizer.backend.encode("a", "a")
    (first, gap), (second, last) = (_ends(encoding.sequence_ids, sequence) for sequence in (0, 1))
    ids, typed = tuple(encoding.ids), has_types and encoding.type_ids[second] == 1
    return Frame(ids[:first], ids[gap:second], ids[last:], typed)


def qwen_text_frame(tokenizer: Tokenizer) -> Frame:
    """Qwen3-Embedding pools a last <|endoftext|>, which its first tokenizers and GGUFs do not add."""
    end = tokenizer.backend.token_to_id(QWEN_END)
    frame = text_frame(tokenizer)
    return frame if frame.after or end is None else Frame(frame.before, (), (end,))


def qwen_pair_frame(tokenizer: Tokenizer) -> Frame:
    """Its parts meet where the tokenizer splits words anyway, so they are the tokens of the whole prompt."""
    before, between, after = (tuple(tokenizer.encode(part, add_bos=False)) for part in QWEN_PARTS)
    return Frame(before, between, after, False, "<Instruct>: {instruction}\n<Query>: {query}\n", " ")


def _ends(sequence_ids: list[int | None], sequence: int) -> tuple[int, int]:
    places = [place for place, owner in enumerate(sequence_ids) if owner == sequence]
    if not places:
        raise LoadError("the tokenizer makes no token of the letter a; download it again")
    return places[0], places[-1] + 1
