"""The metadata of small vocabularies, and the tokenizers that it makes."""

import json
from functools import cache
from pathlib import Path

from gguf import TokenType
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from halfbyte.loaders.tokenizer.gguf import gguf_tokenizer

PATH = Path("tiny.gguf")
BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
CORPUS = ["the hello world, the other Hello", "café 123 1234 it's  here\n\n", '{"a": true}', "你好 🦙"] * 3
# Each piece scores less than the one before it. The runs of spaces tie, as they do in LLaMA's vocabulary.
PIECES = ["he", "▁t", "▁the", "ll", "▁he", "llo", "lo", "▁hello", "th", "ab", "bc", "aa", "▁a", "aaa"]
RUNS = ["▁" * length for length in (2, 4, 3, 6, 5)]


def keys(**values):
    return {f"tokenizer.ggml.{key}": value for key, value in values.items()}


def _types(tokens, control, user):
    types = dict.fromkeys(BYTES, TokenType.BYTE) | {"<unk>": TokenType.UNKNOWN}
    types |= dict.fromkeys(control, TokenType.CONTROL) | dict.fromkeys(user, TokenType.USER_DEFINED)
    return [int(types.get(token, TokenType.NORMAL)) for token in tokens]


def sentencepiece(control=(), user=(), normal=(), **changes):
    tokens = ["<unk>", "<s>", "</s>", *BYTES, *RUNS, *PIECES, *"▁abcehlot", *control, *user, *normal]
    scores = [-1e9 if token in RUNS else -float(index) for index, token in enumerate(tokens)]
    types = _types(tokens, ["<s>", "</s>", *control], user)
    return keys(model="llama", tokens=tokens, scores=scores, token_type=types) | keys(**changes)


@cache
def trained_bpe():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(CORPUS, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    return tokenizer


def bpe(control=(), user=(), normal=(), **changes):
    model = json.loads(trained_bpe().to_str())["model"]
    tokens = [*sorted(model["vocab"], key=model["vocab"].get), "<bos>", "<stop>", *control, *user, *normal]
    return keys(
        model="gpt2",
        pre="gpt-2",
        tokens=tokens,
        token_type=_types(tokens, ["<bos>", "<stop>", *control], user),
        merges=[" ".join(pair) for pair in model["merges"]],
        bos_token_id=tokens.index("<bos>"),
        eos_token_id=tokens.index("<stop>"),
    ) | keys(**changes)


def plain_bpe(control=(), user=(), normal=(), **changes):
    """Gemma 4's kind."""
    named = {"model": "gemma4", "merges": ["h e", "l l", "▁ he", "▁ ▁"], "bos_token_id": 1, "eos_token_id": 2}
    return sentencepiece(control, user, normal, **named | changes)


KINDS = [sentencepiece, bpe, plain_bpe]


def load(metadata, rows=None):
    return gguf_tokenizer(metadata, PATH, rows)


def spelled(tokenizer, ids):
    return [tokenizer.backend.id_to_token(token_id) for token_id in ids]
