"""The Runner for an architecture with no family: transformers' forward pass, with our linears in it."""

import copy
import logging
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from halfbyte.kernels.adapter import Adapter
from halfbyte.kernels.backend import Backend, Limits
from halfbyte.kernels.batch import Batch, Span
from halfbyte.kernels.errors import HalfbyteError
from halfbyte.kernels.ops import Buffer, Linear, Projection
from halfbyte.kernels.step_profile import CPU_STEPS
from halfbyte.loaders.checkpoints.checkpoint import Quantization
from halfbyte.loaders.checkpoints.transformers_path.cache import PagedCache
from halfbyte.loaders.checkpoints.transformers_path.checkpoint import TransformersCheckpoint
from halfbyte.loaders.checkpoints.transformers_path.dry_run import look_up_in
from halfbyte.loaders.formats.floats import require_finite, to_16_bits
from halfbyte.loaders.tensors import TensorStore
from halfbyte.modules.model.head import round_head
from halfbyte.modules.model.rounding.readers import round_linear

logger = logging.getLogger(__name__)

# Each linear is a program with buffers of its own. For a whole step's rows they would outweigh the weights.
LINEAR_ROWS = 32


class KernelLinear(nn.Module):
    def __init__(self, part: Projection, backend: Backend, mean: Tensor | None = None) -> None:
        """`mean`, [1, inputs], was subtracted from each of the weight's rows."""
        super().__init__()
        self.out_features, self.in_features = part.weight.shape
        x, out = Buffer("x", self.in_features), Buffer("out", self.out_features)
        self.program = backend.compile([Linear(x, out, (part,))], Limits(LINEAR_ROWS, LINEAR_ROWS, 1))
        self._x, self._out = self.program.buffer(x), self.program.buffer(out)
        self.weight = torch.empty(0, device=self._x.device)  # some models ask it for its type and device
        self.adapter: Adapter | None = None  # of the sequence whose turn it is
        self._site = part.site
        self._mean = None if mean is None else mean.to(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.in_features)
        result = rows.new_empty(len(rows), self.out_features)
        adapter = self.adapter if self.adapter and self._site in self.adapter.updates else None
        for start in range(0, len(rows), LINEAR_ROWS):
            count = min(LINEAR_ROWS, len(rows) - start)
            self._x[:count] = rows[start : start + count]
            self.program.run(Batch.of_rows(count, adapter))
            result[start : start + count] = self._out[:count]
        if self._mean is not None:
            result += rows @ self._mean.T
        return result.view(*x.shape[:-1], self.out_features)


class TransformersRunner:
    """A transformers model as a Runner. It runs a batch's sequences in turn.

    transformers gives a recurrent state only after a pass's last token, so each state to save ends a pass.
    """

    def __init__(
        self,
        checkpoint: TransformersCheckpoint,
        backend: Backend,
        limits: Limits,
        rounding: Quantization | None,
        rounds_head: bool,
    ) -> None:
        self.limits = limits
        self.spec = checkpoint.spec
        self._is_recurrent = self.spec.cache.state_bytes > 0
        # Each guessed token would be a pass of its own, so at this cost none is ever guessed.
        self.profile = replace(CPU_STEPS, row_cost=1.0) if self._is_recurrent else CPU_STEPS
        self.kernels = backend.description
        config = _config_for(checkpoint, limits.max_positions)
        self._model = checkpoint.meta_model(config)
        self._linears = _swap_linears(self._model, checkpoint, backend, rounding, rounds_head)
        self._device = self._linears[0].weight.device
        _load_plain_tensors(self._model, checkpoint, self._device)
        dtype = torch.float32 if backend.name == "reference" else torch.float16
        self._blank = PagedCache(config, limits.pages, dtype)
        self._slots: dict[int, PagedCache] = {}
        self._no_logits = torch.empty(0, checkpoint.spec.vocab_size, device=self._device)
        try:
            self._resumes_in_chunks = checkpoint.dry_run.resumes_in_chunks()
            self._try_out()
        except HalfbyteError:
            raise
        except Exception as error:
            raise checkpoint.run_failure(error) from error
        self._report(checkpoint, rounding)

    @property
    def weight_bytes(self) -> int:
        return sum(linear.program.weight_bytes for linear in self._linears)

    def forward(self, batch: Batch) -> Tensor:
        tokens, page_table = (
            torch.from_numpy(one).to(self._device, torch.int64) for one in (batch.tokens, batch.page_table)
        )
        logits, spans = [self._no_logits], pairwise(batch.starts.tolist())
        adapters = batch.adapters or [None] * len(page_table)
        for pages, slot, rows, adapter in zip(page_table, batch.slots.tolist(), spans, adapters, strict=True):
            for linear in self._linears:
                linear.adapter = adapter
            cache = self._starting_cache(batch, slot, *rows)
            for start, end in self._passes(batch, *rows):
                wanted = [row - end for row in batch.output_rows.tolist() if start <= row < end]
                position, outputs = int(batch.positions[start]), -min(wanted, default=0)
                logits.append(cache.run(self._model, tokens[start:end], position, pages, outputs)[wanted])
                if self._is_recurrent and (saved := int(batch.saves[end - 1])) >= 0:
                    self._slots[saved] = cache if end == rows[1] else copy.deepcopy(cache)
        return torch.cat(logits)

    def transfer(self) -> None:
        return None

    def _starting_cache(self, batch: Batch, slot: int, start: int, end: int) -> PagedCache:
        """The cache for a span to run on. The model changes it in place."""
        if not self._is_recurrent:
            return self._blank
        if not batch.positions[start]:
            return copy.deepcopy(self._blank)
        return self._slots.pop(slot) if slot in batch.saves[start:end] else copy.deepcopy(self._slots[slot])

    def _passes(self, batch: Batch, start: int, end: int) -> Iterator[tuple[int, int]]:
        """A span's rows, cut after each whose state is saved."""
        saved = [row + 1 for row in range(start, end - 1) if self._is_recurrent and batch.saves[row] >= 0]
        for first, last in pairwise([start, *saved, end]):
            is_whole = self._resumes_in_chunks or not batch.positions[first]
            yield from [(first, last)] if is_whole else pairwise(range(first, last + 1))

    def _try_out(self) -> None:
        """Runs a few steps, so that a model that does something unforeseen fails now and not in a request."""
        self.forward(Batch.of([Span([0], 0, [0])]))
        once, again = (self.forward(Batch.of([Span([0], 1, [0], saves={})])) for _ in range(2))
        keeps_any = self._is_recurrent or self.spec.cache.full_bytes
        if not keeps_any or not torch.allclose(once, again, 1e-3, 1e-3, equal_nan=True):
            raise ValueError("it keeps state outside transformers' cache")

    def _report(self, checkpoint: TransformersCheckpoint, rounding: Quantization | None) -> None:
        name = checkpoint.name
        if self._is_recurrent:
            logger.info(
                "%s has a recurrent state, so --speculate and --draft-model have no effect on it", name
            )
        if not self._resumes_in_chunks:
            logger.warning("%s reads a prompt one token at a time after its first chunk, which is slow", name)
        stacks = (key for key, one in self._model.named_parameters() if one.ndim == 3 and "experts" in key)
        if rounding and (stack := next(stacks, None)):
            logger.warning("--gptq-bits leaves experts such as %s in 32 bits, as their model needs", stack)


