"""Samples from a shortlist: a row's highest logits, which is all that a GPU need send for most requests.

The token is the very one that the whole row gives. Where the shortlist cannot prove that, there is no
answer, and the caller fetches the row.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from halfbyte.modules.engine.request import Sampling
from halfbyte.modules.engine.sampling import sampler
from halfbyte.modules.engine.sampling.penalties import Floats, Ids

LONGEST_SHORTLIST = 1024
SPARE_TOKENS = 64  # beyond those that a request keeps, for ties and for the ones that penalties push down
# A sum over the vocabulary in float32 is good to about 1e-6, in whatever order the GPU or numpy adds it.
TOTAL_ERROR = 3e-5


class RowNeeds(NamedTuple):
    """What a request needs of one row of logits."""

    size: int  # of its shortlist
    whole: bool  # a shortlist will not do
    sampling: Sampling
    uniform: float  # the random number that will choose its token


class Shortlist(NamedTuple):
    ids: Ids
    logits: Floats  # descending
    floor: float  # no other logit is higher
    total: float  # the sum of the whole row's weights, of which the highest is 1
    whole_row: Callable[[], Floats]


def shortlist_size(sampling: Sampling, adjusted: bool) -> int:
    """How many logits nearly always settle the choice. `adjusted`: some may yet be lowered."""
    if sampling.temperature < sampler.GREEDY_BELOW:
        return SPARE_TOKENS if adjusted else 1
    if sampling.top_k:
        return min(sampling.top_k + SPARE_TOKENS, LONGEST_SHORTLIST)
    return LONGEST_SHORTLIST if sampling.top_p < 1 or sampling.min_p else SPARE_TOKENS


def needs_whole_row(sampling: Sampling) -> bool:
    """Whether a token far down the row may be raised, or drawn."""
    raises = (
        sampling.repetition_penalty < 1
        or min(sampling.presence_penalty, sampling.frequency_penalty) < 0
        or any(bias > 0 for _, bias in sampling.logit_bias)
    )
    if raises or sampling.temperature < sampler.GREEDY_BELOW:
        return raises
    if sampling.top_k:
        return sampling.top_k >= LONGEST_SHORTLIST
    return sampling.top_p == 1 and not sampling.min_p


def sample_shortlist(
    shortlist: Shortlist,
    lowered: Floats | None,
    sampling: Sampling,
    position: int,
    seed: int,
    context: sampler.SamplerContext,
) -> int | None:
    """The token at `position`. `lowered` are the logits after bans and penalties, if any apply."""
    logits = shortlist.logits if lowered is None else lowered
    # Every token whose logit ends above the floor is among these.
    [known] = (logits > shortlist.floor).nonzero()
    if not len(known) or not np.isfinite(shortlist.logits).all():
        return None
    known = known[shortlist.ids[known].argsort()]
    ids, logits = shortlist.ids[known], logits[known]
    if sampling.temperature < sampler.GREEDY_BELOW:
        return int(ids[logits.argmax()])
    if sampling.top_k:
        kept = sampler.candidates(logits, sampling) if sampling.top_k <= len(ids) else None
    else:
        kept = _above_cut(shortlist, lowered, logits, sampling)
    if kept is None:
        return None
    kept = sampler.Candidates(ids if kept.ids is None else ids[kept.ids], kept.weights)
    return sampler.draw_token(kept, sampling, position, seed, context)


def _above_cut(
    shortlist: Shortlist, lowered: Floats | None, logits: Floats, sampling: Sampling
) -> sampler.Candidates | None:
    """What top-p, min-p and typical-p leave of `logits`, if that is the same for all that the rest may be."""
    highest = float(logits.max())
    weights = sampler.to_weights(logits, highest, sampling)
    cuts = [sampling.min_p] * 2
    if sampling.top_p < 1:
        descending = np.sort(weights)[::-1]
        masses = sampling.top_p * _total_bounds(shortlist, lowered, highest, sampling)
        lasts = descending.cumsum(dtype=np.float64).searchsorted(masses)
        cuts = [max(float(descending[last]) if last < len(weights) else 0, sampling.min_p) for last in lasts]
    fewest, most = ((weights >= cut).nonzero()[0] for cut in cuts)
    unseen = math.exp((shortlist.floor - highest) * sampler.logit_scale(sampling))
    if len(fewest) != len(most) or cuts[1] <= unseen * (1 + TOTAL_ERROR):
        return None
    return sampler.keep_typical(sampler.Candidates(most, weights[most]), sampling.typical_p)


def _total_bounds(
    shortlist: Shortlist, lowered: Floats | None, highest: float, sampling: Sampling
) -> np.ndarray:
    """The least and the most that the whole row's weights add up to, where `highest` weighs 1."""
    if lowered is None:
        return shortlist.total * np.array([1 - TOTAL_ERROR, 1 + TOTAL_ERROR])
    scale, top = sampler.logit_scale(sampling), float(shortlist.logits[0])
    with np.errstate(over="ignore"):
        before = np.exp((shortlist.logits.astype(np.float64) - top) * scale).sum()
        after = np.exp((lowered.astype(np.float64) - highest) * scale).sum()
        # The other tokens may have been lowered too, by any amount.
        others = (shortlist.total * (1 + TOTAL_ERROR) - before) * np.exp((top - highest) * scale)
    return np.array([after * (1 - TOTAL_ERROR), (after + others) * (1 + TOTAL_ERROR)])
