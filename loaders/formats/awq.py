"""AWQ's GEMM layout: 4-bit codes and zero-points, both packed along the outputs.

qweight  int32 [inputs, outputs / 8]
qzeros   int32 [groups, outputs / 8]
scales   float [groups, outputs]
"""

import logging
import re
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from halfbyte.kernels.packing import pack_bits
from halfbyte.kernels.weight import QuantizedWeight
from halfbyte.loaders.formats.floats import to_16_bits
from halfbyte.loaders.formats.format import FLOAT_TYPES, LazyLinear, LinearName, QuantizeConfig
from halfbyte.loaders.formats.groups import find_groups
from halfbyte.loaders.tensors import LazyTensor, TensorStore

logger = logging.getLogger(__name__)

NIBBLE_OF_OUTPUT = (0, 4, 1, 5, 2, 6, 3, 7)
ACTIVATION_SCALES = re.compile(r"(?P<mlp>.*\.)(act|gelu_impl)\.scales")


def find(store: TensorStore, linear: LinearName, config: QuantizeConfig) -> LazyLinear | None:
    name, outputs, inputs = linear.name, linear.out_features, linear.in_features
    if f"{name}.qweight" not in store:
        return None
    shape = store[f"{name}.qweight"].shape
    if shape[1:] != (outputs // 8,) and shape[:1] != (inputs,):  # a damaged layer still fits one way
        return None
    config.require_known()
    words = store.expect(f"{name}.qweight", inputs, -(-outputs // 8), dtypes=[torch.int32])
    groups = max((*store[f"{name}.scales"].shape, 1)[0], 1)
    scales = store.expect(f"{name}.scales", groups, outputs, dtypes=FLOAT_TYPES)
    zero_words = store.expect(f"{name}.qzeros", groups, words.shape[1], dtypes=[torch.int32])
    group_size, _ = find_groups(store, linear, groups, config, "scales")

    def zeros() -> Tensor:
        return torch.stack(list(_columns(zero_words.read())), 2).flatten(1)[:, :outputs].to(torch.uint8)

    def read() -> QuantizedWeight:
        codes = torch.stack([pack_bits(column, 4) for column in _columns(words.read())], 2).flatten(1)
        return QuantizedWeight(codes[:, :outputs], scales.read(), zeros(), 4, inputs, group_size)

    return LazyLinear("awq-gemm", 4, -1 if groups == 1 else group_size, False, read, zeros)


def _columns(words: Tensor) -> Iterator[Tensor]:
    """The values of outputs 0, 8, 16..., then those of outputs 1, 9, 17..., and so on."""
    return ((words >> 4 * nibble) & 15 for nibble in NIBBLE_OF_OUTPUT)


def fold_activation_scales(store: TensorStore, linears: dict[LinearName, LazyLinear]) -> set[str]:
    """Folds AWQ's activation scales into the linears that follow them.

    Without a gate, AWQ divides the activation's output by a vector, which the next linear takes in.

    A group's inputs then no longer share a scale, so that linear becomes floats. Gives the modules folded.
    """
    folded, widened = set(), 0
    for match in filter(None, map(ACTIVATION_SCALES.fullmatch, store)):
        if down := next((name for name in reversed(linears) if name.name.startswith(match["mlp"])), None):
            scales = store.expect(match[0], down.in_features, dtypes=FLOAT_TYPES)
            folded.add(match[0].removesuffix(".scales"))
            if (scales.read() != 1).any():
                linears[down] = LazyLinear("float", 16, None, False, partial(_divided, linears[down], scales))
                widened += 1
    if widened:
        logger.warning("%s scales its activations, so %d linears are held in 16 bits", store.path, widened)
    return folded


def _divided(stored: LazyLinear, scales: LazyTensor) -> Tensor:
    weight, divisors = stored.read(), scales.read().float()
    if not (divisors.isfinite() & (divisors != 0)).all():
        raise ValueError("the scales of its activation are not all finite and non-zero")
    floats = weight.dequantize() if isinstance(weight, QuantizedWeight) else weight
    return to_16_bits(floats / divisors).contiguous()
