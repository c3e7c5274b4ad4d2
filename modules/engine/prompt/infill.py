"""Lays out a prompt that asks for the text between two others."""

from typing import TYPE_CHECKING

from halfbyte.loaders.tokenizer.infill import InfillTokens
from halfbyte.modules.engine.prompt.dialect import literal_of
from halfbyte.modules.engine.request import Infill

if TYPE_CHECKING:
    from halfbyte.loaders.tokenizer.tokenizer import Tokenizer

SUFFIX_SHARE = 4  # of a context that is too small, the suffix is sure of one part in so many


def infill_prompt(
    infill: Infill, marks: InfillTokens, tokenizer: "Tokenizer", budget: int, add_bos: bool
) -> tuple[list[int], int]:
    """The tokens, and how many were left out to come within `budget`: other files first, then far text."""
    literal, line_end = literal_of(tokenizer), tokenizer.encode("\n", add_bos=False)

    def tokens(text: str) -> list[int]:
        """As in the middle of a text, with no space put before it."""
        ids = literal.encode(literal.hide(f"\n{text}"), add_bos=False)
        return (
            ids[len(line_end) :]
            if ids[: len(line_end)] == line_end
            else literal.encode(literal.hide(text), False)
        )

    def file(name: str, text: str) -> list[int]:
        return (
            tokens(f"{name}\n{text}\n\n") if marks.file is None else [marks.file, *tokens(f"{name}\n{text}")]
        )

    prefix, suffix, middle = tokens(infill.prefix), tokens(infill.suffix), tokens(infill.middle)
    start = tokenizer.with_bos([]) if add_bos else []
    room = max(0, budget - len(start) - len(middle) - 3)
    kept_suffix = suffix[: max(room // SUFFIX_SHARE, room - len(prefix))]
    kept_prefix = prefix[max(0, len(prefix) - (room - len(kept_suffix))) :]
    dropped = len(prefix) + len(suffix) - len(kept_prefix) - len(kept_suffix)

    opening = [] if marks.repository is None else [marks.repository, *tokens("project\n")]
    own_file = [] if marks.file is None else file("current", "")
    room -= len(kept_prefix) + len(kept_suffix) + len(opening) + len(own_file)
    files: list[list[int]] = []
    for other in (file(*each) for each in reversed(infill.files)):  # clients send the newest last
        room -= len(other)
        dropped += len(other) * (room < 0)
        files += [other] * (room >= 0)
    if files:
        start += [*opening, *(token for other in reversed(files) for token in other), *own_file]
    if marks.suffix_first:
        return [*start, marks.suffix, *kept_suffix, marks.prefix, *kept_prefix, *middle], dropped
    return [*start, marks.prefix, *kept_prefix, marks.suffix, *kept_suffix, marks.middle, *middle], dropped
