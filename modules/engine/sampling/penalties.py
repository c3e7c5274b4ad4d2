"""Lowers the logits of tokens that would repeat the text so far."""

from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from halfbyte.modules.engine.request import Sampling

Floats = NDArray[np.float32]
Ids = NDArray[np.intp]

DRY_LONGEST_MATCH = 50
HASH_BASE = 0x9E3779B97F4A7C15
LARGEST_PENALTY = 1e30  # within float32, even after the lowest temperature


def has_penalties(sampling: Sampling) -> bool:
    """Whether `penalize` may change anything."""
    counts = sampling.presence_penalty or sampling.frequency_penalty
    repeats = sampling.no_repeat_ngram_size or sampling.dry_multiplier
    return bool(sampling.repetition_penalty != 1 or counts or repeats)


def penalize(
    logits: Floats,
    sampling: Sampling,
    tokens: Sequence[int],
    prompt_tokens: int = 0,
    dry_breakers: Collection[int] = (),
) -> None:
    start = _start(tokens, sampling.repetition_penalty_range)
    penalty = sampling.repetition_penalty
    if penalty != 1:
        seen = np.array(tokens[start:], np.intp)
        scores = logits[seen]
        logits[seen] = np.where(scores < 0, scores * penalty, scores / penalty)
    if sampling.presence_penalty or sampling.frequency_penalty:
        seen, counts = np.unique(np.array(tokens[max(start, prompt_tokens) :], np.intp), return_counts=True)
        logits[seen] -= sampling.presence_penalty + sampling.frequency_penalty * counts
    if sampling.no_repeat_ngram_size:
        logits[_ngram_endings(np.array(tokens, np.intp), sampling.no_repeat_ngram_size)] = -np.inf
    if sampling.dry_multiplier:
        recent = np.array(tokens[_start(tokens, sampling.dry_penalty_last_n) :], np.intp)
        _dry(logits, sampling, recent, np.isin(recent, list(dry_breakers)))


def _start(tokens: Sequence[int], last: int) -> int:
    return max(0, len(tokens) - last) if last else 0


def _ngram_endings(tokens: Ids, size: int) -> Ids:
    """The tokens that would complete an n-gram for the second time.

    It compares rolling 64-bit hashes, since comparing tokens would take a pass for each of an n-gram's.
    """
    if len(tokens) < size:
        return tokens[:0]
    powers = np.full(len(tokens), HASH_BASE, np.uint64).cumprod()
    sums = np.pad((tokens.astype(np.uint64) * powers).cumsum(), (1, 0))
    starts = len(tokens) - size + 1  # of the runs of size - 1 tokens that a token follows
    runs = sums[size - 1 :] - sums[: starts + 1]
    return tokens[size - 1 :][runs[:-1] * powers[:starts][::-1] == runs[-1]]


def _dry(logits: Floats, sampling: Sampling, tokens: Ids, is_breaker: NDArray[np.bool_]) -> None:
    """A token that once followed the text's last n tokens loses multiplier * base ** (n - allowed length)."""
    positions = (~is_breaker).nonzero()[0]
    matched = np.zeros(len(tokens), np.intp)  # how many tokens before each position equal the last ones
    for back in range(1, min(DRY_LONGEST_MATCH + 1, len(tokens))):
        if is_breaker[-back] or not len(positions):
            break
        positions = positions[positions >= back]
        positions = positions[tokens[positions - back] == tokens[-back]]
        matched[positions] = back
    positions = (matched >= max(1, sampling.dry_allowed_length)).nonzero()[0]
    followers, which = np.unique(tokens[positions], return_inverse=True)
    longest = np.zeros(len(followers))
    np.maximum.at(longest, which, matched[positions])
    penalties = sampling.dry_multiplier * sampling.dry_base ** (longest - sampling.dry_allowed_length)
    logits[followers] -= np.minimum(penalties, LARGEST_PENALTY)
