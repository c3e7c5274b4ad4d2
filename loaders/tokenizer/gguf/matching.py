"""Finds the splitting rules that behave as a tokenizer does, by trying both on the same texts."""

import random
from collections.abc import Iterator

import tokenizers

from halfbyte.loaders.tokenizer.gguf.backend import splitter
from halfbyte.loaders.tokenizer.gguf.dialect import UNSTATED
from halfbyte.loaders.tokenizer.gguf.rules import RULES

# Something from each class of characters that a rule tells apart, and the runs that rules count.
FRAGMENTS = (
    *("the", "The", "HTTP", "camelCase", "x", "caf\u00e9", "e\u0301", "\u041c\u0438\u0440", "\ufb01"),
    *("\u4f60\u597d", "\u304b\u30ca", "\ud55c\uae00", "\u0915\u093f", "\u0645\u0646", "\U0001f999"),
    *("7", "42", "123", "1234567", "\u00bd", "\u0663", "'s", "'T", "'ll", "'Re", "'"),
    *(" ", " ", " ", "  ", " " * 9, "\t", "\n", "\n\n", "\r\n", "\u00a0", "\u200d"),
    *(".", ",", "...", "?!", "(", ")", "/", "_", "-", "+=", "$", "`", "|", '"', "\u3002", "\u20ac"),
)
PROBES = 400
FRAGMENTS_IN_PROBE = 10


def probes() -> list[str]:
    """Short texts, the same every time, in which each kind of character meets each other kind."""
    generator = random.Random(0)
    return ["".join(generator.choices(FRAGMENTS, k=FRAGMENTS_IN_PROBE)) for _ in range(PROBES)]


def rules_that_split_as(pre_tokenizer: tokenizers.pre_tokenizers.PreTokenizer) -> Iterator[str]:
    """The names of the byte-level rules that cut text as it does. The best-known name comes first."""
    expected = {text: pre_tokenizer.pre_tokenize_str(text) for text in probes()}
    tried = set()
    for name, rule in RULES.items():
        if rule.byte_level and rule not in tried and name not in UNSTATED:
            tried.add(rule)
            split = splitter(rule).pre_tokenize_str
            if all(split(text) == pieces for text, pieces in expected.items()):
                yield name
