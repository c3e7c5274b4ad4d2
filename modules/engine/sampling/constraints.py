"""What a request does to every row of logits: biases, bans and a minimum length."""

from collections.abc import Collection

import numpy as np

from halfbyte.modules.engine.request import Request, require_token_ids
from halfbyte.modules.engine.sampling.penalties import Floats


class Constraints:
    def __init__(self, request: Request, end_ids: Collection[int], vocab_size: int) -> None:
        biases = dict(request.sampling.logit_bias)
        require_token_ids("logit_bias", list(biases), vocab_size)
        require_token_ids("banned_tokens", request.sampling.banned_tokens, vocab_size)
        require_token_ids("stop_token_ids", request.stop_token_ids, vocab_size)
        biases |= dict.fromkeys(request.sampling.banned_tokens, -np.inf)
        self._biased = np.array(list(biases), np.intp)
        self._biases = np.array(list(biases.values()), np.float32)
        self._min_tokens = request.min_tokens
        self._end_ids = np.array([token for token in end_ids if token < vocab_size], np.intp)

    def is_active(self, reply_tokens: int) -> bool:
        """Whether `apply` may change anything."""
        return bool(len(self._biased)) or reply_tokens < self._min_tokens

    def apply(self, logits: Floats, reply_tokens: int) -> None:
        if len(self._biased):
            logits[self._biased] += self._biases
        if reply_tokens < self._min_tokens:
            logits[self._end_ids] = -np.inf
