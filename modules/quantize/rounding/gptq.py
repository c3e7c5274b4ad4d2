"""GPTQ for one matrix: inputs are rounded in turn, and the later ones make up for each error."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from halfbyte.kernels.cpu import CpuBackend
from halfbyte.kernels.errors import BackendError, HalfbyteError
from halfbyte.kernels.grid_search import Found, Trials, search_grids
from halfbyte.kernels.weight import QuantizedWeight, Weight
from halfbyte.modules.quantize.rounding.grids import FIXED_REACH, GptqGrid, Grid, Rounded
from halfbyte.modules.quantize.rounding.hessian import (
    Feedback,
    damped_cholesky,
    error_feedback,
    reversed_cholesky,
)

logger = logging.getLogger(__name__)

DAMPING = 0.05
OUTPUT_DAMPING = 0.2
OUTPUT_TURNS = 16
FEWEST_IN_TURN = 16  # outputs: fewer would take the search no less time
TRIALS = 64  # the grids that are tried for each group of each output
PLAIN_TRIALS = 16
RUN = 256  # inputs whose errors are passed on to the rest together


def quantize_parts(
    weights: Sequence[Tensor],
    hessian: Tensor,
    grids: Sequence[Grid | None],
    output_hessians: Sequence[Tensor | None] | None = None,
    *,
    damping: float = DAMPING,
    orders: Mapping[Grid, Tensor] | None = None,
) -> list[Weight]:
    """Rounds float32 matrices, [outputs, inputs], so that they change least for inputs with this Hessian.

    Each has a grid, or None for 16 bits, and those with the same one share an order of inputs. That is a
    result of `input_order`, and `orders` may give it. `Solver.quantize` says what output Hessians are.
    """
    found: list[Weight] = list(weights)
    for grid in dict.fromkeys(grids):
        places = [place for place, own in enumerate(grids) if own == grid]
        if grid is None:
            for place in places:
                found[place] = weights[place].half()
            continue
        squares = torch.stack([weights[place].square().sum(0) for place in places]).sum(0)
        solver = Solver.of(hessian, grid, squares, damping, TRIALS, orders[grid] if orders else None)
        for place in places:
            found[place] = solver.quantize(
                weights[place], output_hessians[place] if output_hessians else None
            )
    return found


def round_plainly(weight: Tensor, grid: Grid) -> QuantizedWeight:
    """On the best grids, with no feedback."""
    order = torch.arange(weight.shape[1], device=weight.device)
    return Solver(grid, Feedback(None, torch.ones_like(weight[0])), order, PLAIN_TRIALS).quantize(weight)


def as_floats(weight: Weight) -> Tensor:
    return weight.float() if isinstance(weight, Tensor) else weight.dequantize()


def joined(weights: Sequence[Weight]) -> Weight:
    """The outputs of weights of one layout, side by side."""
    quantized = [weight for weight in weights if isinstance(weight, QuantizedWeight)]
    if not quantized:
        return torch.cat([weight for weight in weights if isinstance(weight, Tensor)])
    names = quantized[0].tensors()
    return quantized[0].with_tensors(
        {name: torch.cat([w.tensors()[name] for w in quantized], 1) for name in names}
    )


def input_order(mean_squares: Tensor, hessian: Tensor, grid: Grid, damping: float = DAMPING) -> Tensor:
    """The order of rounding. `mean_squares` are those of each input's weights.

    The inputs that matter most come first, while most others are still free to make up for them. An input
    matters by as much of it as the others cannot predict. Where the order also forms the groups, inputs with
    large weights move back, so that they do not coarsen the grids of those that matter. Where the groups are
    given, blocks are sorted, then each one's groups, and then each one's inputs.
    """
    inputs = len(hessian)
    order = torch.arange(inputs, device=hessian.device)
    if isinstance(grid, GptqGrid) and not grid.scheme.act_order:
        return order
    if isinstance(grid, GptqGrid) and grid.is_fixed(inputs):
        return hessian.diagonal().argsort(descending=True, stable=True)
    predictability = torch.cholesky_inverse(damped_cholesky(hessian, damping)).diagonal()
    if grid.regroups:
        return (predictability * mean_squares).argsort(stable=True)
    order = order.view(-1, grid.block_groups, grid.group_inputs(inputs))
    for level in (2, 1, 0):
        importance = predictability[order].reciprocal()
        totals = importance.sum(list(range(level + 1, 3)), keepdim=True) if level < 2 else importance
        order = order.take_along_dim(totals.argsort(dim=level, descending=True, stable=True), level)
    return order.flatten()


@dataclass(frozen=True, slots=True)
class Solver:
    """Rounds matrices with error feedback.

    Its `values` are [inputs, outputs], with the inputs in the order of rounding.
    """

    grid: Grid
    feedback: Feedback  # in the order of rounding
    order: Tensor
    trials: int

    @classmethod
    def of(
        cls,
        hessian: Tensor,
        grid: Grid,
        mean_squares: Tensor,
        damping: float,
        trials: int,
        order: Tensor | None = None,
    ) -> "Solver":
        order = input_order(mean_squares, hessian, grid, damping) if order is None else order
        return cls(grid, error_feedback(hessian[order[:, None], order], damping), order, trials)

    def quantize(self, weight: Tensor, output_hessians: Tensor | None = None) -> QuantizedWeight:
        """`output_hessians`, [runs, outputs of each, outputs of each], say which outputs' errors matter."""
        values = weight.T[self.order].contiguous()
        if output_hessians is None:
            rounded = self._round(values)
        else:
            rounded = self._round_in_turns(values, output_hessians)
        if not (values.isfinite().all() and rounded.scales.isfinite().all()):
            raise HalfbyteError(
                "the model has weights that are not finite, or far too large; download it again"
            )
        places, size = self.order.argsort(), self.grid.group_inputs(len(values))
        groups, rounded = self._groups()[places], rounded._replace(codes=rounded.codes[places])
        if self.grid.regroups and size < len(values):
            return self.grid.weight(rounded, groups.int())
        turns, span = groups[::size], self.grid.block_groups  # when each group of neighbours was rounded
        units = rounded.units.unflatten(0, (-1, 2))[turns[::span] // span] if span > 1 else rounded.units
        return self.grid.weight(
            Rounded(rounded.codes, rounded.scales[turns], rounded.offsets[turns], units.flatten(0, -2)), None
        )

    def _groups(self) -> Tensor:
        """The row of the scales for each input, in the order of rounding."""
        inputs = len(self.order)
        is_fixed = isinstance(self.grid, GptqGrid) and self.grid.is_fixed(inputs)
        places = self.order if is_fixed else torch.arange(inputs, device=self.order.device)
        return places // self.grid.group_inputs(inputs)

    def _round(self, values: Tensor) -> Rounded:
        """Rounds `values`, and overwrites them."""
        spread = self.feedback.spread
        if isinstance(self.grid, GptqGrid) and self.grid.is_fixed(len(values)) and spread is not None:
            return self._round_on_fixed_grids(values, self.grid, spread)
        return self._round_by_groups(values)

    def _round_in_turns(self, values: Tensor, output_hessians: Tensor) -> Rounded:
        """The same feedback across outputs: each run's later outputs make up for its earlier ones."""
        runs, width, _ = output_hessians.shape
        ranks = output_hessians.diagonal(dim1=1, dim2=2).argsort(descending=True, stable=True)
        run = torch.arange(runs, device=ranks.device)[:, None]
        outputs = run * width + ranks
        ranked = output_hessians[run[..., None], ranks[..., None], ranks[:, None]]
        factors = reversed_cholesky(ranked, OUTPUT_DAMPING)
        remainders = values.T[outputs]  # [runs, width, inputs]: the weights, less their codes once rounded
        turns, step, groups = [], max(FEWEST_IN_TURN // runs, -(-width // OUTPUT_TURNS)), self._groups()
        for start in range(0, width, step):
            turn = slice(start, start + step)
            shares = torch.linalg.solve_triangular(
                factors[:, turn, turn], factors[:, :start, turn], upper=True, left=False
            )
            targets = torch.baddbmm(remainders[:, turn], shares.mT, remainders[:, :start])
            rounded = self._round(targets.flatten(0, 1).T.contiguous())
            entries = values.new_tensor(self.grid.table)[rounded.codes.int()]
            weights = rounded.offsets[groups].addcmul_(entries, rounded.scales[groups])
            remainders[:, turn] -= weights.T.unflatten(0, (runs, -1))
            turns.append((outputs[:, turn].flatten(), *rounded))
        done, *parts = (torch.cat(part, dim=-1) for part in zip(*turns, strict=True))
        return Rounded(*(part[:, done.argsort()] for part in parts))

    def _round_by_groups(self, values: Tensor) -> Rounded:
        """Each block's units and each group's grid are chosen when their turn comes."""
        grid, spread, costs, inputs = self.grid, self.feedback.spread, self.feedback.costs, len(values)
        size, table, search = grid.group_inputs(inputs), values.new_tensor(grid.table), _search(values.device)
        block, run = size * grid.block_groups, max(size, RUN)
        codes, units, found = torch.empty_like(values, dtype=torch.uint8), [], []
        for first in range(0, inputs, run):
            last = min(first + run, inputs)
            for start in range(first, last, size):
                own, later = slice(start, start + size), slice(start + size, last)
                if start % block == 0:
                    units.append(grid.units(values[start : start + block]))
                trials = grid.trials(values[own], units[-1], self.trials)
                within = None if spread is None else spread[own, own]
                best = search(Trials(values[own], costs[own], within, *trials, table))
                codes[own], values[own] = best.codes, best.errors
                found.append(torch.stack([best.scales, best.offsets]))
                if spread is not None:
                    values[later].addmm_(spread[own, later].T, values[own], alpha=-1)
            if spread is not None:
                values[last:].addmm_(spread[first:last, last:].T, values[first:last], alpha=-1)
        scales, offsets = torch.stack(found, 1)
        return Rounded(codes, scales, offsets, torch.cat(units))

    def _round_on_fixed_grids(self, values: Tensor, grid: GptqGrid, spread: Tensor) -> Rounded:
        """A group's inputs are scattered through the order, so every grid is chosen beforehand."""
        costs, groups = self.feedback.costs, self._groups()
        table, search, units, found = values.new_tensor(grid.table), _search(values.device), values[:0], []
        for members in groups.argsort(stable=True).split(grid.group_inputs(len(values))):
            trials = grid.trials(values[members], units, self.trials, FIXED_REACH)
            found.append(
                torch.stack(search(Trials(values[members], costs[members], None, *trials, table))[2:])
            )
        scales, offsets = torch.stack(found, 1)
        for start in range(0, len(values), RUN):
            end = min(start + RUN, len(values))
            errors = torch.empty_like(values[start:end])
            for index, group in enumerate(groups[start:end].tolist(), start):
                value = values[index] - offsets[group] - spread[start:index, index] @ errors[: index - start]
                values[index] = (value / scales[group]).round_().clamp_(0, len(table) - 1)
                errors[index - start] = value - values[index] * scales[group]
            values[end:].addmm_(spread[start:end, end:].T, errors, alpha=-1)
        return Rounded(values.to(torch.uint8), scales, offsets, units)


@cache
def _search(device: torch.device) -> Callable[[Trials], Found]:
    if device.type == "cpu":
        try:
            return CpuBackend(threads=1).search_grids
        except BackendError as error:
            logger.warning("Searching for scales with torch, which is several times slower: %s", error)
    return search_grids
