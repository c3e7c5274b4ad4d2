"""What a GGUF quantizes beside the layers' large linears: the embeddings, the head and small linears."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from halfbyte.kernels.ops import Linear
from halfbyte.kernels.reference.functions import normalize
from halfbyte.kernels.weight import Weight
from halfbyte.loaders.checkpoints.native import NativeCheckpoint
from halfbyte.loaders.formats.format import LinearName
from halfbyte.modules.convert.writer import dequantized
from halfbyte.modules.model.graph import DecoderGraph
from halfbyte.modules.model.head import large_mean
from halfbyte.modules.quantize.fitting import InputFit
from halfbyte.modules.quantize.interpreter import on_device
from halfbyte.modules.quantize.rounding.gptq import DAMPING, Solver, joined, round_plainly
from halfbyte.modules.quantize.rounding.grids import Grid

WEIGHTS_AT_ONCE = 1 << 23
GRIDS = 32  # fewer than a layer's linears get, since a vocabulary is large


def read_matrix(checkpoint: NativeCheckpoint, linear: LinearName) -> Tensor:
    """A linear's or a table's floats, less what changes no probability.

    A row that is added to all of the head's adds one number to all logits. In Pythia, it is most of the head.
    A small one stays, since the repetition penalty depends on the logits' signs.
    """
    with checkpoint.store.naming_damage(linear.name):
        weight = (checkpoint.linears.get(linear) or checkpoint.tables[linear]).read()
    if not isinstance(weight, Tensor):  # a GGUF of float linears may have quantized embeddings
        weight = dequantized(weight, torch.float16)
    if linear != checkpoint.head or checkpoint.tied or checkpoint.spec.logit_cap:
        return weight
    if large_mean(weight) is None:
        return weight
    mean, centred = weight.mean(0, dtype=torch.float32), torch.empty_like(weight, dtype=torch.float16)
    for rows, out in zip(_chunks(weight), _chunks(centred), strict=True):
        out.copy_(rows - mean)
    return centred


def round_table(
    weight: Tensor, grid: Grid, hessian: Tensor | None, tokens: int, device: torch.device
) -> Weight:
    """With error feedback if there is a Hessian, which was summed over so many tokens."""
    if hessian is None:
        return _by_chunks(weight, device, lambda rows: round_plainly(rows, grid))
    solver = _solver(hessian.to(device), grid, tokens)
    return _by_chunks(weight, device, solver.quantize)


def round_head(
    checkpoint: NativeCheckpoint, grid: Grid, exact: Tensor, rounded: Tensor, device: torch.device
) -> Weight:
    """Fitted like a layer's linear, given both models' last residual streams, [windows, tokens, width]."""
    graph = DecoderGraph(checkpoint.spec)
    (op,) = (op for op in graph.output_ops(checkpoint.outputs()) if isinstance(op, Linear))
    norm = on_device(replace(op, parts=()), device).norm
    del op
    fit = InputFit(torch.eye(graph.hidden.width, device=device))
    for windows in zip(exact, rounded, strict=True):
        fit.add(*(normalize(one[:, : graph.hidden.width].to(device), norm) for one in windows))
    correction, hessian = fit.solve()
    solver = _solver(hessian, grid, exact.shape[:2].numel())
    weight = read_matrix(checkpoint, checkpoint.head)
    return _by_chunks(weight, device, lambda rows: solver.quantize(rows @ correction))


def _solver(hessian: Tensor, grid: Grid, tokens: int) -> Solver:
    damping = max(DAMPING, len(hessian) / (len(hessian) + tokens))
    return Solver.of(hessian, grid, torch.ones_like(hessian[0]), damping, GRIDS)


def _by_chunks(weight: Tensor, device: torch.device, quantize: Callable[[Tensor], Weight]) -> Weight:
    return joined([quantize(rows.to(device, torch.float32)) for rows in _chunks(weight)])


def _chunks(weight: Tensor) -> tuple[Tensor, ...]:
    return weight.split(max(1, WEIGHTS_AT_ONCE // weight.shape[1]))
