"""Builds a `tokenizers.Tokenizer` from whichever files a folder has."""

import logging
from collections.abc import Iterator
from pathlib import Path

import tokenizers
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors

from halfbyte.loaders.config import Config, read_file
from halfbyte.loaders.errors import LoadError

logger = logging.getLogger(__name__)

SPACE = "▁"  # how SentencePiece writes a space
TOKENIZER_FILES = (
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)
ENCODER_VOCABULARIES = ("vocab.txt", "sentencepiece.bpe.model")  # BERT's and XLM-R's


def has_vocabulary(folder: Path) -> bool:
    names = ("tokenizer.json", "tokenizer.model", "vocab.json", *ENCODER_VOCABULARIES)
    return any((folder / name).exists() for name in names)


def read_vocabulary(folder: Path, config: Config) -> tokenizers.Tokenizer:
    """The tokenizer that a folder's files describe. `config` is tokenizer_config.json."""
    readers = {
        "tokenizer.json": _from_json,
        "tokenizer.model": _from_sentencepiece,
        "vocab.json": _from_merges,
        **dict.fromkeys(ENCODER_VOCABULARIES, _from_class),
    }
    name = next((name for name in readers if (folder / name).exists()), None)
    if name is None:
        raise LoadError(
            f"{folder} has no tokenizer; add --tokenizer with the original model's name, folder or id, "
            "or copy its tokenizer.json, tokenizer.model, or vocab.json and merges.txt there"
        )
    try:
        tokenizer = readers[name](folder / name, config)
    except LoadError:
        raise
    except Exception as error:  # tokenizers raises plain Exceptions
        raise LoadError(f"{folder / name} is truncated or damaged ({error}); download it again") from error
    # Some files keep the settings of their last use, which would cut or pad every prompt.
    tokenizer.no_truncation()
    tokenizer.no_padding()
    for token_id, token in sorted(_added_tokens(folder, config), key=lambda entry: entry[0]):
        known = tokenizer.token_to_id(token.content)
        if known is None and token_id != tokenizer.get_vocab_size():
            logger.warning(
                "Ignoring the added token %r: its id %d is not the next free", token.content, token_id
            )
        elif known is None or name != "tokenizer.json":
            tokenizer.add_tokens([token])
    return tokenizer


def _added_tokens(folder: Path, config: Config) -> Iterator[tuple[int, AddedToken]]:
    listed = config.section("added_tokens_decoder")
    for key in filter(str.isdecimal, listed.values):
        entry = listed.section(key)
        flags = {flag: entry.flag(flag, False) for flag in ("lstrip", "rstrip", "single_word", "special")}
        yield int(key), AddedToken(entry.text("content"), normalized=False, **flags)
    if not listed.values:
        older = Config.read(folder / "added_tokens.json", optional=True)
        for content in older.values:
            yield older.count(content, minimum=0), AddedToken(content, normalized=False)


def _from_json(path: Path, config: Config) -> tokenizers.Tokenizer:
    return tokenizers.Tokenizer.from_str(read_file(path).decode("utf-8-sig"))


def _from_class(path: Path, config: Config) -> tokenizers.Tokenizer:
    """Only transformers' class knows how it splits words, and what goes at a text's ends."""
    from transformers import AutoTokenizer  # this import takes seconds

    return AutoTokenizer.from_pretrained(path.parent, trust_remote_code=False).backend_tokenizer


def _from_merges(path: Path, config: Config) -> tokenizers.Tokenizer:
    lines = read_file(path.with_name("merges.txt")).decode("utf-8-sig").splitlines()
    is_roberta = Config.read(path.with_name("config.json"), optional=True).get("model_type") == "roberta"
    if is_roberta or not config.text("tokenizer_class", "GPT2").startswith("GPT2"):
        return _from_class(path, config)
    pairs = (line.partition(" ") for line in lines if line and not line.startswith("#version"))
    tokenizer = tokenizers.Tokenizer(
        models.BPE(dict(Config.read(path).values), [(left, right) for left, _, right in pairs])
    )
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(
        add_prefix_space=config.flag("add_prefix_space", False)
    )
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _from_sentencepiece(path: Path, config: Config) -> tokenizers.Tokenizer:
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    proto = ModelProto.FromString(read_file(path))
    if not proto.HasField("normalizer_spec"):  # it follows the pieces, so a file that is cut short lacks it
        raise ValueError("it is not a whole SentencePiece model")
    trainer, rules, kind = proto.trainer_spec, proto.normalizer_spec, ModelProto.SentencePiece
    pieces = [piece.piece for piece in proto.pieces]
    model: models.Model
    if trainer.model_type == trainer.BPE:
        # Gemma's runs of spaces are user-defined, and raw text never spells them so: only merges find them.
        scores = {
            piece.piece: piece.score
            for piece in proto.pieces
            if piece.type == kind.NORMAL or (piece.type == kind.USER_DEFINED and not piece.piece.strip(SPACE))
        }
        # SentencePiece joins whichever neighbours make the best-scored piece, so every split is a merge.
        merges = [
            (piece[:cut], piece[cut:])
            for piece in sorted(scores, key=lambda piece: -scores[piece])
            for cut in range(1, len(piece))
            if piece[:cut] in scores and piece[cut:] in scores
        ]
        ids = {piece: index for index, piece in enumerate(pieces)}
        unknown = pieces[trainer.unk_id]
        model = models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=trainer.byte_fallback)
    else:
        scored = [(piece.piece, piece.score) for piece in proto.pieces]
        model = models.Unigram(scored, trainer.unk_id, trainer.byte_fallback)
    tokenizer = tokenizers.Tokenizer(model)

    steps: list[normalizers.Normalizer] = []
    if rules.precompiled_charsmap:
        steps.append(normalizers.Precompiled(rules.precompiled_charsmap))
    if rules.remove_extra_whitespaces:
        steps.append(normalizers.Replace(tokenizers.Regex(r"\A +| +\z| (?= )"), ""))
    prefixed = config.flag("add_prefix_space", rules.add_dummy_prefix)
    if prefixed and config.flag(
        "legacy", True
    ):  # a space after every special token too, not only at the start
        steps.append(normalizers.Prepend(SPACE))
    elif prefixed:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, prepend_scheme="first", split=False)
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])
    to_text = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*to_text, decoders.Strip(" ", left=int(prefixed))])

    for piece in proto.pieces:
        if piece.type in (kind.CONTROL, kind.UNKNOWN, kind.USER_DEFINED):
            special = piece.type != kind.USER_DEFINED
            tokenizer.add_tokens([AddedToken(piece.piece, normalized=False, special=special)])
    if trainer.bos_id >= 0:
        tokenizer.post_processor = processors.TemplateProcessing(
            single="BOS $A",
            special_tokens=[{"id": "BOS", "ids": [trainer.bos_id], "tokens": [pieces[trainer.bos_id]]}],
        )
    return tokenizer
