"""halfbyte's side of a row: a model that is loaded once, and whole engine steps on it."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from benchmarks.programs import Work
from benchmarks.same_file.rows import Row
from halfbyte.kernels.backend import Limits
from halfbyte.kernels.batch import PAGE_TOKENS, Batch, pages_for
from halfbyte.kernels.cpu.backend import CpuBackend
from halfbyte.kernels.ops import Buffer, Linear, Projection
from halfbyte.kernels.transfer import Kept
from halfbyte.loaders.checkpoints.selection import open_native_checkpoint
from halfbyte.modules.engine.speed import Stopwatch
from halfbyte.modules.model.cache_size import page_bytes
from halfbyte.modules.model.load import first_backend, load_model, load_shape
from halfbyte.modules.model.options import LoadOptions
from halfbyte.modules.model.plan import plan_load
from halfbyte.modules.model.runner import Runner

WARMING_TOKENS = 16


@dataclass(frozen=True, slots=True)
class Loading:
    """Rows for which this is equal share a loaded model."""

    gguf: Path
    gptq_shape: str | None
    avx2: bool
    kv_bits: int
    streams: int

    @classmethod
    def of(cls, row: Row, gguf: Path) -> "Loading":
        return cls(gguf, row.model if row.gptq else None, row.avx2, row.work.kv_bits, row.work.streams)

    def load(self, threads: int) -> Runner:
        where = {"model": str(self.gguf), "model_dir": self.gguf.parent}
        plan = plan_load(LoadOptions(**where, kernels="cpu", threads=threads, kv_bits=self.kv_bits))
        with mock.patch.dict(os.environ, {"HALFBYTE_CPU_ISA": "avx2"} if self.avx2 else {}):
            if not self.gptq_shape:
                return load_model(plan, sequences=self.streams).runner
            backend = first_backend(plan.backend)
            return load_shape(plan, self.gptq_shape, backend, act_order=False, sequences=self.streams)


class CopiedPrompts:
    """A runner for one sequence, which computes decode steps but only the first chunk of a prompt.

    The pages of later chunks get copies of that chunk's, so decode reads as much as after real prefill.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._transfer = runner.transfer()
        self._pages: list[bytes] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner, name)

    def forward(self, batch: Batch) -> torch.Tensor:
        first, end, table = (
            int(batch.positions[0]),
            int(batch.positions[-1]) + 1,
            batch.page_table[0].tolist(),
        )
        if end - first == 1:
            return self._runner.forward(batch)
        if not self._pages:
            logits = self._runner.forward(batch)
            self._pages = [self._transfer.read(Kept.PAGE, page) for page in table[: end // PAGE_TOKENS]]
            return logits
        for index in range(first // PAGE_TOKENS, pages_for(end)):
            self._transfer.write(Kept.PAGE, table[index], self._pages[index % len(self._pages)])
        return torch.zeros(len(batch.output_rows), self._runner.spec.vocab_size)


class Timer:
    def __init__(self, runner: Runner, work: Work) -> None:
        self._runner, self._work = runner, work
        self._stopwatch = Stopwatch(CopiedPrompts(runner) if work.depth else runner)
        if work.depth:
            self._stopwatch.decode_rate(1, work.depth, 1)  # the rotary tables grow once

    def rate(self) -> float:
        """Tokens a second. Decode warms up in the step that ends its prompt."""
        work = self._work
        if not work.prompt_tokens:
            return self._stopwatch.decode_rate(work.new_tokens, work.depth, work.streams)
        self._stopwatch.prefill_rate(WARMING_TOKENS)
        return self._stopwatch.prefill_rate(work.prompt_tokens)

    @property
    def token_bytes(self) -> float:
        """What decode reads for each token: its share of a step's weights, and its stream's KV."""
        runner, work = self._runner, self._work
        pages = (work.depth + work.new_tokens / 2) / PAGE_TOKENS
        return runner.weight_bytes / work.streams + pages * page_bytes(runner.spec.cache, runner.limits)


def held_bytes(runner: Runner, gguf: Path) -> int:
    """A dense model's weights: those that a step reads, and the token table, packed as a linear's."""
    inputs = open_native_checkpoint(gguf).inputs()
    if inputs.tied:
        return runner.weight_bytes
    tokens, width = inputs.tokens.shape
    table = Linear(Buffer("x", width), Buffer("out", tokens), (Projection(inputs.tokens),))
    return runner.weight_bytes + CpuBackend(1).compile([table], Limits(1, 1, 1)).weight_bytes
