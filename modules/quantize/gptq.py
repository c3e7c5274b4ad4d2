"""GPTQ for one matrix: inputs are rounded in turn, and the later ones make up for each error."""

from dataclasses import dataclass

import torch
from torch import Tensor

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.kernels.weight import QuantizedWeight
from halfbyte.modules.quantize.grids import GRIDS, search_grids
from halfbyte.modules.quantize.hessian import Feedback, damped_cholesky, error_feedback, reversed_cholesky
from halfbyte.modules.quantize.settings import Scheme

DAMPING = 0.05
OUTPUT_DAMPING = 0.1
OUTPUT_TURNS = 16
STATIC_RUN = 128


@dataclass(frozen=True, slots=True)
class Rounded:
    """Some outputs' weights, with the inputs in the order of rounding."""

    codes: Tensor  # uint8 [inputs, outputs]
    scales: Tensor  # [groups, outputs]
    zeros: Tensor  # [groups, outputs]


def quantize_matrix(
    weight: Tensor,
    hessian: Tensor,
    scheme: Scheme,
    head_hessians: Tensor | None = None,
    damping: float = DAMPING,
    *,
    order: Tensor | None = None,
    grids: int = GRIDS,
) -> QuantizedWeight:
    """Rounds float32 [outputs, inputs] so that the outputs change least for inputs with this Hessian.

    `head_hessians`, [heads, outputs of each, outputs of each], say which errors in a head's outputs matter.
    `order` is a result of `input_order` that several matrices share. `grids` is how many the search tries.
    """
    inputs = weight.shape[1]
    size = scheme.group_inputs(inputs)
    static = scheme.static_groups or size == inputs
    places = torch.arange(inputs, device=weight.device)
    if order is None:
        order = input_order(weight.square().mean(0), hessian, scheme, damping)
    feedback = error_feedback(hessian[order[:, None], order], damping)
    solver = _Solver(scheme, feedback, (order if static else places) // size, static, grids)
    values = weight.T[order].contiguous()
    rounded = solver.round(values) if head_hessians is None else solver.round_in_turns(values, head_hessians)
    if not rounded.scales.isfinite().all():
        raise HalfbyteError("the model has weights that are not finite, or far too large; download it again")
    places = order.argsort()
    group_index = solver.groups[places].int() if scheme.act_order and not static else None
    return QuantizedWeight.from_codes(
        rounded.codes[places], rounded.scales.half(), rounded.zeros, scheme.bits, size, group_index
    )


def input_order(mean_squares: Tensor, hessian: Tensor, scheme: Scheme, damping: float = DAMPING) -> Tensor:
    """The order of rounding. `mean_squares` are those of each input's weights.

    With act-order, the inputs that matter most come first, while most others are still free to make up for
    them. An input matters by as much of it as the others cannot predict. Where the order also forms the
    groups, inputs with large weights move back, so that they do not coarsen the grids of those that matter.
    """
    inputs = len(hessian)
    if not scheme.act_order:
        return torch.arange(inputs, device=hessian.device)
    if scheme.static_groups or scheme.group_inputs(inputs) == inputs:
        return hessian.diagonal().argsort(descending=True, stable=True)
    predictability = torch.cholesky_inverse(damped_cholesky(hessian, damping)).diagonal()
    return (predictability * mean_squares).argsort(stable=True)


@dataclass(frozen=True, slots=True)
class _Solver:
    """Rounds a matrix with error feedback.

    Its `values` are [inputs, outputs], with the inputs in the order of rounding.
    """

    scheme: Scheme
    feedback: Feedback
    groups: Tensor  # [inputs], the group of each
    static: bool
    grids: int

    def round(self, values: Tensor) -> Rounded:
        """Rounds `values`, and overwrites them."""
        return self._round_on_fixed_grids(values) if self.static else self._round_by_groups(values)

    def round_in_turns(self, values: Tensor, head_hessians: Tensor) -> Rounded:
        """The same feedback across outputs: each head's later outputs make up for its earlier ones."""
        heads, width, _ = head_hessians.shape
        ranks = head_hessians.diagonal(dim1=1, dim2=2).argsort(descending=True, stable=True)
        head = torch.arange(heads, device=ranks.device)[:, None]
        outputs = head * width + ranks
        ranked = head_hessians[head[..., None], ranks[..., None], ranks[:, None]]
        factors = reversed_cholesky(ranked, OUTPUT_DAMPING)
        remainders = values.T[outputs]  # [heads, width, inputs]: the weights, less their codes once rounded
        turns, step = [], -(-width // OUTPUT_TURNS)
        for start in range(0, width, step):
            turn = slice(start, start + step)
            shares = torch.linalg.solve_triangular(
                factors[:, turn, turn], factors[:, :start, turn], upper=True, left=False
            )
            targets = remainders[:, turn] + shares.mT @ remainders[:, :start]
            rounded = self.round(targets.flatten(0, 1).T.contiguous())
            weights = (rounded.codes - rounded.zeros[self.groups]) * rounded.scales[self.groups]
            remainders[:, turn] -= weights.T.unflatten(0, (heads, -1))
            turns.append((outputs[:, turn].flatten(), rounded.codes, rounded.scales, rounded.zeros))
        done, *parts = (torch.cat(part, dim=-1) for part in zip(*turns, strict=True))
        return Rounded(*(part[:, done.argsort()] for part in parts))

    def _round_by_groups(self, values: Tensor) -> Rounded:
        """Each group's grid is chosen when its turn comes."""
        spread, size, found = self.feedback.spread, self.scheme.group_size, []
        for start in range(0, len(values), size):
            run, later = slice(start, start + size), slice(start + size, None)
            within = spread[run, run]
            costs = self.feedback.costs[run]
            codes, scales, zeros = search_grids(values[run], costs, within, self.scheme, self.grids)
            changes = values[run] - (codes - zeros) * scales
            errors = torch.linalg.solve_triangular(within.T, changes, upper=False, unitriangular=True)
            values[later].addmm_(spread[run, later].T, errors, alpha=-1)
            values[run] = codes
            found.append((scales, zeros))
        return Rounded(values.to(torch.uint8), *map(torch.stack, zip(*found, strict=True)))

    def _round_on_fixed_grids(self, values: Tensor) -> Rounded:
        """A group's inputs are scattered through the order, so every grid is chosen beforehand."""
        spread, costs, groups = self.feedback.spread, self.feedback.costs, self.groups.tolist()
        members = self.groups.argsort(stable=True).split(self.scheme.group_inputs(len(values)))
        found = [
            search_grids(values[group], costs[group], None, self.scheme, self.grids)[1:] for group in members
        ]
        scales, zeros = map(torch.stack, zip(*found, strict=True))
        for start in range(0, len(values), STATIC_RUN):
            end = min(start + STATIC_RUN, len(values))
            errors = torch.empty_like(values[start:end])
            for index in range(start, end):
                scale, zero = scales[groups[index]], zeros[groups[index]]
                value = values[index] - spread[start:index, index] @ errors[: index - start]
                values[index] = zero.addcdiv(value, scale).round_().clamp_(0, 2**self.scheme.bits - 1)
                errors[index - start] = value - (values[index] - zero) * scale
            values[end:].addmm_(spread[start:end, end:].T, errors, alpha=-1)
        return Rounded(values.to(torch.uint8), scales, zeros)
