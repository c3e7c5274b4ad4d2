"""Unquantized weights."""

import torch
from torch import Tensor

from halfbyte.loaders.formats.format import FLOAT_TYPES, LazyLinear, LinearName, QuantizeConfig
from halfbyte.loaders.tensors import TensorStore


def to_16_bits(tensor: Tensor) -> Tensor:
    """The tensor in 16 bits. Wider floats become fp16, or bf16 if fp16 would overflow."""
    if tensor.element_size() == 2:
        return tensor
    lowest, highest = tensor.aminmax()
    fits = max(-lowest.item(), highest.item()) <= torch.finfo(torch.float16).max
    return tensor.to(torch.float16 if fits else torch.bfloat16)


def require_finite(tensor: Tensor) -> Tensor:
    """The tensor, or ValueError if it is not all finite. Its extremes show that without a large mask."""
    if tensor.numel() and not torch.stack(tensor.aminmax()).isfinite().all():
        raise ValueError("its values are not all finite")
    return tensor


def find(store: TensorStore, linear: LinearName, config: QuantizeConfig) -> LazyLinear | None:
    name = f"{linear.name}.weight"
    if name not in store:
        return None
    if store[name].dtype not in FLOAT_TYPES:  # FP8, NVFP4 and bitsandbytes keep the tensor's name
        config.require_known()
    shape = (linear.out_features, linear.in_features)
    stored = store.expect(name, *(shape[::-1] if linear.transposed else shape), dtypes=FLOAT_TYPES)

    def read() -> Tensor:
        weight = to_16_bits(require_finite(stored.read()))
        return weight.T.contiguous() if linear.transposed else weight

    return LazyLinear("float", 16, None, False, read)
