"""Calibration text that the model writes itself, so that none has to be found or downloaded."""

from itertools import cycle

import torch
from torch import Tensor

from halfbyte.kernels.backend import Backend, Limits
from halfbyte.kernels.batch import Batch, Span, pages_for
from halfbyte.kernels.errors import HalfbyteError
from halfbyte.kernels.host import GIB
from halfbyte.loaders.checkpoints.native import NativeCheckpoint
from halfbyte.loaders.errors import ChatTemplateError
from halfbyte.loaders.progress import Report
from halfbyte.loaders.sources.choice import WeightChoice
from halfbyte.loaders.tokenizer.tokenizer import Tokenizer
from halfbyte.modules.model.cache_size import cache_bytes
from halfbyte.modules.model.device_runner import DeviceRunner
from halfbyte.modules.model.graph import DecoderGraph
from halfbyte.modules.model.head import RoundedHead
from halfbyte.modules.model.memory import weight_memory
from halfbyte.modules.model.rounding.choice import choose_rounding
from halfbyte.modules.model.rounding.readers import RoundedModel
from halfbyte.modules.quantize.text.calibration import TEMPLATE_DAY
from halfbyte.modules.quantize.text.openings import OPENINGS

WRITER_BITS = 4  # rounded as at load: it fits wherever the result will, and writes well enough
MOST_STREAMS = 32
MOST_CACHE_BYTES = 2 * GIB
CHAT_EVERY = 4
PASSAGE_TOKENS = 170
STRAY_SHARE = 0.03
TASK = "Writing calibration text"


def write_windows(
    checkpoint: NativeCheckpoint,
    tokenizer: Tokenizer,
    backend: Backend,
    count: int,
    window: int,
    report: Report,
) -> Tensor:
    """int64 [count, window], sampled from the model."""
    runner = _writer(checkpoint, backend, window, count)
    generator = torch.Generator().manual_seed(0)
    vocabulary = min(tokenizer.vocab_size, checkpoint.spec.vocab_size)
    # Every draw is made first, so that the text does not depend on how many streams fit in memory.
    windows, given, is_chat = _outline(tokenizer, vocabulary, (count, window), generator)
    draws = torch.rand(count, window, generator=generator)
    controls = torch.tensor(
        [token for token in tokenizer.special_ids if token < vocabulary], dtype=torch.int64
    )

    pages, done = pages_for(window), 0
    report(TASK, done, count * (window - 1))
    for rows in torch.arange(count).split(runner.limits.max_rows):
        for position in range(1, window):
            spans = [
                Span([token], position - 1, range(stream * pages, (stream + 1) * pages), slot=stream)
                for stream, token in enumerate(windows[rows, position - 1].tolist())
            ]
            logits = runner.forward(Batch.of(spans))[:, :vocabulary]
            # A chat model would soon end a document, and start a conversation.
            logits[(~is_chat[rows]).nonzero(), controls] = -torch.inf
            sampled = _sample(logits, draws[rows, position])
            windows[rows, position] = torch.where(given[rows, position], windows[rows, position], sampled)
            done += len(rows)
            report(TASK, done, count * (window - 1))
    return windows


def _outline(
    tokenizer: Tokenizer, vocabulary: int, shape: tuple[int, int], generator: torch.Generator
) -> tuple[Tensor, Tensor, Tensor]:
    """The tokens that are given, a mask of them, and which windows are conversations.

    A chat opens with the user's turn. A document is a few passages, each from one of the openings, and stray
    tokens keep it from the few subjects and words that the model likes best.
    """
    count, window = shape
    # Vocabularies list common tokens first, so these follow Zipf's law, as a text's do.
    windows = (vocabulary ** torch.rand(shape, generator=generator)).long().clamp_(max=vocabulary - 1)
    given = torch.rand(shape, generator=generator) < STRAY_SHARE
    given &= ~torch.isin(windows, torch.tensor(list(tokenizer.special_ids), dtype=torch.int64))
    chat = _chat_opening(tokenizer)[: window // 2]
    is_chat = (torch.arange(count) % CHAT_EVERY == 1) & bool(chat)
    given[is_chat] = False
    openings = cycle(OPENINGS[index] for index in torch.randperm(len(OPENINGS), generator=generator))
    for index in range(count):
        for start in (
            [0] if is_chat[index] else range(0, max(1, window - PASSAGE_TOKENS // 2), PASSAGE_TOKENS)
        ):
            text = "" if is_chat[index] else "\n\n" * bool(start) + next(openings)
            opening = chat if is_chat[index] else tokenizer.encode(text, add_bos=not start)
            known = [token for token in opening if token < vocabulary][: window // 2]
            windows[index, start : start + len(known)] = torch.tensor(known, dtype=torch.int64)
            given[index, start : start + len(known)] = True
    return windows, given, is_chat


def _writer(checkpoint: NativeCheckpoint, backend: Backend, window: int, count: int) -> DeviceRunner:
    spec = checkpoint.spec
    rounding = choose_rounding(checkpoint, WeightChoice(bits=WRITER_BITS), ranks=1)
    assert rounding
    needed = weight_memory(checkpoint, rounding, round_head=True)
    pages = pages_for(window)
    spare, stream_bytes = backend.free_bytes() - needed, cache_bytes(spec.cache, Limits(1, window, pages))
    if spare < stream_bytes:
        raise HalfbyteError(
            f"{checkpoint.name} needs {(needed + stream_bytes) / GIB:.2f} GiB of free memory "
            "to write its own calibration text; give --calibration FILE, wikitext2 or c4"
        )
    streams = max(1, min(count, MOST_STREAMS, min(spare // 2, MOST_CACHE_BYTES) // stream_bytes))
    weights = RoundedHead(RoundedModel(checkpoint, checkpoint, rounding))
    limits = Limits(streams, window, streams * pages, slots=streams)
    return DeviceRunner(DecoderGraph(spec), weights, backend, limits)


def _chat_opening(tokenizer: Tokenizer) -> list[int]:
    """The tokens that come before a user's first words, after which the model writes both sides."""
    marker = "<the user's words>"
    try:
        prompt = tokenizer.render_chat(
            [{"role": "user", "content": marker}], strftime_now=TEMPLATE_DAY.strftime
        )
        opening, found, _ = prompt.partition(marker)
    except ChatTemplateError:  # not a chat model
        return []
    return tokenizer.encode(opening) if found else []


def _sample(logits: Tensor, draws: Tensor) -> Tensor:
    totals = logits.softmax(-1).cumsum_(-1)
    chosen = torch.searchsorted(totals, draws.to(totals.device)[:, None] * totals[:, -1:], right=True)
    return chosen[:, 0].clamp_(max=totals.shape[1] - 1).cpu()
