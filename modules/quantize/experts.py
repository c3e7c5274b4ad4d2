"""Quantizes a layer's routed experts, one at a time, each on the rows that are routed to it.

An expert may get few rows, or none. So what can be learned from all of the layer's rows is learned once: the
fit of the inputs, their order, and a Hessian for each expert's own to start from. And the fewer its rows, the
more an expert's Hessians are damped, since error feedback that suits a few rows harms the rest.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from halfbyte.kernels.ops import Expert, Experts, Projection
from halfbyte.kernels.reference.functions import expand, normalize, project, route
from halfbyte.kernels.weight import Weight
from halfbyte.modules.quantize.fitting import InputFit
from halfbyte.modules.quantize.interpreter import Activations, on_device
from halfbyte.modules.quantize.rounding.gptq import DAMPING, as_floats, input_order, quantize_parts
from halfbyte.modules.quantize.rounding.grids import Grid
from halfbyte.modules.quantize.rounding.hessian import add_outer_products, mirrored

ROWS_AT_ONCE = 1024
# Multiples of inputs / rows. The layer's whole Hessian counts as one row for each input of gate and up.
FIRST_DAMPING = 1.0
DOWN_DAMPING = 2.0


@dataclass(frozen=True, slots=True)
class Routed:
    """One model's rows as they meet the experts. All are on the CPU."""

    x: Tensor  # [rows, width], normed
    sizes: Tensor  # [rows, 1]: the root mean square of each row before that
    shares: Tensor  # [rows, experts]: what each expert's output is multiplied by, and 0 if it is not chosen
    total: Tensor  # [rows, out.width]: the sum of the experts so far

    @classmethod
    def of(cls, op: Experts, states: Sequence[Activations]) -> "Routed":
        op = on_device(op, torch.device("cpu"))
        x = torch.cat([normalize(state[op.x], op.norm).flatten(0, 1) for state in states])
        logits = torch.cat([state[op.logits].flatten(0, 1) for state in states])
        shares = torch.zeros_like(logits).scatter_(1, *route(logits, op.routing))
        sizes = torch.cat([_size(state[op.x]).flatten(0, 1) for state in states])
        return cls(x, sizes, shares, x.new_zeros(len(x), op.out.width))

    def store(self, op: Experts, states: Sequence[Activations]) -> None:
        """Writes the op's output into the batches that the rows came from."""
        shapes = [state[op.x].shape[:2] for state in states]
        totals = self.total.split([shape.numel() for shape in shapes])
        for state, shape, total in zip(states, shapes, totals, strict=True):
            result = total.unflatten(0, shape)
            state[op.out] = state[op.out] + result if op.accumulate else result


def quantize_experts(
    op: Experts,
    exact: Sequence[Activations],
    rounded: Sequence[Activations],
    grids: Sequence[Grid | None],
    device: torch.device,
    advance: Callable[[float], None],
) -> list[list[Weight]]:
    """Each expert's gate, up and down, for which `grids` has one each.

    It also takes the float and the quantized model's batches past the op. `advance` gets the share of the
    work that each expert was.
    """
    quantizer = _ExpertQuantizer(op, Routed.of(op, exact), Routed.of(op, rounded), grids, device)
    weights = []
    for index in range(len(op.experts)):
        weights.append(quantizer.quantize(index))
        advance(1 / len(op.experts))
    quantizer.exact.store(op, exact)
    quantizer.rounded.store(op, rounded)
    return weights


