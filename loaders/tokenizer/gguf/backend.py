"""Builds the `tokenizers.Tokenizer` for a GGUF's tokens: SentencePiece from scores, or BPE from merges."""

import logging
import reprlib
from contextlib import suppress
from functools import partial

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from halfbyte.loaders.tokenizer.gguf.dialect import starts_with_space
from halfbyte.loaders.tokenizer.gguf.fields import Fields
from halfbyte.loaders.tokenizer.gguf.rules import Rule
from halfbyte.loaders.tokenizer.gguf.tokens import HIDDEN, WHOLE, Tokens
from halfbyte.loaders.tokenizer.vocabulary import SPACE

logger = logging.getLogger(__name__)

MAX_PIECE_LENGTH = 1024  # finding a piece's merges is quadratic in this; real ones have under 100 characters
PHI3_KEEPS_SPACE_AFTER = ("<unk>", "<s>", "<|endoftext|>")


def sentencepiece_backend(fields: Fields, tokens: Tokens) -> tokenizers.Tokenizer:
    unknown = tokens.named.get("unk_token")
    model = models.BPE(
        tokens.ids,
        _merges_from_scores(fields, tokens),
        unk_token=None if unknown is None else tokens.texts[unknown],
        byte_fallback=True,
    )
    backend = tokenizers.Tokenizer(model)
    prefixed = starts_with_space(fields)
    # A normalizer runs on each stretch between whole tokens, so each of them gets the space.
    prefix = [normalizers.Prepend(SPACE)] if prefixed else []
    backend.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", SPACE)])
    backend.decoder = _plain_decoder(prefixed)
    _add_whole_tokens(backend, fields, tokens)
    return backend


def bpe_backend(fields: Fields, tokens: Tokens, rule: Rule) -> tokenizers.Tokenizer:
    if fields.text("metaspace.prepend_scheme") not in ("", "never"):
        raise fields.unsupported("rule for a leading space", "metaspace.prepend_scheme")
    backend = tokenizers.Tokenizer(_listed_bpe(fields, tokens, rule))
    steps: list[normalizers.Normalizer] = (
        [normalizers.NFC()] if fields.flag("normalizer.nfc", rule.nfc) else []
    )
    if rule.byte_level:
        backend.decoder = decoders.ByteLevel()
    else:
        steps.append(normalizers.Replace(" ", SPACE))
        backend.decoder = _plain_decoder(prefixed=False)
    if steps:
        backend.normalizer = normalizers.Sequence(steps)
    backend.pre_tokenizer = splitter(rule)
    _add_whole_tokens(backend, fields, tokens)
    return backend


def splitter(rule: Rule) -> pre_tokenizers.PreTokenizer:
    cuts: list[pre_tokenizers.PreTokenizer] = [
        pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in rule.patterns
    ]
    if rule.byte_level:
        cuts.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False))
    return pre_tokenizers.Sequence(cuts)


def _plain_decoder(prefixed: bool) -> decoders.Decoder:
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if prefixed else steps)


def _merges_from_scores(fields: Fields, tokens: Tokens) -> list[tuple[str, str]]:
    """SentencePiece joins whichever neighbours make the best-scored piece, so every cut of one is a merge.

    Among equal scores it takes the leftmost pair, which ranks cannot say. Real ties are among runs of
    spaces, where ranking the longest first comes to the same. Some converters write one score for all
    tokens, and then the ids still have the order of the scores that were lost.
    """
    texts = tokens.texts
    scores = fields.numbers("scores", len(texts), 0)
    if (longest := max(map(len, texts))) > MAX_PIECE_LENGTH:
        raise fields.fault(f"a token has {longest} characters, and the limit is {MAX_PIECE_LENGTH}")
    blanks = [token_id for token_id, text in enumerate(texts) if not text.strip(SPACE)]
    ranked = [token_id for token_id, text in enumerate(texts) if text.strip(SPACE)]
    ranked += sorted(blanks, key=lambda token_id: -len(texts[token_id]))
    ranked.sort(key=scores.__getitem__, reverse=True)  # which keeps that order among equals
    ids = tokens.ids
    return [
        (left, right)
        for text in map(texts.__getitem__, ranked)
        for cut in range(len(text) - 1, 0, -1)
        if (right := text[cut:]) in ids and (left := text[:cut]) in ids
    ]


def _listed_bpe(fields: Fields, tokens: Tokens, rule: Rule) -> models.BPE:
    build = partial(
        models.BPE, tokens.ids, ignore_merges=rule.ignore_merges, byte_fallback=not rule.byte_level
    )
    listed = fields.strings("merges")
    # Checking each merge here would double the time, so tokenizers does it first. It raises plain Exceptions,
    # and panics on a merge that is longer than every token.
    if _most_bytes(listed) <= _most_bytes(tokens.texts) + len(" "):
        with suppress(Exception):
            return build([tuple(merge.split(" ")) for merge in listed])  # type: ignore[misc]
    return build(_usable_merges(fields, tokens, listed))


def _most_bytes(texts: list[str]) -> int:
    return max(map(len, map(str.encode, texts)), default=0)


def _usable_merges(fields: Fields, tokens: Tokens, listed: list[str]) -> list[tuple[str, str]]:
    """The merges of tokens that exist. Text can be spelled without a few, so only many are a fault."""
    ids, merges, strays = tokens.ids, [], []
    for merge in listed:
        cut = merge.find(" ", 1)  # a token may be a space
        left, right = merge[:cut], merge[cut + 1 :]
        if cut < 0 or not right:
            raise fields.fault(f"the merge {reprlib.repr(merge)} is not two tokens with a space between")
        if left in ids and right in ids and left + right in ids:
            merges.append((left, right))
        else:
            strays.append(merge)
    if strays:
        cause = (
            f"{len(strays)} of its {len(listed)} merges, such as {reprlib.repr(strays[0])}, "
            "need tokens that it lacks"
        )
        if len(strays) > len(listed) / 100:
            raise fields.fault(cause)
        logger.warning("%s: %s; they are left out", fields.path.name, cause)
    return merges


def _add_whole_tokens(backend: tokenizers.Tokenizer, fields: Fields, tokens: Tokens) -> None:
    """Has control and user-defined tokens matched in the raw text, before it is split.

    Stand-ins are special, so that no grammar takes one for the text that it is spelled with.
    """
    name = fields.under("general.").text("name").lower()
    eats_space = "phi-3" in name or "phi3" in name  # which a file has no key for
    backend.add_tokens(
        [
            AddedToken(
                tokens.texts[token_id],
                special=kind in HIDDEN or token_id in tokens.twins,
                rstrip=eats_space and tokens.texts[token_id] not in PHI3_KEEPS_SPACE_AFTER,
                normalized=False,
            )
            for token_id, kind in enumerate(tokens.types)
            if kind in WHOLE or token_id in tokens.twins
        ]
    )
