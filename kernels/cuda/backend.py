"""The CUDA backend, for one device."""

from collections.abc import Iterable

import torch

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.cuda.gpu import Gpu, open_gpu
from halfbyte.kernels.cuda.program import CudaProgram, Paths
from halfbyte.kernels.cuda.variants import MMA_CAPABILITY, fused_rows, variants_for
from halfbyte.kernels.cuda.workspace import Scratch
from halfbyte.kernels.gpu_memory import spare_gpu_bytes
from halfbyte.kernels.ops import Op
from halfbyte.kernels.self_check import CheckResult, self_check
from halfbyte.kernels.step_profile import StepProfile

# Buffers, scratch memory, rotary and page tables, cuBLAS's workspaces and graphs, up to steps of 2,048 rows
# of a 70B shape with the largest vocabulary.
HEADROOM_BYTES = 1152 << 20


class CudaBackend:
    """Raises BackendError without a suitable card or CuPy.

    Quantized linears of more than `most_fused_rows` rows go through cuBLAS; by default, where that is faster.
    Without `graphs`, a decode step makes the same launches one by one.
    """

    name = "cuda"

    def __init__(
        self,
        device: torch.device | str | Gpu = "cuda",
        most_fused_rows: int | None = None,
        graphs: bool = True,
    ) -> None:
        self.gpu = device if isinstance(device, Gpu) else open_gpu(device)
        self._paths = Paths(most_fused_rows, graphs)
        self._scratch = Scratch(self.gpu)

    @property
    def description(self) -> str:
        card = self.gpu.card
        path = "tensor cores" if card.capability >= MMA_CAPABILITY else "plain kernels"
        return f"cuda ({card.name}, {self.gpu.device}, sm_{card.capability}, {path})"

    @property
    def profile(self) -> StepProfile:
        """Reasoned, not measured: tensor cores take 8 rows for the price of one, and the GEMV takes 4."""
        return StepProfile(
            max_rows=2048,
            prefill_rows_beside_decode=512,
            row_cost=0.03 if self.gpu.card.capability >= MMA_CAPABILITY else 0.15,
            logits_on_gpu=True,
            takes_device_tokens=True,
        )

    def free_bytes(self) -> int:
        return spare_gpu_bytes(self.gpu.device, HEADROOM_BYTES)

    def compile(self, ops: Iterable[Op], limits: Limits) -> CudaProgram:
        return CudaProgram(self.gpu, ops, limits, self._scratch, self._paths)

    def check(self) -> list[CheckResult]:
        """Compiles every kernel that this card may launch, and compares each with the reference."""
        self.gpu.compile_ahead(variants_for(self.gpu.card.capability))
        sizes = fused_rows(self.gpu.card.capability)
        # Each size of block with a row to spare, then two blocks of rows, then cuBLAS.
        most = sizes[-1] + 1
        rows = (*(max(1, size - 1) for size in sizes), most, most + 1)
        uncaptured = CudaBackend(self.gpu, most, graphs=False)
        return self_check(CudaBackend(self.gpu, most), rows, tolerance=5e-3, uncaptured=uncaptured)
