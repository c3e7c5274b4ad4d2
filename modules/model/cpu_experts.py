"""`--cpu-moe`: a GPU runs the layers, and hands each mixture's routed experts to the CPU."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from halfbyte.kernels.backend import Backend, Limits, Program
from halfbyte.kernels.batch import Batch
from halfbyte.kernels.ops import Buffer, Callback, Experts, Op
from halfbyte.kernels.step_profile import combine_profiles
from halfbyte.kernels.transfer import Transfer


class CpuExpertsBackend:
    """A Backend that is `gpu`, but for the experts."""

    def __init__(self, gpu: Backend, cpu: Backend) -> None:
        self._gpu, self._cpu = gpu, cpu
        self.name = gpu.name
        self.description = f"{gpu.description} with experts on {cpu.description}"
        self.profile = combine_profiles([gpu.profile, cpu.profile], gpu.profile.logits_on_gpu)

    def free_bytes(self) -> int:
        return self._gpu.free_bytes()

    def compile(self, ops: Iterable[Op], limits: Limits) -> Program:
        return _SplitProgram(self._gpu, self._cpu, ops, limits)


class _SplitProgram:
    """The GPU's program, in which each mixture is a call to a small program on the CPU.

    A call makes one transfer each way: the rows with their router's logits, and then the result.
    """

    def __init__(self, gpu: Backend, cpu: Backend, ops: Iterable[Op], limits: Limits) -> None:
        self._cpu, self._limits = cpu, limits
        self.weight_bytes = 0
        # The calls hold this, and not the program, so that dropping the program frees its memory at once.
        self._buffers: dict[Buffer, Tensor] = {}
        self._needed: set[Buffer] = set()
        self._program = gpu.compile((self._call(op) if isinstance(op, Experts) else op for op in ops), limits)
        self._buffers.update({buffer: self._program.buffer(buffer) for buffer in self._needed})
        self.weight_bytes += self._program.weight_bytes

    def buffer(self, buffer: Buffer) -> Tensor:
        return self._program.buffer(buffer)

    def run(self, batch: Batch) -> None:
        self._program.run(batch)

    def transfer(self) -> Transfer:
        return self._program.transfer()

    def _call(self, op: Experts) -> Callback:
        # The call must not hold `op`, which has the weights as they were before repacking.
        x, logits, out, accumulate, on_gpu = op.x, op.logits, op.out, op.accumulate, self._buffers
        program = self._cpu.compile([replace(op, accumulate=False)], Limits(self._limits.max_rows, 1, 1))
        self.weight_bytes += program.weight_bytes
        self._needed |= {logits, out}

        def mix(rows: Tensor) -> None:
            count = len(rows)
            fetched = torch.cat([rows, on_gpu[logits][:count]], dim=1).cpu()
            program.buffer(x)[:count] = fetched[:, : x.width]
            program.buffer(logits)[:count] = fetched[:, x.width :]
            program.run(Batch.of_rows(count))
            result, target = program.buffer(out)[:count], on_gpu[out][:count]
            if accumulate:
                target += result.to(target.device)
            else:
                target.copy_(result)

        return Callback(x, mix)
