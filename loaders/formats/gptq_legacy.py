"""The first GPTQ-for-LLaMa layout, of March 2023: no groups, and zero-points already times the scale."""

import torch
from torch import Tensor

from halfbyte.kernels.weight import QuantizedWeight
from halfbyte.loaders.formats.format import FLOAT_TYPES, LazyLinear, LinearName, QuantizeConfig
from halfbyte.loaders.formats.gptq import packed_bits
from halfbyte.loaders.tensors import TensorStore


def find(store: TensorStore, linear: LinearName, config: QuantizeConfig) -> LazyLinear | None:
    if f"{linear.name}.zeros" not in store:
        return None
    config.require_known()
    bits = packed_bits(store, linear)
    stored_scales = store.expect(f"{linear.name}.scales", linear.out_features, 1, dtypes=FLOAT_TYPES)
    stored_offsets = store.expect(f"{linear.name}.zeros", linear.out_features, 1, dtypes=FLOAT_TYPES)

    def zeros() -> Tensor:
        scales, offsets = stored_scales.read().view(1, -1), stored_offsets.read().view(1, -1)
        steps = torch.where(offsets == 0, 0, offsets.float() / scales.float())
        whole = steps.round().clamp(0, 2**bits - 1)
        # The slack allows for 8-bit files that were saved again in fp16.
        if not ((steps - whole).abs() < 0.3).all():
            raise ValueError("the zeros are not whole multiples of the scales")
        return whole.to(torch.uint8)

    def read() -> QuantizedWeight:
        codes, scales = store[f"{linear.name}.qweight"].read(), stored_scales.read().view(1, -1)
        inputs = linear.in_features
        return QuantizedWeight(codes, scales, zeros(), bits, inputs, group_size=inputs)

    return LazyLinear("gptq-legacy", bits, -1, False, read, zeros)
