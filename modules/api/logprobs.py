"""Tokens and their log probabilities, in forms that JSON can carry."""

from collections.abc import Sequence

from halfbyte.modules.api.errors import Json
from halfbyte.modules.engine.events import ScoredToken

LOWEST_LOGPROB = -9999.0  # JSON has no infinity


def logprobs_by_token(tokens: Sequence[ScoredToken]) -> Json:
    """Of two tokens that have the same text, the first stands."""
    logprobs: Json = {}
    for token in tokens:
        logprobs.setdefault(token_text(token), finite_logprob(token))
    return logprobs


def finite_logprob(token: ScoredToken) -> float | None:
    return None if token.logprob is None else max(token.logprob, LOWEST_LOGPROB)


def token_text(token: ScoredToken) -> str:
    """A token that is only part of a character is spelled by its bytes, as OpenAI does."""
    try:
        return token.piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.piece)
