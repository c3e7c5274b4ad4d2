"""Marlin: symmetric 4-bit codes in the order in which a tensor core's threads take them.

B  int32 [inputs / 16, 2 * outputs]
s  fp16  [groups, outputs]

Both are rearrangements of GPTQ's tensors. With each index split into digits, most significant first:

input   tile, half (2), pair (4), odd (2)      a GPTQ word holds one half, and each of its bytes one pair
output  run, quarter (4), side (2), lane (8)
B       tile, run, lane, pair, quarter, and within the word odd, side, half
"""

import torch
from torch import Tensor

from halfbyte.kernels.weight import QuantizedWeight
from halfbyte.loaders.formats.format import FLOAT_TYPES, LazyLinear, LinearName, QuantizeConfig
from halfbyte.loaders.tensors import TensorStore

BITS = 4
ZERO_POINT = 8
GROUP_SIZE = 128
INPUT_MULTIPLE = 128
OUTPUT_MULTIPLE = 256
TILE = 16  # inputs
RUN = 64  # outputs


def find(store: TensorStore, linear: LinearName, config: QuantizeConfig) -> LazyLinear | None:
    name, outputs, inputs = linear.name, linear.out_features, linear.in_features
    if f"{name}.B" not in store and f"{name}.s" not in store:
        return None
    words = store.expect(f"{name}.B", inputs // TILE, 2 * outputs, dtypes=[torch.int32])
    if inputs % INPUT_MULTIPLE or outputs % RUN:
        raise store.mismatch(f"{name}.B", f"{inputs} inputs by {outputs} outputs, which Marlin cannot hold")
    groups = 1 if store[f"{name}.s"].shape[:1] == (1,) else inputs // GROUP_SIZE
    stored_scales = store.expect(f"{name}.s", groups, outputs, dtypes=FLOAT_TYPES)

    def zeros() -> Tensor:
        return torch.full((groups, outputs), ZERO_POINT, dtype=torch.uint8)

    def read() -> QuantizedWeight:
        codes, scales = unpack_codes(words.read()), swap_scales(stored_scales.read())
        return QuantizedWeight(codes, scales, zeros(), BITS, inputs, inputs // groups)

    return LazyLinear("marlin", BITS, -1 if groups == 1 else GROUP_SIZE, False, read, zeros)


def pack_codes(codes: Tensor) -> Tensor:
    """GPTQ's qweight as B."""
    tiles = len(codes) // 2
    digits = _swap_half_and_odd(codes).view(torch.uint8).view(tiles, 2, -1, 4, 2, 8, 4)
    return digits.permute(0, 2, 5, 6, 3, 1, 4).reshape(tiles, -1).view(torch.int32)


def unpack_codes(words: Tensor) -> Tensor:
    """B as GPTQ's qweight."""
    tiles = len(words)
    digits = words.view(torch.uint8).view(tiles, -1, 8, 4, 4, 2, 2)
    return _swap_half_and_odd(digits.permute(0, 5, 1, 4, 6, 2, 3).reshape(2 * tiles, -1).view(torch.int32))


def swap_scales(scales: Tensor) -> Tensor:
    """From the natural order to Marlin's, or back."""
    digits = (4, 4, 2) if len(scales) == 1 else (8, 8, 1)
    return scales.reshape(-1, *digits).transpose(1, 2).reshape(scales.shape)


def _swap_half_and_odd(codes: Tensor) -> Tensor:
    """Trades the high nibbles of each tile's first row of words for the low nibbles of its second."""
    first, second = codes[0::2], codes[1::2]
    difference = ((first >> 4) ^ second) & 0x0F0F0F0F
    return torch.stack([first ^ (difference << 4), second ^ difference], 1).flatten(0, 1).contiguous()
