"""Stand-ins that are quick enough for property tests, and ways to run an engine to its end."""

import zlib
from collections import defaultdict
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import tokenizers

from halfbyte.kernels.batch import PAGE_TOKENS
from halfbyte.kernels.step_profile import CPU_STEPS
from halfbyte.kernels.transfer import Kept
from halfbyte.loaders.cache_shape import CacheShape
from halfbyte.modules.engine.events import Delta
from halfbyte.modules.engine.speculation.lookup import PromptLookup
from halfbyte.modules.engine.speculation.record import DraftRecord
from halfbyte.modules.engine.speculation.shares import Offer

EOS, END_OF_TURN, MARKER = 256, 257, 258
SPECIAL_PIECES = [b"<eos>", b"<end>", b"<marker>"]


class ByteTokenizer:
    """Ids under 256 are bytes. Three special tokens follow, and then `extra_pieces`."""

    bos_id = None
    eos_ids = frozenset({EOS, END_OF_TURN})
    special_ids = frozenset({EOS, END_OF_TURN, MARKER})
    chat_template = None

    def __init__(self, extra_pieces=()):
        self.backend, self.named_tokens = tokenizers.Tokenizer(tokenizers.models.BPE()), {}  # no added tokens
        self.pieces = [bytes([byte]) for byte in range(256)] + SPECIAL_PIECES + list(extra_pieces)

    def encode(self, text, add_bos=True):
        return list(text.encode())

    def decode(self, tokens, skip_special=False):
        return b"".join(map(self.token_bytes, tokens)).decode(errors="replace")

    def token_bytes(self, token):
        return self.pieces[token]

    def template_for(self, *, tools):
        return self.chat_template


class ArrayTransfer:
    """Each kind's items are the rows of an array."""

    layout = ""

    def __init__(self, arrays):
        self._arrays = arrays

    def size(self, kind):
        return self._arrays[kind][:1].nbytes if kind in self._arrays else 0

    def read(self, kind, index):
        return self._arrays[kind][index].tobytes()

    def write(self, kind, index, data):
        self._arrays[kind][index] = np.frombuffer(data, self._arrays[kind].dtype)


class PagedRunner:
    """Stores tokens where a model stores keys, so its logits are wrong whenever the paging is."""

    def __init__(self, *, max_rows=64, max_positions=256, pages=32, vocab_size=300):
        self.limits = SimpleNamespace(
            max_rows=max_rows,
            max_positions=max_positions,
            pages=pages,
            window_pages=None,
            slots=1,
            promised_pages=0,
            kv_bits=16,
            memories=(),
        )
        self.spec = SimpleNamespace(vocab_size=vocab_size, cache=CacheShape(full_bytes=4))
        self.profile = CPU_STEPS
        self.batches = []
        self._slots = np.full((pages, PAGE_TOKENS), -1, np.int32)

    def transfer(self):
        return ArrayTransfer({Kept.PAGE: self._slots})

    def logits(self, context):
        seed = zlib.crc32(np.array(context, np.int32).tobytes())
        return np.random.default_rng(seed).standard_normal(self.spec.vocab_size, np.float32)

    def forward(self, batch):
        assert len(batch.tokens) <= self.limits.max_rows
        assert batch.positions.max() < self.limits.max_positions
        self.batches.append(batch)
        tables = [batch.page_table[i] for i, (a, b) in enumerate(pairwise(batch.starts)) for _ in range(a, b)]
        for table, token, position in zip(tables, batch.tokens, batch.positions, strict=True):
            self._slots[table[position // PAGE_TOKENS], position % PAGE_TOKENS] = token
        contexts = [self._slots[tables[row]].ravel()[: batch.positions[row] + 1] for row in batch.output_rows]
        logits = np.array([self.logits(context) for context in contexts], np.float32)
        return SimpleNamespace(numpy=lambda force: logits.reshape(-1, self.spec.vocab_size))


class ScriptedRunner(PagedRunner):
    """Favours the tokens of `script`, one after another, and then EOS."""

    def __init__(self, script, **limits):
        super().__init__(**limits)
        self._script = iter(script)

    def logits(self, context):
        logits = np.zeros(self.spec.vocab_size, np.float32)
        logits[next(self._script, EOS)] = 100
        return logits


def without_lookup(patch):
    patch.setattr(PromptLookup, "offer", lambda self, most: Offer([], []))


def always_draft(patch):
    """Makes engines take every guess of their drafters, however poor or costly."""
    without_lookup(patch)
    patch.setattr(DraftRecord, "hit_rates", lambda self, count: [1e3] * count)


def drain(engine):
    """Each request's events, by id."""
    events = defaultdict(list)
    while engine.busy:
        for request_id, event in engine.step():
            events[request_id].append(event)
    return events


def run(engine, request):
    engine.submit(0, request)
    return drain(engine)[0]


def text_of(events):
    return "".join(event.text for event in events if isinstance(event, Delta))


def scores_of(events):
    return [token for event in events if isinstance(event, Delta) for token in event.tokens]
