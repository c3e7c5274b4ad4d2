"""Chooses a token from one row of logits.

It is all numpy, and none of it BLAS: a torch or BLAS call may wake a thread pool that then competes
with the kernels' own. The choice is a pure function of the logits, the settings and the tokens so far.
"""

import hashlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from halfbyte.modules.engine.errors import GenerationError, RequestError
from halfbyte.modules.engine.request import Sampling
from halfbyte.modules.engine.sampling.penalties import Floats, Ids, penalize

GREEDY_BELOW = 1e-5  # a lower temperature would overflow float32 and could change nothing
DRAW_BLOCK = 256


class Candidates(NamedTuple):
    ids: Ids | None  # ascending; None is the whole vocabulary
    weights: Floats  # proportional to the probabilities

    def only(self, kept: Ids) -> "Candidates":
        return Candidates(kept if self.ids is None else self.ids[kept], self.weights[kept])


class SamplerContext(NamedTuple):
    """What some samplers need to know of the request and its tokenizer. It is fixed at submission."""

    prompt_tokens: int = 0
    dry_breakers: tuple[int, ...] = ()
    xtc_spared: tuple[int, ...] = ()  # XTC does nothing where it would remove one of these


NO_CONTEXT = SamplerContext()


def sample(
    logits: Floats, sampling: Sampling, tokens: Sequence[int], seed: int, context: SamplerContext = NO_CONTEXT
) -> int:
    """The token that follows `tokens`. It may overwrite `logits`."""
    penalize(logits, sampling, tokens, context.prompt_tokens, context.dry_breakers)
    if sampling.temperature < GREEDY_BELOW:
        return _best(logits)
    return draw_token(candidates(logits, sampling), sampling, len(tokens), seed, context)


def draw_token(
    kept: Candidates, sampling: Sampling, position: int, seed: int, context: SamplerContext
) -> int:
    """The token at `position`, from a result of `candidates`."""
    ids, weights = _survivors(kept, sampling, position, seed, context)
    index = _draw(weights, uniform_at(seed, position))
    return index if ids is None else int(ids[index])


def sampled_logprobs(
    logits: Floats, sampling: Sampling, tokens: Sequence[int], seed: int, context: SamplerContext = NO_CONTEXT
) -> Floats:
    """The distribution that `sample` draws from, given the same arguments."""
    logits, logprobs = logits.copy(), np.full_like(logits, -np.inf)
    penalize(logits, sampling, tokens, context.prompt_tokens, context.dry_breakers)
    if sampling.temperature < GREEDY_BELOW:
        logprobs[_best(logits)] = 0
        return logprobs
    ids, weights = _survivors(candidates(logits, sampling), sampling, len(tokens), seed, context)
    with np.errstate(divide="ignore"):
        logprobs[slice(None) if ids is None else ids] = np.log(weights / weights.sum())
    return logprobs


def candidates(logits: Floats, sampling: Sampling) -> Candidates:
    """What top-k, top-p, min-p and typical-p leave. Tokens that tie with the last one kept stay too."""
    highest = _finite(logits.max())
    ids = None
    if 0 < sampling.top_k < len(logits):
        ids = top_ids(logits, sampling.top_k)
        logits = logits[ids]
    kept = Candidates(ids, to_weights(logits, highest, sampling))
    if sampling.top_p < 1:
        kept = _nucleus(kept, sampling.top_p)
    if sampling.min_p:
        kept = kept.only((kept.weights >= sampling.min_p).nonzero()[0])  # the highest weight is 1
    return keep_typical(kept, sampling.typical_p)


def logit_scale(sampling: Sampling) -> float:
    """What the logits are multiplied by before any token is cut."""
    return 1.0 if sampling.temperature_last else 1 / sampling.temperature


def to_weights(logits: Floats, highest: float, sampling: Sampling) -> Floats:
    """Overwrites the logits with weights that are proportional to their probabilities, the highest 1."""
    logits -= highest
    if (scale := logit_scale(sampling)) != 1:
        logits *= scale
    return np.exp(logits, out=logits)


def top_ids(logits: Floats, count: int) -> Ids:
    """The ids of the `count` highest logits and of any that tie with them, ascending."""
    # The count-th highest of any subset is a lower bound, which few logits pass.
    subset = logits[::16] if len(logits) >= 64 * count else logits
    ids = (logits >= np.partition(subset, -count)[-count]).nonzero()[0]
    passed = logits[ids]
    return ids[passed >= np.partition(passed, -count)[-count]]


