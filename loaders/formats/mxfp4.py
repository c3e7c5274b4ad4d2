"""MXFP4 as gpt-oss has it: 4-bit floats in groups of 32 that share a power of two. Every value stays.

weight_blocks  uint8 [outputs, groups, 16], two neighbouring inputs in a byte, the first in the low bits
weight_scales  uint8 [outputs, groups], exponents with a bias of 127
"""

import torch

from halfbyte.kernels.weight import QuantizedWeight
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.formats.format import LazyLinear, LinearName, QuantizeConfig
from halfbyte.loaders.formats.ggml.scalar_types import FP4_DOUBLED
from halfbyte.loaders.tensors import TensorStore

GROUP_SIZE = 32
HALVED_POWERS = (*(2.0**power for power in range(-128, 127)), float("nan"))  # since the table is doubled


def shapes(outputs: int, inputs: int) -> dict[str, tuple[int, ...]]:
    groups = inputs // GROUP_SIZE
    return {"blocks": (outputs, groups, GROUP_SIZE // 2), "scales": (outputs, groups)}


def find(store: TensorStore, linear: LinearName, config: QuantizeConfig) -> LazyLinear | None:
    name, outputs, inputs = linear.name, linear.out_features, linear.in_features
    if f"{name}.weight_blocks" not in store:
        return None
    if inputs % GROUP_SIZE:
        raise LoadError(
            f"{store.path}: {name} is MXFP4, but its {inputs} inputs are not groups of {GROUP_SIZE}"
        )
    blocks, exponents = (
        store.expect(f"{name}.weight_{suffix}", *shape, dtypes=[torch.uint8])
        for suffix, shape in shapes(outputs, inputs).items()
    )

    def read() -> QuantizedWeight:
        codes = blocks.read().flatten(1).view(torch.int32).T.contiguous()
        scales = torch.tensor(HALVED_POWERS).bfloat16()[exponents.read().long()].T.contiguous()
        return QuantizedWeight(codes, scales, None, 4, inputs, GROUP_SIZE, table=FP4_DOUBLED)

    return LazyLinear("mxfp4", 4, GROUP_SIZE, False, read, scale_bits=16 / GROUP_SIZE)
