"""compressed-tensors' pack-quantized layout, which is GPTQ's transposed, with zero-points as they are.

weight_packed      int32 [outputs, inputs * bits / 32]
weight_scale       float [outputs, groups]
weight_shape       int64 [2]
weight_zero_point  int32 [outputs * bits / 32, groups], if asymmetric
weight_g_idx       int32 [inputs], with act-order
"""

import torch
from torch import Tensor

from halfbyte.kernels.packing import packed_length, unpack_bits
from halfbyte.kernels.weight import SUPPORTED_BITS, QuantizedWeight
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.formats.format import FLOAT_TYPES, LazyLinear, LinearName, QuantizeConfig
from halfbyte.loaders.formats.groups import find_groups
from halfbyte.loaders.tensors import TensorStore


def find(store: TensorStore, linear: LinearName, config: QuantizeConfig) -> LazyLinear | None:
    name, outputs, inputs = linear.name, linear.out_features, linear.in_features
    if f"{name}.weight_packed" not in store and f"{name}.weight_shape" not in store:
        return None
    config.require_known()
    if config.raw.get("transform_config"):
        raise LoadError(
            f"{config.raw.source} has a transform_config, which halfbyte does not apply; "
            "choose a copy of the model that was quantized without one"
        )
    widths = {packed_length(inputs, bits): bits for bits in SUPPORTED_BITS}
    bits = widths.get((0, *store[f"{name}.weight_packed"].shape)[-1], config.bits or 4)
    words = store.expect(f"{name}.weight_packed", outputs, packed_length(inputs, bits), dtypes=[torch.int32])
    shape = store.expect(f"{name}.weight_shape", 2, dtypes=[torch.int32, torch.int64]).read().tolist()
    if shape != [outputs, inputs]:
        raise LoadError(
            f"{store.path}: {name}.weight_shape is {shape}, but config.json calls for {[outputs, inputs]}; "
            "check that both come from the same model"
        )
    groups = max((1, *store[f"{name}.weight_scale"].shape)[-1], 1)
    scales = store.expect(f"{name}.weight_scale", outputs, groups, dtypes=FLOAT_TYPES)
    zero_words = None
    if f"{name}.weight_zero_point" in store or _all_asymmetric(config):
        zero_shape = (packed_length(outputs, bits), groups)
        zero_words = store.expect(f"{name}.weight_zero_point", *zero_shape, dtypes=[torch.int32])
    group_size, order = find_groups(store, linear, groups, config, "weight_scale", "weight_g_idx")

    def zeros() -> Tensor:
        if zero_words is None:
            return torch.full((groups, outputs), 2 ** (bits - 1), dtype=torch.uint8)
        return unpack_bits(zero_words.read(), bits, outputs).T.contiguous()

    def read() -> QuantizedWeight:
        codes, group_scales = words.read().T.contiguous(), scales.read().T.contiguous()
        return QuantizedWeight(codes, group_scales, zeros(), bits, inputs, group_size, order)

    size = -1 if groups == 1 else group_size
    return LazyLinear("compressed-tensors", bits, size, order is not None, read, zeros)


def _all_asymmetric(config: QuantizeConfig) -> bool:
    """Whether every layer should have zero-points, so that one with none has lost them."""
    return bool(config.schemes) and not any(scheme.flag("symmetric", True) for scheme in config.schemes)
