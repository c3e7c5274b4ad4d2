"""A step's logits while they are on a GPU: what is cut from them there, and how that reaches the host.

Creating one only queues work on the GPU. It imports torch, which the rest of the engine does without.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from halfbyte.modules.engine.sampling.penalties import Floats
from halfbyte.modules.engine.sampling.sampler import GREEDY_BELOW, logit_scale
from halfbyte.modules.engine.sampling.shortlist import RowNeeds, Shortlist


class DeviceLogits:
    """With `predicts`, it also samples each row on the GPU, so that the next step can start at once.

    That is only a prediction, in other arithmetic and with no penalties. The host's own choice counts.
    """

    def __init__(self, logits: Tensor, needs: Sequence[RowNeeds], predicts: bool) -> None:
        self._needs = needs
        self._logits = logits.clone() if predicts else logits  # the next step overwrites them
        self.predicted: Tensor | None = None  # int64 [rows], on the GPU
        on_device: dict[str, Tensor] = {}
        if whole := [row for row, one in enumerate(needs) if one.whole]:
            on_device["whole"] = logits if len(whole) == len(needs) else logits[self._upload(np.array(whole))]
        if predicts or len(whole) < len(needs):
            on_device |= self._shortlists(predicts)
        self._fetched = {name: one.to("cpu", non_blocking=True, copy=True) for name, one in on_device.items()}
        self._done = torch.cuda.current_stream(logits.device).record_event() if logits.is_cuda else None

    def rows(self) -> list[Floats | Shortlist]:
        """Waits for the step, and for no later one."""
        if self._done is not None:
            self._done.synchronize()
        fetched = {name: one.numpy() for name, one in self._fetched.items()}
        whole = iter(fetched.get("whole", ()))

        def shortlist(row: int) -> Shortlist:
            logits = fetched["logits"][row]
            # A list of one is for greedy requests alone, to which later tokens that tie do not matter.
            floor = float(logits[-1]) if len(logits) > 1 else -np.inf
            total = float(fetched["totals"][row, 0]) if "totals" in fetched else np.nan
            return Shortlist(fetched["ids"][row], logits, floor, total, partial(self._whole_row, row))

        return [next(whole) if one.whole else shortlist(row) for row, one in enumerate(self._needs)]

    def predicted_tokens(self) -> list[int]:
        """`predicted`, once `rows` has returned."""
        return self._fetched["predicted"].tolist()

    def _shortlists(self, predicts: bool) -> dict[str, Tensor]:
        logits, needs = self._logits, self._needs
        size = min(max(one.size for one in needs), logits.shape[1])
        # Of equal logits, `max` gives the first, as numpy does. Both calls take NaN for the highest.
        top, ids = logits.max(1, keepdim=True) if size == 1 else logits.topk(size)
        found = {"logits": top, "ids": ids}
        sampled = [one.sampling for one in needs if one.sampling.temperature >= GREEDY_BELOW]
        if any(predicts or (one.top_p < 1 and not one.top_k) for one in sampled):
            scale, *settings = self._upload(np.array(list(map(_settings, needs)), np.float32)).split(1, dim=1)
            weights = (logits - top[:, :1]).mul_(scale).exp_()
            found["totals"] = weights.sum(1, keepdim=True)
            if predicts:
                self.predicted = _sample(weights, ids, found["totals"], *settings)
        elif predicts:
            self.predicted = ids[:, 0]
        return found if self.predicted is None else found | {"predicted": self.predicted}

    def _upload(self, values: np.ndarray) -> Tensor:
        host = torch.from_numpy(values)
        return host.pin_memory().to(self._logits.device, non_blocking=True) if self._logits.is_cuda else host

    def _whole_row(self, row: int) -> Floats:
        """Fetches a row on a stream of its own, so as not to wait behind the next step."""
        logits = self._logits
        with torch.cuda.stream(torch.cuda.Stream(logits.device)) if logits.is_cuda else nullcontext():
            return logits[row].to("cpu", copy=True).numpy()


def _settings(needs: RowNeeds) -> tuple[float, ...]:
    """The logits' scale, then `_sample`'s arguments."""
    sampling = needs.sampling
    if sampling.temperature < GREEDY_BELOW:
        return 1, 1, 1, 0, 0
    return logit_scale(sampling), sampling.top_k or np.inf, sampling.top_p, sampling.min_p, needs.uniform


def _sample(
    weights: Tensor, ids: Tensor, totals: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor, uniform: Tensor
) -> Tensor:
    """A token for each row of `weights`, whose heaviest are at `ids`. The settings are each [rows, 1]."""
    within_k = torch.arange(ids.shape[1], device=ids.device) < top_k
    heaviest = weights.gather(1, ids)
    sums = (heaviest * within_k).cumsum(1)
    mass = top_p * torch.where(within_k[:, -1:], totals, sums[:, -1:])
    # The last weight that is kept; if the shortlist does not reach it, the padding keeps them all.
    cut = functional.pad(heaviest, (0, 1)).gather(1, (sums < mass).sum(1, keepdim=True)).maximum(min_p)
    sums = (weights * (weights >= cut)).cumsum(1)
    tokens = torch.searchsorted(sums, uniform * sums[:, -1:], right=True)
    return tokens[:, 0].clamp_(max=weights.shape[1] - 1)  # even a row of NaN gives a token that exists
