"""GPTQ with packed zero-points, as later GPTQ-for-LLaMa, AutoGPTQ, Optimum and GPTQModel write it.

qweight  int32 [inputs * bits / 32, outputs]
qzeros   int32 [groups, outputs * bits / 32]
scales   float [groups, outputs]
g_idx    int32 [inputs], absent from the earliest files
"""

import re

import torch
from torch import Tensor

from halfbyte.kernels.packing import packed_length, unpack_bits
from halfbyte.kernels.weight import SUPPORTED_BITS, QuantizedWeight
from halfbyte.loaders.formats.format import FLOAT_TYPES, LazyLinear, LinearName, QuantizeConfig
from halfbyte.loaders.formats.groups import find_groups
from halfbyte.loaders.tensors import TensorStore

# What GPTQModel subtracts from successive words, by bits: a 1 in each field, except at 3 bits.
GPTQMODEL_WORDS = {
    2: (0x55555555,),
    3: (0x24924924, 0x92492492, 0x49249249),
    4: (0x11111111,),
    8: (0x01010101,),
}


def find(store: TensorStore, linear: LinearName, config: QuantizeConfig) -> LazyLinear | None:
    name, outputs, inputs = linear.name, linear.out_features, linear.in_features
    if f"{name}.qweight" not in store and f"{name}.qzeros" not in store:
        return None
    config.require_known()
    bits = packed_bits(store, linear)
    groups = max((*store[f"{name}.scales"].shape, 1)[0], 1)
    scales = store.expect(f"{name}.scales", groups, outputs, dtypes=FLOAT_TYPES)
    zero_words = store.expect(f"{name}.qzeros", groups, packed_length(outputs, bits), dtypes=[torch.int32])
    group_size, group_index = find_groups(store, linear, groups, config, "scales", "g_idx")
    act_order = group_index is not None

    def zeros() -> Tensor:
        return zero_points(zero_words.read(), bits, outputs, config)

    def read() -> QuantizedWeight:
        order = store[f"{name}.g_idx"].read() if act_order else None
        codes = store[f"{name}.qweight"].read()
        return QuantizedWeight(codes, scales.read(), zeros(), bits, inputs, group_size, order)

    format_name = "gptq_v2" if config.is_v2 else "gptq"
    return LazyLinear(format_name, bits, -1 if groups == 1 else group_size, act_order, read, zeros)


def packed_bits(store: TensorStore, linear: LinearName) -> int:
    """The bits a weight, from how many words hold the layer's inputs."""
    name = f"{linear.name}.qweight"
    for bits in SUPPORTED_BITS:
        shape = (packed_length(linear.in_features, bits), linear.out_features)
        if store[name].shape == shape or store[name].dtype != torch.int32:
            store.expect(name, *shape, dtypes=[torch.int32])
            return bits
    raise store.mismatch(
        name, f"{linear.in_features} inputs of 2, 3, 4 or 8 bits by {linear.out_features} outputs"
    )


def zero_points(words: Tensor, bits: int, outputs: int, config: QuantizeConfig) -> Tensor:
    """uint8 [groups, outputs]. v2 stores them as they are; v1 stores one less, in one of several ways."""
    add_to_fields = not config.is_v2
    if add_to_fields and (version := _gptqmodel_version(config)):
        # GPTQModel subtracts from whole words, so a zero-point of 0 borrows from its neighbour.
        assumed_bits = config.bits or bits if version < (7, 3, 2) else bits
        if assumed_bits in GPTQMODEL_WORDS and (assumed_bits != 3 or version < (7,)):
            pattern = torch.tensor(GPTQMODEL_WORDS[assumed_bits])
            words = (words + pattern[torch.arange(words.shape[1]) % len(pattern)]).to(torch.int32)
            add_to_fields = False
        elif assumed_bits != bits:
            raise ValueError(
                f"this GPTQModel version stored {bits}-bit zero-points as {assumed_bits}-bit ones"
            )
    fields = unpack_bits(words.T, bits, outputs).T.contiguous()
    return (fields + 1) & (2**bits - 1) if add_to_fields else fields


def _gptqmodel_version(config: QuantizeConfig) -> tuple[int, ...] | None:
    for entry in config.raw.section("meta").items("quantizer"):
        if match := re.match(r"gptqmodel:v?(\d+(?:\.\d+)*)", str(entry), re.IGNORECASE):
            return tuple(map(int, match[1].split(".")))
    return None
