"""Writes a model's tokenizer, stop tokens and chat templates as a GGUF's `tokenizer.` keys."""

import json
import logging
import random
import reprlib
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import gguf
from tokenizers import decoders, models

from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.source import Source
from halfbyte.loaders.tokenizer.gguf import gguf_tokenizer
from halfbyte.loaders.tokenizer.gguf.backend import splitter
from halfbyte.loaders.tokenizer.gguf.matching import probes, rules_that_split_as
from halfbyte.loaders.tokenizer.gguf.rules import RULES
from halfbyte.loaders.tokenizer.gguf.tokens import NAMED, STOPS, TokenType
from halfbyte.loaders.tokenizer.tokenizer import BYTE_TOKEN, Tokenizer
from halfbyte.loaders.tokenizer.vocabulary import SPACE
from halfbyte.modules.convert.output import ConvertError

logger = logging.getLogger(__name__)

PREFIX = "tokenizer.ggml."
# llama.cpp finds Gemma 4's thoughts and calls in a reply's text, so these may not be hidden.
GEMMA4_SHOWN = frozenset(
    (
        "<|channel>",
        "<channel|>",
        "<|tool_call>",
        "<tool_call|>",
        "<|tool_response>",
        "<tool_response|>",
        '<|"|>',
    )
)
# Scores cannot order two merges that make the same token, so a rare text may be cut otherwise.
MOST_DIFFERING = 0.02


class _InexpressibleError(Exception):
    """Says what a GGUF has no way to state."""


@dataclass(frozen=True, slots=True)
class _Bpe:
    ids: dict[str, int]  # without the added tokens
    merges: list[tuple[str, str]]  # the first is applied first
    ignore_merges: bool


def add_vocabulary(writer: gguf.GGUFWriter, source: Source, rows: int) -> None:
    """Adds one token for each of the embedding's `rows`, and checks that they read back as the source's.

    Add `general.name` first: by it, readers know that Phi-3's control tokens take the spaces after them.
    """
    tokenizer = source.tokenizer()
    general = {key: each.value for key, each in writer.kv_data[0].items() if key.startswith("general.")}
    try:
        keys = _vocabulary_keys(tokenizer, rows, is_gemma4=writer.arch == "gemma4")
        keys["token_type"] = list(map(int, keys["token_type"]))
        keys |= _special_keys(tokenizer, source, rows)
        keys = {PREFIX + key: value for key, value in keys.items()}
        general["tokenizer.chat_template"] = "{{ messages }}"  # or the reader says that the model has none
        _compare(tokenizer, gguf_tokenizer(general | keys, source.tokenizer_folder, rows), source.name, rows)
    except (_InexpressibleError, LoadError) as error:
        raise ConvertError(
            f"a GGUF cannot hold the tokenizer of {source.name}: {error}; write another format"
        ) from error
    for key, value in keys.items():
        # llama.cpp insists on unsigned ids, and the package would make them signed.
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    templates = {"default": tokenizer.chat_template, **tokenizer.named_templates}
    writer.add_chat_template([{"name": name, "template": text} for name, text in templates.items() if text])


def _vocabulary_keys(tokenizer: Tokenizer, rows: int, *, is_gemma4: bool) -> dict[str, Any]:
    bpe = _read_bpe(tokenizer, rows)
    listed = [f"{left} {right}" for left, right in bpe.merges]
    texts, types = _tokens(tokenizer, bpe, rows)
    if '"ByteLevel"' in _described(tokenizer.backend.pre_tokenizer):
        rule = _rule_keys(tokenizer, bpe)
        return {"model": "gpt2", **rule, "tokens": texts, "token_type": types, "merges": listed}

    ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(bpe.merges)))}
    _mark_plain_tokens(tokenizer, texts, types, ranks)
    if is_gemma4:
        types = [
            TokenType.USER_DEFINED if text in GEMMA4_SHOWN else kind
            for text, kind in zip(texts, types, strict=True)
        ]
        return {"model": "gemma4", "tokens": texts, "token_type": types, "merges": listed}
    return {
        "model": "llama",
        "tokens": texts,
        "token_type": types,
        # SentencePiece joins the neighbours that make the best-scored token.
        "scores": [-float(ranks.get(text, len(listed))) for text in texts],
        "add_space_prefix": tokenizer.backend.encode("a", add_special_tokens=False).tokens[0][0] == SPACE,
    }


def _described(part: Any) -> str:
    """A normalizer or a pre-tokenizer as JSON."""
    return "null" if part is None else part.__getstate__().decode()


def _read_bpe(tokenizer: Tokenizer, rows: int) -> _Bpe:
    model = json.loads(tokenizer.backend.to_str())["model"]
    if model["type"] != "BPE":
        raise _InexpressibleError(f"it is {model['type']}, and only BPE is written")
    if (needed := max(model["vocab"].values(), default=0) + 1) > rows:
        raise _InexpressibleError(f"it has {needed} tokens, and the embedding only {rows} rows")
    # A space is spelled otherwise by the time that merges apply, and in the file it parts the pair.
    merges = [(left, right) for left, right in model["merges"] if " " not in left + right]
    if not merges:
        raise _InexpressibleError("it has no merges")
    return _Bpe(model["vocab"], merges, model["ignore_merges"])


def _tokens(tokenizer: Tokenizer, bpe: _Bpe, rows: int) -> tuple[list[str], list[TokenType]]:
    """Spellings and types, by id. Added tokens that have no row are left out."""
    known = {token_id: (text, TokenType.NORMAL) for text, token_id in bpe.ids.items()}
    for token_id, token in tokenizer.backend.get_added_tokens_decoder().items():
        known[token_id] = token.content, TokenType.CONTROL if token.special else TokenType.USER_DEFINED
    taken = {text for text, _ in known.values()}
    for token_id in set(range(rows)) - known.keys():
        padding = f"[PAD{token_id}]"
        while padding in taken:  # llama.cpp aborts on a repeated token
            padding = f"[{padding}]"
        known[token_id] = padding, TokenType.UNUSED
    return [known[each][0] for each in range(rows)], [known[each][1] for each in range(rows)]