def _config_for(checkpoint: TransformersCheckpoint, context_size: int) -> Any:
    """The config with one set of LongRoPE frequencies, since a switch would spoil the cached keys."""
    config = copy.deepcopy(checkpoint.hf_config)
    if checkpoint.steady_positions and context_size > checkpoint.steady_positions:
        config.rope_parameters["short_factor"] = config.rope_parameters["long_factor"]
    return config


def _swap_linears(
    model: nn.Module,
    checkpoint: TransformersCheckpoint,
    backend: Backend,
    rounding: Quantization | None,
    rounds_head: bool,
) -> list[KernelLinear]:
    blocks, swapped = set(checkpoint.block_linears()), []

    def swap(name: str, part: Projection, is_block: bool) -> None:
        mean = None
        if rounding and is_block:
            part = round_linear(part, rounding)
        elif rounds_head and name == checkpoint.head_module:
            part, mean = round_head(part)
        swapped.append(KernelLinear(replace(part, site=name), backend, mean))
        model.set_submodule(name, swapped[-1])

    for name, linear in checkpoint.linear_modules.items():
        swap(name, checkpoint.projection(linear), linear in blocks)
    for name, weight in checkpoint.stacked_weights():
        swap(name, Projection(weight), is_block=True)
    return swapped


def _load_plain_tensors(model: nn.Module, checkpoint: TransformersCheckpoint, device: torch.device) -> None:
    for name, pieces in checkpoint.plain_tensors.items():
        owner, _, key = name.rpartition(".")
        module, tensor = model.get_submodule(owner), _joined(checkpoint.store, pieces)
        if not isinstance(getattr(module, key), nn.Parameter):
            setattr(module, key, tensor.to(getattr(module, key).dtype))
            continue
        with checkpoint.store.naming_damage(pieces[0]):
            require_finite(tensor)
        if owner in checkpoint.table_modules and isinstance(module, nn.Embedding) and key == "weight":
            look_up_in(module, to_16_bits(tensor).to(device))
            tensor = tensor.new_empty(0)
        setattr(module, key, nn.Parameter(tensor.float(), requires_grad=False))
    model.to(device)


def _joined(store: TensorStore, pieces: tuple[str, ...]) -> Tensor:
    """The pieces' rows together. Such a table can be most of a model, so it is never held twice."""
    first = store[pieces[0]]
    if len(pieces) == 1:
        return first.read()
    counts = [store[piece].shape[0] for piece in pieces]
    whole = torch.empty(sum(counts), *first.shape[1:], dtype=first.dtype)
    for part, piece in zip(whole.split(counts), pieces, strict=True):
        part.copy_(store[piece].read())
    return whole