class _ExpertQuantizer:
    def __init__(
        self, op: Experts, exact: Routed, rounded: Routed, grids: Sequence[Grid | None], device: torch.device
    ) -> None:
        self.exact, self.rounded = exact, rounded
        self._op, self._grids, self._device = op, grids, device
        # Fitting the identity gives the matrix that corrects any expert's weights.
        fit = InputFit(torch.eye(op.x.width, device=device))
        for batches in zip(exact.x.split(ROWS_AT_ONCE), rounded.x.split(ROWS_AT_ONCE), strict=True):
            fit.add(*(batch.to(device) for batch in batches))
        self._correction, hessian = fit.solve()
        self._prior = hessian * (op.x.width / len(rounded.x))
        # With one order, a backend gathers and rounds a row once for all of its experts.
        parts = (on_device(part.weight, device) for expert in op.experts for part in expert[:2])
        squares = torch.stack([as_floats(weight).square().mean(0) for weight in parts]).mean(0)
        self._orders = {grid: input_order(squares, hessian, grid) for grid in grids[:2] if grid}

    def quantize(self, index: int) -> list[Weight]:
        """The expert's matrices, on the CPU. Also adds its outputs to both models' totals."""
        expert = Expert(*on_device(tuple(self._op.experts[index]), self._device))
        inner = expert.gate.weight.shape[0]
        rows, importance = self._rows(index)
        batches = list(zip(rows.split(ROWS_AT_ONCE), importance.split(ROWS_AT_ONCE), strict=True))

        gate, up = self._round_first(expert, batches)
        new = expert._replace(gate=_with_weight(expert.gate, gate), up=_with_weight(expert.up, up))

        fit, expanded = InputFit(as_floats(expert.down.weight)), []
        for own, factors in batches:
            exact = expand(self.exact.x[own].to(self._device), expert, self._op)
            rounded = expand(self.rounded.x[own].to(self._device), new, self._op)
            added = _add_outputs(self.exact, index, own, exact, expert.down)
            # A row's error counts relative to the stream's size. One expert may give the first token
            # outputs a thousand times the rest, and a fit to those would ruin its other rows.
            factors = factors / torch.hypot(self.exact.sizes[own], added).add_(1e-6).to(self._device)
            fit.add(exact * factors, rounded * factors)
            expanded.append(rounded.cpu())
        if len(rows):
            weight, hessian = fit.solve()
        else:
            weight, hessian = as_floats(expert.down.weight), torch.eye(inner, device=self._device)
        damping = max(DAMPING, DOWN_DAMPING * inner / max(len(rows), 1))
        (down,) = quantize_parts([weight], hessian, self._grids[2:], damping=damping)

        last = _with_weight(expert.down, down)
        for (own, _), rounded in zip(batches, expanded, strict=True):
            _add_outputs(self.rounded, index, own, rounded.to(self._device), last)
        return [_on_cpu(weight) for weight in (gate, up, down)]

    def _rows(self, index: int) -> tuple[Tensor, Tensor]:
        """The rows that either model routes to an expert, and a factor for each, [rows, 1].

        A row matters by the expert's share in its output. The factors' mean square is 1.
        """
        shares = torch.maximum(self.exact.shares[:, index].abs(), self.rounded.shares[:, index].abs())
        rows = shares.nonzero()[:, 0]
        factors = shares[rows].double()  # a tiny share's square would be 0 in float32
        return rows, (factors / factors.square().mean().sqrt())[:, None].to(self._device, torch.float32)

    def _round_first(self, expert: Expert, batches: Sequence[tuple[Tensor, Tensor]]) -> list[Weight]:
        """The gate and up matrices."""
        hessian = self._prior.clone()
        for rows, factors in batches:
            add_outer_products(hessian, self.rounded.x[rows].to(self._device) * factors)
        weights = [as_floats(part.weight) @ self._correction for part in expert[:2]]
        inputs, count = len(hessian), sum(len(rows) for rows, _ in batches)
        damping = max(DAMPING, FIRST_DAMPING * inputs / (inputs + count))
        return quantize_parts(
            weights,
            mirrored(hessian),
            self._grids[:2],
            damping=damping,
            orders=self._orders,
        )


def _add_outputs(model: Routed, index: int, rows: Tensor, expanded: Tensor, down: Projection) -> Tensor:
    """Gives the size of what each row got, [rows, 1]."""
    outputs = project(expanded, down).cpu() * model.shares[rows, index, None]
    model.total.index_add_(0, rows, outputs)
    return _size(outputs)


def _size(rows: Tensor) -> Tensor:
    return rows.square().mean(-1, keepdim=True).sqrt()


def _with_weight(part: Projection, weight: Weight) -> Projection:
    return Projection(as_floats(weight), part.bias)


def _on_cpu(weight: Weight) -> Weight:
    if isinstance(weight, Tensor):
        return weight.cpu()
    groups = None if weight.group_index is None else weight.group_index.cpu()
    moved = weight.with_tensors({name: tensor.cpu() for name, tensor in weight.tensors().items()})
    return replace(moved, group_index=groups)