def _mark_plain_tokens(
    tokenizer: Tokenizer, texts: list[str], types: list[TokenType], merged: Mapping[str, int]
) -> None:
    """Gives the types that only a vocabulary of plain text has."""
    for token_id, text in enumerate(texts):
        if BYTE_TOKEN.fullmatch(text):
            types[token_id] = TokenType.BYTE
        elif text == "<unk>" and text == tokenizer.named_tokens.get("unk_token"):
            types[token_id] = TokenType.UNKNOWN
        elif types[token_id] == TokenType.USER_DEFINED and SPACE in text and text in merged:
            types[token_id] = TokenType.NORMAL  # Gemma's runs of spaces, which would be shown as ▁
    if types.count(TokenType.BYTE) < 128:  # Gemma leaves out a few that are tokens of their own
        raise _InexpressibleError("it has no tokens for bytes, which llama.cpp needs for unknown characters")


def _rule_keys(tokenizer: Tokenizer, bpe: _Bpe) -> dict[str, Any]:
    backend = tokenizer.backend
    names = list(rules_that_split_as(backend.pre_tokenizer))
    if not names:
        raise _InexpressibleError(
            f"llama.cpp has no rule that splits text as {_described(backend.pre_tokenizer)[:400]} does"
        )
    if RULES[names[0]].ignore_merges != bpe.ignore_merges and not _merges_reach_every_word(bpe, names[0]):
        if not (alike := [name for name in names if RULES[name].ignore_merges == bpe.ignore_merges]):
            raise _InexpressibleError(f"it differs from llama.cpp's rule {names[0]} in ignore_merges")
        names = alike

    texts = probes()
    normalized = list(map(backend.normalizer.normalize_str, texts)) if backend.normalizer else texts
    composes = normalized != texts
    if composes and normalized != [unicodedata.normalize("NFC", text) for text in texts]:
        raise _InexpressibleError(f"llama.cpp has no normalizer like {_described(backend.normalizer)[:400]}")
    return {"pre": names[0]} | ({"normalizer.nfc": composes} if composes or RULES[names[0]].nfc else {})


def _merges_reach_every_word(bpe: _Bpe, rule: str) -> bool:
    """If so, `ignore_merges` changes nothing, and the name that most programs know will do."""
    model, split = models.BPE(bpe.ids, bpe.merges), splitter(RULES[rule]).pre_tokenize_str
    unreached = (text for text in bpe.ids if len(model.tokenize(text)) > 1)
    return not any(len(split(decoders.ByteLevel().decode([text]))) == 1 for text in unreached)


def _special_keys(tokenizer: Tokenizer, source: Source, rows: int) -> dict[str, Any]:
    backend = tokenizer.backend
    ids: dict[str, Any] = {
        NAMED[name][0]: backend.token_to_id(text) for name, text in tokenizer.named_tokens.items()
    }
    stops = sorted(each for each in tokenizer.eos_ids if 0 <= each < rows and backend.id_to_token(each))
    # Where a file names neither, llama.cpp takes token 11 for both.
    for key, others in (("eos", stops), ("bos", source.config.ids("bos_token_id"))):
        if key not in ids and others:
            ids[key] = others[0]
    ids = {key: token_id for key, token_id in ids.items() if 0 <= token_id < rows}
    if tokenizer.adds_bos and "bos" not in ids:
        raise _InexpressibleError(f"its BOS is token {tokenizer.bos_id}, and the embedding has {rows} rows")

    unknown = [each for each in stops if each != ids.get("eos") and backend.id_to_token(each) not in STOPS]
    ids |= dict(zip(("eot", "eom"), unknown, strict=False))
    keys: dict[str, Any] = {f"{key}_token_id": token_id for key, token_id in ids.items()}
    if spare := unknown[2:]:
        keys["eos_token_ids"] = stops  # Ollama's key, which halfbyte reads too
        spelled = ", ".join(repr(backend.id_to_token(each)) for each in spare[:10])
        logger.warning("llama.cpp has keys for three stop tokens, so it will not stop at %s", spelled)
    return keys | {"add_bos_token": tokenizer.adds_bos}


def _compare(original: Tokenizer, written: Tokenizer, name: str, rows: int) -> None:
    """Refuses keys that give other ids for ordinary text, and warns of a difference that is rarer."""

    def differing(texts: list[str]) -> list[str]:
        return [text for text in texts if original.encode(text, False) != written.encode(text, False)]

    added = original.backend.get_added_tokens_decoder()
    words = [each for each in range(min(original.vocab_size, rows)) if each not in added]
    generator = random.Random(0)
    texts = probes()
    texts += [original.decode(generator.choices(words, k=8)) for _ in texts]
    wrong = differing([f"A{text}" for text in texts])
    if len(wrong) > MOST_DIFFERING * len(texts):
        raise _InexpressibleError(
            f"llama.cpp would give other tokens for texts such as {min(wrong, key=len)!r}"
        )
    edges = [f"a {text} b{text}c" for text in (original.decode([each]) for each in added if each < rows)]
    if wrong := differing([" a", *edges]) + wrong:
        logger.warning(
            "A GGUF cannot state all of the tokenizer of %s: some texts, such as %s, will get other tokens",
            name,
            reprlib.repr(wrong[0]),
        )
