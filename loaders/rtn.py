"""Round-to-nearest quantization with zero-points: it needs no text, so it can run while a model loads."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn import functional

from halfbyte.kernels.ops import Projection
from halfbyte.kernels.packing import pack_bits, packed_length
from halfbyte.kernels.weight import QuantizedWeight
from halfbyte.loaders.errors import LoadError

GROUP_SIZES = (128, 64, 32)
CHUNK_WEIGHTS = 1 << 18  # small enough that the search's many passes stay in the cache
SMALLEST_SCALE = 2.0**-24  # fp16's
# The shares of a group's range that the search tries. Fewer levels gain more from clipping the extremes.
RANGE_SHARES = {
    2: (1.0, 0.85, 0.7, 0.6, 0.5),
    3: (1.0, 0.93, 0.86, 0.79, 0.72),
    4: (1.04, 1.0, 0.97, 0.94, 0.91),
    8: (1.0,),
}


def fitting_group_size(widths: Iterable[int]) -> int:
    """The largest usual size that divides every width; if none does, the smallest, with a short group."""
    widths = set(widths)
    return next((size for size in GROUP_SIZES if all(width % size == 0 for width in widths)), GROUP_SIZES[-1])


def round_to_nearest(
    weight: Tensor, bits: int, group_size: int | None = None, search: bool = True
) -> QuantizedWeight:
    """Quantizes [outputs, inputs] asymmetrically. `group_size` -1 is per-channel; None picks one that fits.

    Raises ValueError if the weights are not finite.
    """
    outputs, inputs = weight.shape
    group_size = group_size or fitting_group_size([inputs])
    group_size = inputs if group_size == -1 else min(group_size, inputs)
    groups = -(-inputs // group_size)
    codes = weight.new_empty((packed_length(inputs, bits), outputs), dtype=torch.int32)
    scales = weight.new_empty((groups, outputs), dtype=torch.float16)
    zeros = weight.new_empty((groups, outputs), dtype=torch.uint8)
    step = max(1, CHUNK_WEIGHTS // inputs)
    for start in range(0, outputs, step):
        rows = slice(start, start + step)
        values = weight[rows].detach().float().contiguous()
        if padding := groups * group_size - inputs:
            values = functional.pad(values, (0, padding))  # zero is exact at any scale, so it changes nothing
        values = values.view(-1, group_size)
        scale, zero = _choose_grid(values, bits, RANGE_SHARES[bits] if search else (1.0,))
        levels = (values / scale).round_().add_(zero).clamp_(0, 2**bits - 1)
        codes[:, rows] = pack_rows(levels.view(-1, groups * group_size)[:, :inputs], bits)
        scales[:, rows], zeros[:, rows] = scale.view(-1, groups).T, zero.view(-1, groups).T
    return QuantizedWeight(codes, scales, zeros, bits, inputs, group_size)


def as_stored(sizes: Tensor) -> Tensor:
    """Positive numbers in fp16's precision, and never 0. Subnormal ones, whose steps are coarse, round up."""
    return (sizes + SMALLEST_SCALE / 2).clamp_(min=SMALLEST_SCALE).half().float()


def _choose_grid(values: Tensor, bits: int, shares: tuple[float, ...]) -> tuple[Tensor, Tensor]:
    """The scale and zero-point, each [groups, 1], that leave each row of `values` the least error."""
    top = 2**bits - 1
    low, high = values.amin(1, keepdim=True).clamp_(max=0), values.amax(1, keepdim=True).clamp_(min=0)
    # [shares, groups, 1]. Rounded to fp16 now, so that the codes are chosen for the scales as stored.
    scales = as_stored((high - low) * values.new_tensor(shares).view(-1, 1, 1).div_(top))
    zeros = (top / 2 - (high + low) / 2 / scales).round_().clamp_(0, top)  # centres the grid on the range
    if len(shares) == 1:
        return scales[0], zeros[0]
    errors, exact, levels = torch.empty_like(scales), torch.empty_like(values), torch.empty_like(values)
    for inverse, zero, error in zip(scales.reciprocal(), zeros, errors, strict=True):
        torch.mul(values, inverse, out=exact).add_(zero)
        torch.round(exact, out=levels).clamp_(0, top).sub_(exact)
        torch.linalg.vector_norm(levels, dim=1, keepdim=True, out=error)
    best = errors.mul_(scales).min(0, keepdim=True).indices
    return scales.gather(0, best)[0], zeros.gather(0, best)[0]


def pack_rows(levels: Tensor, bits: int) -> Tensor:
    """Whole floats, [outputs, inputs], as QuantizedWeight's codes."""
    codes = (
        levels.to(torch.int16).to(torch.uint8).contiguous()
    )  # torch vectorizes these two, not the direct cast
    if bits not in (4, 8) or codes.shape[1] * bits % 32:
        return pack_bits(codes.T, bits)
    if bits == 4:  # words are little-endian, so neighbouring bytes can be folded where they lie
        pairs = codes.view(torch.int16)
        codes = (pairs | (pairs >> 4)).to(torch.uint8)
    return codes.view(torch.int32).T


def round_projection(part: Projection, bits: int, group_size: int | None, search: bool = True) -> Projection:
    """The projection with a float weight rounded. One that is already quantized stays as it is."""
    if isinstance(part.weight, QuantizedWeight):
        return part
    with naming_bad_weights():
        return Projection(round_to_nearest(part.weight, bits, group_size, search), part.bias)


@contextmanager
def naming_bad_weights() -> Iterator[None]:
    """Turns a rounding's ValueError into what the user is told."""
    try:
        yield
    except ValueError as error:
        raise LoadError(
            "the model has weights that are not finite, or far too large; download it again"
        ) from error
