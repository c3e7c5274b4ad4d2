"""Second moments of each linear's inputs and of its outputs' gradients, gathered during a backward pass.

For gradients whose covariance is the Fisher information of the model's predictions, an error E in a linear's
weights adds about the mean of (gradient @ E @ input)**2 / 2 to the KL divergence.
"""

from collections.abc import Callable, Container
from functools import partial
from typing import Any

import torch
from torch import Tensor

from halfbyte.kernels.ops import Projection
from halfbyte.modules.quantize.rounding.gptq import DAMPING, OUTPUT_DAMPING
from halfbyte.modules.quantize.rounding.hessian import add_outer_products, damped_cholesky, mirrored

WIDEST_RUN = 1024  # of outputs that share a Hessian: wider ones would need more tokens, and more disk
ROWS_AT_ONCE = 8192  # of a weight, in float32


class Moments:
    """Gathers by site. A layer's experts are pooled, by `pooled_site`.

    Only the sites in `with_outputs` get output Hessians, and input Hessians need `with_inputs`.
    """

    def __init__(self, with_outputs: Container[str | None], with_inputs: bool) -> None:
        self._with_outputs, self._with_inputs = with_outputs, with_inputs
        self.outputs: dict[str, Tensor] = {}  # [runs, outputs of each, outputs of each]
        self._inputs: dict[str, Tensor] = {}  # only the upper triangles are whole
        self._squares: dict[str, Tensor] = {}

    def project(self, x: Tensor, part: Projection) -> Tensor:
        """As the reference backend's function, but it sees the gradients."""
        result = _Product.apply(x, part.weight, partial(self._add, part))
        return result if part.bias is None else result + part.bias.to(x)

    def input_hessian(self, site: str) -> Tensor:
        """Each token counts by the divergence that errors of relative size 1 in all the rows would cause."""
        return mirrored(self._inputs[site])

    def effects(self) -> dict[str, float]:
        """By pooled site, the divergence, summed over the tokens, for each unit of relative square error."""
        found = {site: left_by_feedback(self.input_hessian(site), DAMPING) / 2 for site in self._inputs}
        for site in found.keys() & self.outputs.keys():
            if total := float(self.outputs[site].diagonal(dim1=1, dim2=2).sum()):
                found[site] *= left_by_feedback(self.outputs[site], OUTPUT_DAMPING) / total
        return found

    def _add(self, part: Projection, x: Tensor, gradients: Tensor) -> None:
        site, weight = part.site, part.weight
        assert site and isinstance(weight, Tensor)
        if site in self._with_outputs:
            # Every token attends to the first, whose gradient would drown the rest. Other large ones are
            # shrunk, so that the estimate does not rest on a few tokens.
            rows = gradients[:, 1:].flatten(0, 1)
            rows = rows * rows.norm(dim=1, keepdim=True).clamp(min=1e-20).rsqrt()
            runs = rows.unflatten(1, (-1, _run_width(len(weight)))).transpose(0, 1)
            self.outputs[site] = runs.mT @ runs + self.outputs.get(site, 0)
        if self._with_inputs:
            self._add_inputs(site, weight, x, gradients)

    def _add_inputs(self, site: str, weight: Tensor, x: Tensor, gradients: Tensor) -> None:
        if site not in self._squares:
            self._squares[site] = torch.cat(
                [rows.to(x).square().mean(1) for rows in weight.split(ROWS_AT_ONCE)]
            )
        if (pooled := pooled_site(site)) not in self._inputs:
            self._inputs[pooled] = x.new_zeros(x.shape[-1], x.shape[-1])
        squares, hessian = self._squares[site], self._inputs[pooled]
        if x.ndim == 2:  # loose rows, of an expert or of the head
            add_outer_products(hessian, x * (gradients.square() @ squares).sqrt_()[:, None])
            return
        # An error is the same at every token of a window, and attention adds those up.
        for window, own in zip(x, gradients, strict=True):
            hessian.addmm_(window.T, (own * squares) @ own.T @ window)


def pooled_site(site: str) -> str:
    """Without an expert's number."""
    return ".".join(site.split(".")[:3])


def left_by_feedback(hessian: Tensor, damping: float) -> float:
    """The cost of errors of variance 1 once later values have made up for them, over a batch of Hessians."""
    diagonal = hessian.diagonal(dim1=-2, dim2=-1)
    if not diagonal.any():
        return 0.0
    order = diagonal.argsort(stable=True)
    ranked = hessian.take_along_dim(order[..., None], -2).take_along_dim(order[..., None, :], -1)
    return float(damped_cholesky(ranked, damping).diagonal(dim1=-2, dim2=-1).square().sum())


def _run_width(outputs: int) -> int:
    return next(width for width in range(min(outputs, WIDEST_RUN), 0, -1) if outputs % width == 0)


class _Product(torch.autograd.Function):
    """x @ weight.T. It keeps no float32 copy of the weight, which may be a head or one of many experts."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, see: Callable[[Tensor, Tensor], None]) -> Tensor:
        context.save_for_backward(x, weight)
        context.see = see
        parts = [x @ rows.to(x).T for rows in weight.split(ROWS_AT_ONCE)]
        return torch.cat(parts, dim=-1) if len(parts) > 1 else parts[0]

    @staticmethod
    def backward(context: Any, gradients: Tensor) -> tuple[Tensor, None, None]:
        x, weight = context.saved_tensors
        context.see(x, gradients)
        pairs = zip(gradients.split(ROWS_AT_ONCE, dim=-1), weight.split(ROWS_AT_ONCE), strict=True)
        first, *others = (own @ rows.to(x) for own, rows in pairs)
        return sum(others, first), None, None
