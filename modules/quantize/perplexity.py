"""Perplexity as llama.cpp measures it: consecutive windows, of which the second halves are scored."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from halfbyte.kernels.batch import Batch, Span, pages_for
from halfbyte.kernels.errors import HalfbyteError
from halfbyte.loaders.tokenizer.tokenizer import Tokenizer
from halfbyte.modules.model.runner import Runner


@dataclass(frozen=True, slots=True)
class Perplexity:
    perplexity: float
    windows: int
    scored_tokens: int


@dataclass(frozen=True, slots=True)
class Comparison(Perplexity):
    against_perplexity: float
    perplexity_ratio: float
    kl_divergence: float  # KL(the other model || this one), in nats a token
    top_token_agreement: float  # the share of tokens for which both models' first choice is the same


def cut_windows(tokenizer: Tokenizer, text: str, window: int, most: int) -> list[list[int]]:
    """The text's first whole windows. Each starts with BOS if the model uses one."""
    tokens = tokenizer.encode(text)
    if len(tokens) < window:
        raise HalfbyteError(f"the text has {len(tokens)} tokens, too few for a --window of {window}")
    bos = tokens[:1] if tokenizer.adds_bos else []
    starts = range(0, len(tokens) - window + 1, window)[:most]
    return [bos + tokens[start + len(bos) : start + window] for start in starts]


def scored_log_probabilities(runner: Runner, tokens: list[int]) -> Iterator[tuple[Tensor, Tensor]]:
    """Step by step over a window's second half: log probabilities [rows, vocabulary] and the true tokens."""
    pages, last = range(pages_for(len(tokens))), len(tokens) - 1
    # Window pages are used in turn: there are enough for a step and the window before it.
    window_pages = [page % (runner.limits.window_pages or len(pages)) for page in pages]
    for start in range(0, last, runner.limits.max_rows):
        end = min(last, start + runner.limits.max_rows)
        outputs = max(0, end - max(start, len(tokens) // 2))
        logits = runner.forward(Batch.of([Span(tokens[start:end], start, pages, outputs, window_pages)]))
        if outputs:
            yield (
                logits.log_softmax(-1),
                torch.tensor(tokens[end - outputs + 1 : end + 1], device=logits.device),
            )


def measure_perplexity(runner: Runner, windows: Iterable[list[int]]) -> Perplexity:
    loss, scored_tokens, count = 0.0, 0, 0
    for tokens in windows:
        count += 1
        for log_probabilities, targets in scored_log_probabilities(runner, tokens):
            loss += _loss(log_probabilities, targets)
            scored_tokens += len(targets)
    return Perplexity(_perplexity(loss, scored_tokens), count, scored_tokens)


def compare_models(runner: Runner, against: Runner, windows: Iterable[list[int]]) -> Comparison:
    """Compares two models' predictions. They share a tokenizer and take steps of the same size."""
    loss, other_loss, divergence, agreed, scored_tokens, count = 0.0, 0.0, 0.0, 0, 0, 0
    width = min(runner.spec.vocab_size, against.spec.vocab_size)  # any more rows are padding
    for tokens in windows:
        count += 1
        steps = (scored_log_probabilities(model, tokens) for model in (runner, against))
        for (ours, targets), (theirs, _) in zip(*steps, strict=True):
            ours, theirs = ours[:, :width], theirs[:, :width].to(ours.device)
            loss += _loss(ours, targets)
            other_loss += _loss(theirs, targets)
            divergence += float((theirs - ours).mul_(theirs.exp()).sum())
            agreed += int((ours.argmax(-1) == theirs.argmax(-1)).sum())
            scored_tokens += len(targets)
    perplexity, other = _perplexity(loss, scored_tokens), _perplexity(other_loss, scored_tokens)
    means = (max(0.0, divergence) / scored_tokens, agreed / scored_tokens)
    return Comparison(perplexity, count, scored_tokens, other, perplexity / other, *means)


def _loss(log_probabilities: Tensor, targets: Tensor) -> float:
    return -float(log_probabilities.gather(1, targets[:, None]).sum())


def _perplexity(loss: float, tokens: int) -> float:
    if not loss / tokens < 700:  # NaN too
        raise HalfbyteError("the model's output is not finite; its weights are probably damaged")
    return math.exp(loss / tokens)
