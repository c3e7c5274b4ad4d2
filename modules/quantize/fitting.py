"""The float weights that best give the float model's outputs from the quantized model's inputs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from halfbyte.kernels.ops import Attention, Buffer, Linear, Normalize, Projection
from halfbyte.kernels.reference.functions import normalize
from halfbyte.modules.quantize.interpreter import Activations, WindowOp
from halfbyte.modules.quantize.rounding.hessian import add_outer_products, damped_cholesky, mirrored

# Ridge penalties, as multiples of inputs / tokens: that share of any error can be fitted by chance.
# Most of the residual stream's error is no function of one linear's inputs, so it needs the larger one.
INPUT_RIDGE = 3.0
RESIDUAL_RIDGE = 8.0
SMALLEST_RIDGE = 0.01
# Attention rests on a few tokens, the first above all, so errors in their keys and values reach every other.
FIRST_TOKEN_WEIGHT = 20


class LinearFit:
    """Gathers the sums of a least-squares fit, batch by batch. `later` is the rest of the layer."""

    def __init__(self, op: Linear, later: Sequence[WindowOp] = ()) -> None:
        self._op = op
        self._feeds_attention = any(isinstance(one, Attention) and one.qkv == op.out for one in later)
        self._feeds_norm = any(isinstance(one, Normalize) and one.x == op.out for one in later)
        self._weight = torch.cat([part.weight for part in op.parts if isinstance(part.weight, Tensor)])
        outputs, inputs = self._weight.shape
        self._hessian = self._weight.new_zeros(inputs, inputs)
        self._cross = self._weight.new_zeros(inputs, outputs if op.accumulate else inputs)
        self._tokens = 0

    def add(self, exact: Activations, rounded: Activations) -> None:
        """Adds a batch: the float model's activations after the op, and the quantized model's before it."""
        op = self._op
        x = normalize(rounded[op.x], op.norm).flatten(0, 1)
        if op.accumulate:
            # The target is the whole residual stream. Whatever reads that normalizes it first, so a token's
            # error counts relative to its size; else the few tokens with huge activations would decide all.
            stream, bias = exact[op.out].flatten(0, 1), op.parts[0].bias
            sizes = stream.std(-1, keepdim=True).add_(1e-6)
            target = stream - rounded[op.out].flatten(0, 1)
            x, target = x / sizes, (target if bias is None else target.sub_(bias)).div_(sizes)
        else:
            target = normalize(exact[op.x], op.norm).flatten(0, 1) - x
            if self._feeds_norm:  # as in Gemma, where each token's output is normed before it is added
                sizes = exact[op.out].flatten(0, 1).std(-1, keepdim=True).add_(1e-6)
                x, target = x / sizes, target / sizes
        if self._feeds_attention:
            factors = torch.ones_like(x[:, :1])
            factors[:: rounded[op.x].shape[1]] = FIRST_TOKEN_WEIGHT**0.5
            x, target = x * factors, target * factors
        add_outer_products(self._hessian, x)
        self._cross.addmm_(x.T, target)
        self._tokens += len(x)

    def solve(self) -> tuple[Tensor, Tensor]:
        """The corrected weights, [outputs, inputs], and the Hessian to round them with."""
        hessian, weight = mirrored(self._hessian), self._weight
        # The inputs times the error that the float weights leave, [inputs, outputs].
        errors = self._cross - hessian @ weight.T if self._op.accumulate else self._cross @ weight.T
        ridge = (RESIDUAL_RIDGE if self._op.accumulate else INPUT_RIDGE) * len(hessian) / self._tokens
        factor = damped_cholesky(hessian, max(ridge, SMALLEST_RIDGE))
        return weight + torch.cholesky_solve(errors, factor).T, hessian


class InputFit:
    """A LinearFit of a bare matrix, on [rows, inputs]."""

    def __init__(self, weight: Tensor) -> None:
        self._x = Buffer("x", weight.shape[1])
        self._fit = LinearFit(Linear(self._x, Buffer("out", len(weight)), (Projection(weight),)))

    def add(self, exact: Tensor, rounded: Tensor) -> None:
        self._fit.add({self._x: exact[None]}, {self._x: rounded[None]})

    def solve(self) -> tuple[Tensor, Tensor]:
        return self._fit.solve()
