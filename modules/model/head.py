"""Rounds a quantized model's float output head to 8 bits.

Checkpoints leave the head in 16 bits, and in a small model it is then over a third of what each step reads.
"""

from dataclasses import dataclass, replace

from torch import Tensor

from halfbyte.kernels.ops import Projection
from halfbyte.loaders.rtn import round_projection
from halfbyte.loaders.spec import InputWeights, LayerWeights, OutputWeights, WeightReader

HEAD_BITS = 8
SAMPLED_ROWS = 2048


@dataclass(frozen=True, slots=True)
class RoundedHead:
    """A WeightReader that differs from `source` in its head alone."""

    source: WeightReader

    def inputs(self) -> InputWeights:
        return self.source.inputs()

    def layer(self, index: int) -> LayerWeights:
        return self.source.layer(index)

    def outputs(self) -> OutputWeights:
        weights = self.source.outputs()
        head, mean = round_head(weights.head)
        return replace(weights, head=head, head_mean=mean)


def round_head(head: Projection) -> tuple[Projection, Tensor | None]:
    """The head in 8 bits, and the mean, [1, width], that was first taken from its rows, if one was."""
    mean = None
    if isinstance(head.weight, Tensor) and (mean := large_mean(head.weight)) is not None:
        head = replace(head, weight=head.weight.half() - mean)
    return round_projection(head, HEAD_BITS, None, search=False), mean


def large_mean(head: Tensor) -> Tensor | None:
    """What the rows have in common, if it is large enough to waste the 8 bits on (as in Pythia and GPT-2)."""
    sample = head[:: max(1, len(head) // SAMPLED_ROWS)].float()
    mean = sample.mean(0, keepdim=True)
    return mean.half() if mean.square().mean() > sample.square().mean() / 2 else None
