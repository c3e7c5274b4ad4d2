"""The Runner for an architecture with no family: transformers' forward pass, with our linears in it."""

import copy
import inspect
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from halfbyte.kernels.backend import Backend, Limits
from halfbyte.kernels.batch import Batch, Span
from halfbyte.kernels.errors import HalfbyteError
from halfbyte.kernels.ops import Buffer, Linear, Projection
from halfbyte.kernels.step_profile import CPU_STEPS
from halfbyte.loaders.checkpoints.checkpoint import Quantization
from halfbyte.loaders.checkpoints.transformers_path.checkpoint import TransformersCheckpoint
from halfbyte.loaders.checkpoints.transformers_path.meta_model import failure
from halfbyte.loaders.formats.floats import require_finite, to_16_bits
from halfbyte.loaders.rtn import round_projection
from halfbyte.modules.model.head import round_head
from halfbyte.modules.model.transformers_path.cache import PagedCache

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
        self._mean = None if mean is None else mean.to(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.in_features)
        result = rows.new_empty(len(rows), self.out_features)
        for start in range(0, len(rows), LINEAR_ROWS):
            count = min(LINEAR_ROWS, len(rows) - start)
            self._x[:count] = rows[start : start + count]
            self.program.run(Batch.of_rows(count))
            result[start : start + count] = self._out[:count]
        if self._mean is not None:
            result += rows @ self._mean.T
        return result.view(*x.shape[:-1], self.out_features)


class _NarrowEmbedding(nn.Embedding):
    """Holds its table in 16 bits and gives 32. A model's own class goes on top, to scale the result."""

    table: Tensor

    def forward(self, input: Tensor) -> Tensor:
        return self.table[input].float()


class TransformersRunner:
    """A transformers model as a Runner. It runs a batch's sequences in turn."""

    def __init__(
        self,
        checkpoint: TransformersCheckpoint,
        backend: Backend,
        limits: Limits,
        rounding: Quantization | None,
        rounds_head: bool,
    ) -> None:
        self.limits = limits
        self.profile = CPU_STEPS
        self.kernels = backend.description
        config = _config_for(checkpoint, limits.max_positions)
        self._model = checkpoint.meta_model(config)
        self._linears = _swap_linears(self._model, checkpoint, backend, rounding, rounds_head)
        self._device = self._linears[0].weight.device
        _load_plain_tensors(self._model, checkpoint, self._device)
        arguments = inspect.signature(self._model.forward).parameters
        self._cache_argument = "cache" if "cache" in arguments else "past_key_values"  # the older name
        dtype = torch.float32 if backend.name == "reference" else torch.float16
        self._cache = PagedCache(config.num_hidden_layers, limits.pages, dtype)
        self._no_logits = torch.empty(0, checkpoint.spec.vocab_size, device=self._device)
        self._try_out(checkpoint.name)
        self.spec = replace(checkpoint.spec, kv_bytes_per_token=self._cache.bytes_per_token)

    @property
    def weight_bytes(self) -> int:
        return sum(linear.program.weight_bytes for linear in self._linears)

    @torch.no_grad()
    def forward(self, batch: Batch) -> Tensor:
        tokens, page_table = (
            torch.from_numpy(one).to(self._device, torch.int64) for one in (batch.tokens, batch.page_table)
        )
        logits = [self._no_logits]
        for pages, (start, end) in zip(page_table, pairwise(batch.starts.tolist()), strict=True):
            self._cache.select(pages, int(batch.positions[start]), end - start)
            wanted = [row - end for row in batch.output_rows.tolist() if start <= row < end]
            result = self._model(
                input_ids=tokens[None, start:end],
                use_cache=True,
                logits_to_keep=-min(wanted, default=-1),
                **{self._cache_argument: self._cache},
            )
            logits.append(result.logits[0, wanted])
        return torch.cat(logits)

    def _try_out(self, name: str) -> None:
        """Runs a few steps, so that a model that does something unforeseen fails now and not in a request."""
        try:
            steps = [Batch.of([Span([0], position, [0])]) for position in (0, 1, 1)]
            _, once, again = map(self.forward, steps)
            if not self._cache.bytes_per_token or not torch.allclose(once, again, 1e-3, 1e-3, equal_nan=True):
                raise ValueError("it keeps other state than keys and values")
        except HalfbyteError:
            raise
        except Exception as error:
            raise failure(
                f"{name} does not run through transformers with halfbyte's linears", error
            ) from error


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
    for name, linear in checkpoint.linear_modules.items():
        part, mean = checkpoint.projection(linear), None
        if rounding and linear in blocks:
            part = round_projection(part, rounding.bits, rounding.group_size)
        elif rounds_head and linear == checkpoint.head:
            part, mean = round_head(part)
        swapped.append(KernelLinear(part, backend, mean))
        model.set_submodule(name, swapped[-1])
    return swapped


def _load_plain_tensors(model: nn.Module, checkpoint: TransformersCheckpoint, device: torch.device) -> None:
    for name, stored in checkpoint.plain_tensors.items():
        owner, _, key = name.rpartition(".")
        module, tensor = model.get_submodule(owner), checkpoint.store[stored].read()
        if not isinstance(getattr(module, key), nn.Parameter):
            setattr(module, key, tensor.to(getattr(module, key).dtype))
            continue
        with checkpoint.store.naming_damage(stored):
            require_finite(tensor)
        if owner == checkpoint.token_module and isinstance(module, nn.Embedding) and key == "weight":
            own = () if type(module) is nn.Embedding else (type(module),)
            module.__class__ = type(type(module).__name__, (*own, _NarrowEmbedding), {})
            module.table, tensor = to_16_bits(tensor).to(device), tensor.new_empty(0)
        setattr(module, key, nn.Parameter(tensor.float(), requires_grad=False))
    model.to(device)
