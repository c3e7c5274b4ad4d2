"""A stand-in for a windowed or recurrent model, which holds its caller to every rule of `Span`."""

import zlib
from collections import Counter
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import torch

from halfbyte.kernels.batch import PAGE_TOKENS
from halfbyte.kernels.step_profile import CPU_STEPS
from halfbyte.kernels.transfer import Kept
from halfbyte.loaders.cache_shape import CacheShape
from halfbyte.modules.model.memory import Capacity, fit_limits
from tests.engine.fakes import ArrayTransfer

VOCABULARY = 259
MIB = 1 << 20
KINDS = {
    "windows": CacheShape(full_bytes=4, window_bytes=4, window=40),
    "windows alone": CacheShape(window_bytes=4, window=33),
    "recurrent": CacheShape(full_bytes=4, state_bytes=400),
    "recurrent alone": CacheShape(state_bytes=400),
    "both": CacheShape(full_bytes=4, window_bytes=4, window=64, state_bytes=400),
}


class StrictRunner:
    """A row's keys, state and logits are a hash of its token and of all that it is handed, and of no more.

    It mostly goes round the letters a to j, so that guesses are often right.
    """

    def __init__(self, cache, limits, profile=CPU_STEPS, sureness=4, weight_bytes=10**12):
        self.spec = SimpleNamespace(vocab_size=VOCABULARY, cache=cache)
        self.limits, self.profile, self.weight_bytes = limits, profile, weight_bytes
        self.batches = []
        self._sureness = sureness
        self._full = np.zeros(limits.pages * PAGE_TOKENS, np.uint32)
        self._windowed = np.zeros(limits.pages_of(cache.window) * PAGE_TOKENS, np.uint32)
        self._states = np.ones(limits.slots, np.uint32)

    @classmethod
    def fitted(cls, cache, context=2048, sequences=16, spare_bytes=2**40, max_rows=128, **options):
        capacity = Capacity(context, max_rows, sequences)
        return cls(
            cache, fit_limits(SimpleNamespace(cache=cache), capacity, CPU_STEPS, spare_bytes), **options
        )

    @property
    def rows(self):
        return sum(len(batch.tokens) for batch in self.batches)

    def transfer(self):
        cache = self.spec.cache
        pages = [(self._full, cache.full_bytes), (self._windowed, cache.window_bytes)]
        items = [array.reshape(-1, PAGE_TOKENS)[:, : PAGE_TOKENS * bool(has)] for array, has in pages]
        slots = self._states.reshape(-1, 1)[:, : bool(cache.state_bytes)]
        return ArrayTransfer(dict(zip(Kept, [*items, slots], strict=True)))

    def logits_alone(self, tokens, hashes):
        """The logits after `tokens`, with no pages and no slots. It extends the list of their hashes."""
        for token in tokens[len(hashes) :]:
            earlier = np.array(hashes, np.uint32)
            window = earlier[max(0, len(hashes) + 1 - self.spec.cache.window) :]
            hashes.append(self._hash(token, earlier, window, hashes[-1] if hashes else 0))
        return self._logits(tokens[-1], hashes[len(tokens) - 1])

    def forward(self, batch):
        assert len(batch.tokens) <= self.limits.max_rows
        assert batch.positions.max() < self.limits.max_positions
        self.batches.append(batch)
        tokens = (batch.tokens if batch.device_tokens is None else batch.device_tokens).tolist()
        cache, hashes = self.spec.cache, []
        spans = [
            (range(a, b), batch.positions[a], batch.positions[b - 1] + 1) for a, b in pairwise(batch.starts)
        ]
        full = self._places(batch.page_table, spans, self.limits.max_positions)
        windowed = self._places(batch.window_table, spans, cache.window) if cache.window_bytes else full
        if cache.state_bytes:
            self._check_slots(batch)
        for index, (rows, start, _) in enumerate(spans):
            state = int(self._states[batch.slots[index]]) if start else 0
            for position, row in enumerate(rows, start):
                seen = windowed[index][max(0, position + 1 - cache.window) : position]
                earlier = self._full[full[index][:position]]
                state = self._hash(tokens[row], earlier, self._windowed[seen], state)
                self._full[full[index][position]] = state
                if cache.window_bytes:
                    self._windowed[windowed[index][position]] = state
                if batch.saves[row] >= 0:
                    self._states[batch.saves[row]] = state
                hashes.append(state)
        logits = np.array([self._logits(tokens[row], hashes[row]) for row in batch.output_rows], np.float32)
        return torch.from_numpy(logits.reshape(-1, VOCABULARY))

    def _hash(self, token, earlier, window, state):
        cache = self.spec.cache
        parts = [(earlier, cache.full_bytes), (window, cache.window_bytes), ([state], cache.state_bytes)]
        read = np.concatenate([[token, len(earlier)], *(part for part, has in parts if has)])
        return zlib.crc32(read.astype(np.uint32).tobytes())

    def _logits(self, token, hash_):
        logits = np.random.default_rng(hash_).standard_normal(VOCABULARY, np.float32)
        logits[97 + (token - 96) % 10] += self._sureness
        return logits

    @staticmethod
    def _places(table, spans, window):
        """Where each span's positions lie. Kernels write all rows before any reads, so none may overlap."""
        places, readers, written = [], Counter(), set()
        for pages, (_, start, end) in zip(table, spans, strict=True):
            assert len(pages) * PAGE_TOKENS >= end and pages.min() >= 0
            places.append((pages[:, None] * PAGE_TOKENS + np.arange(PAGE_TOKENS)).ravel())
            readers.update(pages[max(0, start + 1 - window) // PAGE_TOKENS : (end - 1) // PAGE_TOKENS + 1])
            written.update(pages[start // PAGE_TOKENS : (end - 1) // PAGE_TOKENS + 1])
        assert all(readers[page] == 1 for page in written)
        return places

    def _check_slots(self, batch):
        written = batch.saves[batch.saves >= 0].tolist()
        assert len(set(written)) == len(written)
        assert all(0 <= slot < self.limits.slots for slot in [*written, *batch.slots])
        for slot, (_, end) in zip(batch.slots, pairwise(batch.starts), strict=True):
            assert slot not in written or batch.saves[end - 1] == slot
