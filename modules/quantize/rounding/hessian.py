"""Second moments, and the factors that GPTQ takes from them. Matrices may come in batches."""

import logging
from dataclasses import dataclass

import torch
from torch import Tensor

from halfbyte.kernels.errors import HalfbyteError

logger = logging.getLogger(__name__)

PANEL = 192
ATTEMPTS = 8  # by the last, only a Hessian that is not finite can fail


def add_outer_products(hessian: Tensor, x: Tensor) -> None:
    """Adds x.T @ x to the upper triangle, which is half of the work. `mirrored` completes it."""
    for start in range(0, len(hessian), PANEL):
        hessian[start : start + PANEL, start:].addmm_(x[:, start : start + PANEL].T, x[:, start:])


def mirrored(upper: Tensor) -> Tensor:
    return upper.triu().add_(upper.triu(1).T)


def damped_cholesky(hessian: Tensor, damping: float) -> Tensor:
    """The lower factor of the Hessian with a larger diagonal. The damping grows until the factor exists.

    Each input is damped by its own size and by the median's. The mean would do harm: a few inputs can be
    thousands of times the rest. A dead input is left uncoupled, so its weights are rounded to nearest.
    """
    diagonal = hessian.diagonal(dim1=-2, dim2=-1)
    median = diagonal.where(diagonal > 0, torch.nan).nanmedian(-1, keepdim=True).values.nan_to_num(1)
    sizes = diagonal / 2 + median / 2
    for _ in range(ATTEMPTS):
        damped = hessian.clone()
        damped.diagonal(dim1=-2, dim2=-1).add_(sizes, alpha=damping)
        factor, failures = torch.linalg.cholesky_ex(damped)
        if not failures.any() and factor.isfinite().all():
            return factor
        damping = max(10 * damping, 1e-5)
        logger.debug("The Hessian is singular; raising the damping to %g", damping)
    raise HalfbyteError("the model's activations are not finite; its weights are probably damaged")


def reversed_cholesky(hessian: Tensor, damping: float) -> Tensor:
    """The upper triangular R for which R @ R.T is the damped Hessian."""
    return damped_cholesky(hessian.flip(-2, -1), damping).flip(-2, -1)


@dataclass(frozen=True, slots=True)
class Feedback:
    """How GPTQ passes errors on.

    Rounding input i with error e costs costs[i] * e**2, once each later j gives up spread[i, j] * e.
    """

    spread: Tensor | None  # [inputs, inputs], upper triangular with a unit diagonal; None passes nothing on
    costs: Tensor  # [inputs]


def error_feedback(hessian: Tensor, damping: float) -> Feedback:
    # GPTQ needs the upper Cholesky factor of the Hessian's inverse, which is the inverse of this factor.
    # That saves a factorization and its rounding errors.
    upper = reversed_cholesky(hessian, damping)
    pivots = upper.diagonal().clone()
    identity = torch.eye(len(upper), dtype=upper.dtype, device=upper.device)
    spread = torch.linalg.solve_triangular(upper.div_(pivots), identity, upper=True, unitriangular=True)
    return Feedback(spread, pivots.square())
