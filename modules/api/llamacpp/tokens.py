"""Texts and token ids, turned into each other by a model's worker."""

from collections.abc import Mapping, Sequence

from halfbyte.modules.api.errors import Json
from halfbyte.modules.api.llamacpp.bodies import Encoded, Text
from halfbyte.modules.engine.process.client import EngineClient
from halfbyte.modules.engine.request import require_unicode


async def encode(
    engine: EngineClient, texts: Sequence[Text], param: str, parse_special: bool = True
) -> Encoded:
    distinct = list(dict.fromkeys(texts))
    whole = "".join(text for text, _ in distinct)
    require_unicode(whole, param)
    tokens = await engine.call("tokenize_many", len(whole) + 8 * len(distinct), distinct, parse_special)
    return dict(zip(distinct, tokens, strict=True))


async def pieces_of(engine: EngineClient, tokens: Sequence[int]) -> Mapping[int, bytes]:
    return await engine.call("pieces", len(tokens), tokens)


def text_of(tokens: Sequence[int], pieces: Mapping[int, bytes]) -> str:
    """As in llama.cpp, special tokens are spelled out, and SentencePiece's first space stays."""
    return b"".join(pieces[token] for token in tokens).decode(errors="replace")


def with_piece(token: int, piece: bytes) -> Json:
    """A piece that is only part of a character is a list of bytes."""
    try:
        return {"id": token, "piece": piece.decode()}
    except UnicodeDecodeError:
        return {"id": token, "piece": list(piece)}
