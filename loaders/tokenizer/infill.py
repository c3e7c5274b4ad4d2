"""Finds a vocabulary's tokens for filling in the middle, by their spellings."""

from dataclasses import dataclass

from halfbyte.loaders.tokenizer.tokenizer import Tokenizer

# Each model's prefix, suffix and middle.
MARKS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    ("<|fim_pre|>", "<|fim_suf|>", "<|fim_mid|>"),  # LFM2
    tuple(f"<\uff5cfim\u2581{part}\uff5c>" for part in ("begin", "hole", "end")),  # DeepSeek
    ("\u2581<PRE>", "\u2581<SUF>", "\u2581<MID>"),  # Code Llama
    ("<PRE>", "<SUF>", "<MID>"),
    ("[PREFIX]", "[SUFFIX]", "[MIDDLE]"),  # Codestral
)
REPOSITORY = ("<|repo_name|>", "<|fim_repo|>", "<fim-repo>", "<repo_name>", "<reponame>", "<REPO>")
FILE = ("<|file_sep|>", "<|file_separator|>", "<file_sep>", "<filename>")
ENDS = ("<|endoftext|>", "<|end_of_text|>", "<|fim_pad|>", "<fim_pad>", "<fim-pad>", "\u2581<EOT>", "<EOT>")


@dataclass(frozen=True, slots=True)
class InfillTokens:
    prefix: int
    suffix: int
    middle: int
    suffix_first: bool  # the suffix and then the prefix, which the reply follows directly
    repository: int | None
    file: int | None
    ends: frozenset[int]  # what a middle may end with, beside the model's usual end tokens


def infill_tokens(tokenizer: Tokenizer) -> InfillTokens | None:
    def found(spellings: tuple[str, ...]) -> list[int]:
        return [token for each in spellings if (token := tokenizer.backend.token_to_id(each)) is not None]

    for spellings in MARKS:
        if len(marks := found(spellings)) == 3:
            prefix, suffix, middle = marks
            repository, file = found(REPOSITORY), found(FILE)
            ends = frozenset([*found(ENDS), *marks, *repository, *file])
            firsts = next(iter(repository), None), next(iter(file), None)
            return InfillTokens(prefix, suffix, middle, spellings[0] == "[PREFIX]", *firsts, ends)
    return None
