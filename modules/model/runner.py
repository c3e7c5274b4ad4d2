"""What the engine calls to run a model, however that model is held."""

from typing import Protocol

from torch import Tensor

from halfbyte.kernels.backend import Limits
from halfbyte.kernels.batch import Batch
from halfbyte.kernels.step_profile import StepProfile
from halfbyte.kernels.transfer import Transfer
from halfbyte.loaders.spec import ModelShape


class Runner(Protocol):
    """A loaded model with its KV pages and recurrent slots. One thread uses it at a time."""

    @property
    def spec(self) -> ModelShape: ...

    @property
    def limits(self) -> Limits: ...

    @property
    def profile(self) -> StepProfile: ...

    @property
    def kernels(self) -> str:
        """The backends' descriptions, for the log."""

    @property
    def weight_bytes(self) -> int:
        """The weights that one step reads."""

    def forward(self, batch: Batch) -> Tensor:
        """One step's logits, float32 [outputs, vocab_size]. The caller may change them until the next."""

    def transfer(self) -> Transfer | None:
        """A way to copy its pages and slots out and in, unless they are another library's objects."""