def log_softmax(logits: Floats) -> Floats:
    shifted = logits - _finite(logits.max())
    shifted -= math.log(np.exp(shifted).sum())
    return shifted


def _best(logits: Floats) -> int:
    best = int(logits.argmax())  # the first NaN, if there is one
    _finite(logits[best])
    return best


def _survivors(
    kept: Candidates, sampling: Sampling, position: int, seed: int, context: SamplerContext
) -> Candidates:
    # Positions are never negative, so this number is independent of every token's own.
    if sampling.xtc_probability and uniform_at(seed, -1 - position) < sampling.xtc_probability:
        kept = _exclude_top_choices(kept, sampling.xtc_threshold, context.xtc_spared)
    if sampling.temperature_last and sampling.temperature != 1:
        return Candidates(kept.ids, (kept.weights / kept.weights.max()) ** (1 / sampling.temperature))
    return kept


def _exclude_top_choices(kept: Candidates, threshold: float, spared: tuple[int, ...]) -> Candidates:
    """XTC: of the tokens whose probability reaches the threshold, only the least likely stays."""
    top = ((kept.weights >= threshold * kept.weights.sum()) & (kept.weights > 0)).nonzero()[0]
    if len(top) > 1:
        removed = np.delete(top, kept.weights[top].argmin())
        if not np.isin(removed if kept.ids is None else kept.ids[removed], spared).any():
            kept.weights[removed] = 0
    return kept


def keep_typical(kept: Candidates, mass: float) -> Candidates:
    """The tokens whose surprise is nearest to the entropy, until their probabilities add up to `mass`."""
    if mass == 1:
        return kept
    weights, total = kept.weights, float(kept.weights.sum())
    logs = np.log(np.maximum(weights, np.finfo(np.float32).tiny))
    distance = np.abs(logs - float((weights * logs).sum()) / total)
    for radius in (2, 4, 6, 10, math.inf):  # only those within the first that holds enough need sorting
        near = (distance <= radius).nonzero()[0]
        if weights[near].sum(dtype=np.float64) > mass * total:
            break
    order = near[distance[near].argsort()]
    last = min(int(weights[order].cumsum(dtype=np.float64).searchsorted(mass * total)), len(order) - 1)
    return kept.only(near[distance[near] <= distance[order[last]]])


def _nucleus(kept: Candidates, top_p: float) -> Candidates:
    """The fewest likeliest tokens whose probabilities add up to top_p."""
    total = float(kept.weights.sum())
    # The weights under this floor add up to less than the tail that is cut, so they need no sorting.
    floor = min((1 - top_p) * total / len(kept.weights), 1.0)  # the highest weight is 1
    kept = kept.only((kept.weights >= floor).nonzero()[0])
    descending = np.sort(kept.weights)[::-1]
    last = int(descending.cumsum(dtype=np.float64).searchsorted(top_p * total))
    return kept.only((kept.weights >= descending[min(last, len(descending) - 1)]).nonzero()[0])


def _draw(weights: Floats, uniform: float) -> int:
    """Inverts the running sum. That is slow over a vocabulary, so a long one is taken by blocks."""
    if len(weights) <= 8 * DRAW_BLOCK:
        return _invert(weights, uniform)[0]
    block, uniform = _invert(np.add.reduceat(weights, np.arange(0, len(weights), DRAW_BLOCK)), uniform)
    start = block * DRAW_BLOCK
    return start + _invert(weights[start : start + DRAW_BLOCK], uniform)[0]


def _invert(weights: Floats, uniform: float) -> tuple[int, float]:
    """The weight that `uniform` falls in, never a zero one, and how far into it."""
    sums = weights.cumsum(dtype=np.float64)
    total = float(sums[-1])
    target = min(uniform * total, math.nextafter(total, 0))
    index = int(sums.searchsorted(target, side="right"))
    return index, (target - (float(sums[index - 1]) if index else 0.0)) / float(weights[index])


def uniform_at(seed: int, position: int) -> float:
    """A random number in [0, 1). It has no state, so no batch, cache or wasted draw can change it."""
    digest = hashlib.blake2b(b"%d %d" % (seed, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


def _finite(logit: float) -> float:
    if logit == -math.inf:
        raise RequestError("The bans, no_repeat_ngram_size and grammar leave no token to choose; relax one")
    if not math.isfinite(logit):
        raise GenerationError(f"The model's output holds {logit}; its weights may be damaged")
    return logit
