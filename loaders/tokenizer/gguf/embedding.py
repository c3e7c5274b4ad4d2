"""The tokenizer of an embedder's or a reranker's GGUF. Unlike a prompt, its texts get tokens at both ends."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from halfbyte.loaders.tokenizer.gguf.fields import Fields
from halfbyte.loaders.tokenizer.gguf.load import gguf_tokenizer
from halfbyte.loaders.tokenizer.gguf.tokens import HIDDEN, WHOLE, TokenType
from halfbyte.loaders.tokenizer.tokenizer import Tokenizer
from halfbyte.loaders.tokenizer.vocabulary import SPACE

BERT_TOKENS = ("[CLS]", "[SEP]", "[UNK]", "[PAD]", "[MASK]")


def embedding_tokenizer(metadata: Mapping[str, Any], path: Path, rows: int | None = None) -> Tokenizer:
    fields = Fields(metadata, path)
    kind = fields.text("model")
    if kind in ("bert", "t5"):
        tokenizer = Tokenizer(
            _encoder_backend(fields, rows), named_tokens={}, adds_bos=False, eos_ids=(), chat_template=None
        )
    else:
        tokenizer = gguf_tokenizer(
            {key: metadata[key] for key in metadata if "add_eos" not in key}, path, rows
        )
    backend = tokenizer.backend
    # The keys that name an encoder's ends are often absent or wrong, but their spellings never vary.
    if kind == "bert":
        ends = {"FIRST": _id_of(fields, backend, "[CLS]"), "LAST": _id_of(fields, backend, "[SEP]")}
        single, pair = "FIRST $A LAST", "FIRST $A LAST $B:1 LAST:1"
    elif fields.under("general.").text("architecture") == "bert":
        ends = {"FIRST": _id_of(fields, backend, "<s>"), "LAST": _id_of(fields, backend, "</s>")}
        single, pair = "FIRST $A LAST", "FIRST $A LAST LAST $B LAST"
    else:
        last = fields.token_id("eos_token_id", tokenizer.vocab_size)
        if last is None or not fields.flag("add_eos_token", False):
            return tokenizer
        ends, single, pair = {"LAST": last}, "$A LAST", "$A $B LAST"
    backend.post_processor = processors.TemplateProcessing(single, pair, list(ends.items()))
    return tokenizer


def _id_of(fields: Fields, backend: tokenizers.Tokenizer, text: str) -> int:
    token_id: int | None = backend.token_to_id(text)
    if token_id is None:
        raise fields.fault(f"its vocabulary has no {text}")
    return token_id


def _encoder_backend(fields: Fields, rows: int | None) -> tokenizers.Tokenizer:
    texts = fields.strings("tokens")[:rows]
    types = fields.numbers("token_type", len(texts), TokenType.NORMAL)
    backend = (_word_pieces if fields.text("model") == "bert" else _unigram)(fields, texts, types)
    whole = ((backend.id_to_token(token_id), kind) for token_id, kind in enumerate(types) if kind in WHOLE)
    backend.add_tokens(
        [AddedToken(text, special=kind in HIDDEN, normalized=False) for text, kind in whole if text]
    )
    return backend


def _word_pieces(fields: Fields, texts: list[str], types: list[int]) -> tokenizers.Tokenizer:
    """A file marks the pieces that start a word, and WordPiece marks those that do not."""

    def spelling(text: str, kind: int) -> str:
        if kind in HIDDEN or text in BERT_TOKENS:
            return text
        return text[1:] if text.startswith(SPACE) else f"##{text}"

    ids = {text: token_id for token_id, text in enumerate(map(spelling, texts, types))}
    backend = tokenizers.Tokenizer(models.WordPiece(ids, unk_token="[UNK]"))
    _id_of(fields, backend, "[UNK]")
    lowercase = fields.flag("normalizer.lowercase", True)
    strip_accents = fields.flag("normalizer.strip_accents", lowercase)
    backend.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.decoder = decoders.WordPiece()
    return backend


def _unigram(fields: Fields, texts: list[str], types: list[int]) -> tokenizers.Tokenizer:
    if TokenType.UNKNOWN not in types:
        raise fields.fault("its vocabulary has no token for what is unknown")
    scored = list(zip(texts, map(float, fields.numbers("scores", len(texts), 0)), strict=True))
    backend = tokenizers.Tokenizer(models.Unigram(scored, types.index(TokenType.UNKNOWN)))
    if "precompiled_charsmap" in fields:
        try:
            table = bytes(byte & 0xFF for byte in fields.require("precompiled_charsmap"))
            backend.normalizer = normalizers.Precompiled(table)
        except Exception as error:  # tokenizers raises plain Exceptions
            raise fields.wrong("precompiled_charsmap", "SentencePiece's table of replacements") from error
    scheme = "always" if fields.flag("add_space_prefix", True) else "never"
    cuts = [pre_tokenizers.WhitespaceSplit()] if fields.flag("remove_extra_whitespaces", False) else []
    backend.pre_tokenizer = pre_tokenizers.Sequence([*cuts, pre_tokenizers.Metaspace(SPACE, scheme)])
    backend.decoder = decoders.Metaspace(SPACE, scheme)
    return backend
