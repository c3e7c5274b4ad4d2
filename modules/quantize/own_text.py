"""Calibration text that the model writes itself, so that none has to be found or downloaded."""

import torch
from torch import Tensor

from halfbyte.kernels.backend import Backend, Limits
from halfbyte.kernels.batch import Batch, Span, pages_for
from halfbyte.kernels.errors import HalfbyteError
from halfbyte.kernels.host import GIB
from halfbyte.loaders.checkpoints.checkpoint import Quantization
from halfbyte.loaders.checkpoints.native import NativeCheckpoint
from halfbyte.loaders.errors import ChatTemplateError
from halfbyte.loaders.progress import Report
from halfbyte.loaders.rtn import RoundedWeights, fitting_group_size
from halfbyte.loaders.tokenizer.tokenizer import Tokenizer
from halfbyte.modules.model.cache_size import cache_bytes
from halfbyte.modules.model.device_runner import DeviceRunner
from halfbyte.modules.model.graph import DecoderGraph
from halfbyte.modules.model.head import RoundedHead
from halfbyte.modules.model.memory import weight_memory

WRITER_BITS = 4  # rounded to nearest: it fits wherever the result will, and writes well enough
MOST_STREAMS = 32
MOST_CACHE_BYTES = 2 * GIB
CHAT_EVERY = 4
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
    windows = torch.randint(vocabulary, (count, window), generator=generator)
    draws = torch.rand(count, window, generator=generator)
    given = torch.zeros(count, window, dtype=torch.bool)

    # A document opens with a random token, which scatters the topics. A chat opens with the user's turn.
    bos, chat = tokenizer.encode(""), _chat_opening(tokenizer)[: window // 2]
    for index in range(count):
        opening = chat if chat and index % CHAT_EVERY == 1 else [*bos, int(windows[index, 0])]
        windows[index, : len(opening)] = torch.tensor(opening)
        given[index, : len(opening)] = True

    pages, done = pages_for(window), 0
    report(TASK, done, count * (window - 1))
    for rows in torch.arange(count).split(runner.limits.max_rows):
        for position in range(1, window):
            spans = [
                Span([token], position - 1, range(stream * pages, (stream + 1) * pages), slot=stream)
                for stream, token in enumerate(windows[rows, position - 1].tolist())
            ]
            sampled = _sample(runner.forward(Batch.of(spans))[:, :vocabulary], draws[rows, position])
            windows[rows, position] = torch.where(given[rows, position], windows[rows, position], sampled)
            done += len(rows)
            report(TASK, done, count * (window - 1))
    return windows


def _writer(checkpoint: NativeCheckpoint, backend: Backend, window: int, count: int) -> DeviceRunner:
    spec = checkpoint.spec
    group_size = fitting_group_size(linear.in_features for linear in checkpoint.block_linears())
    needed = weight_memory(checkpoint, Quantization("rtn", WRITER_BITS, group_size), round_head=True)
    pages = pages_for(window)
    spare, stream_bytes = backend.free_bytes() - needed, cache_bytes(spec.cache, Limits(1, window, pages))
    if spare < stream_bytes:
        raise HalfbyteError(
            f"{checkpoint.name} needs {(needed + stream_bytes) / GIB:.2f} GiB of free memory "
            "to write its own calibration text; give --calibration FILE, wikitext2 or c4"
        )
    streams = max(1, min(count, MOST_STREAMS, min(spare // 2, MOST_CACHE_BYTES) // stream_bytes))
    weights = RoundedHead(RoundedWeights(checkpoint, WRITER_BITS, group_size))
    limits = Limits(streams, window, streams * pages, slots=streams)
    return DeviceRunner(DecoderGraph(spec), weights, backend, limits)


def _chat_opening(tokenizer: Tokenizer) -> list[int]:
    """The tokens that come before a user's first words, after which the model writes both sides."""
    marker = "<the user's words>"
    try:
        opening, found, _ = tokenizer.render_chat([{"role": "user", "content": marker}]).partition(marker)
    except ChatTemplateError:  # not a chat model
        return []
    return tokenizer.encode(opening) if found else []


def _sample(logits: Tensor, draws: Tensor) -> Tensor:
    totals = logits.softmax(-1).cumsum_(-1)
    chosen = torch.searchsorted(totals, draws.to(totals.device)[:, None] * totals[:, -1:], right=True)
    return chosen[:, 0].clamp_(max=totals.shape[1] - 1).cpu()
