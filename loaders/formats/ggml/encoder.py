"""Encodes a QuantizedWeight as a GGML type's blocks, by running that type's description backwards."""

from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halfbyte.kernels.bit_moves import ONE, ZERO, Bits, Record
from halfbyte.kernels.weight import QuantizedWeight
from halfbyte.loaders.formats.ggml.decoder import CHUNK_BYTES, native_module
from halfbyte.loaders.formats.ggml.scalar_types import SCALAR_TYPES
from halfbyte.loaders.ggml_types import GgmlType

ENCODED_TYPES = (
    *("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"),
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
    *("IQ4_NL", "IQ4_XS", "MXFP4"),
)
ROW_MULTIPLE = 32
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32}  # by their bytes


class Encoder:
    """Its records are a block's fields side by side, and its results are the stored block's words."""

    def __init__(self, ggml_type: GgmlType) -> None:
        if ggml_type.name not in ENCODED_TYPES:
            raise ValueError(f"halfbyte does not write {ggml_type.name}")
        (stored,) = Record(ggml_type.block_bytes).split(ggml_type.block_bytes)
        self._type, self._block = ggml_type, SCALAR_TYPES[ggml_type.name](Record(ggml_type.block_bytes))
        self._fields = self._block.tensors()
        names = np.concatenate([bits.ravel() for bits, _ in self._fields.values()])
        # A record's size is rounded up to whole words, so that each field can be viewed in its own type.
        self._record_bytes = -(-len(names) // 32) * 4
        record = Record(self._record_bytes)
        (own,) = record.split(self._record_bytes)
        # A name's lowest bit says that the bit is inverted, which holds both ways.
        origins = {
            name & ~1: place ^ (name & 1) for name, place in zip(names.tolist(), own.flat, strict=False)
        }
        bits = [origins.get(name, ZERO) for name in stored.flat]
        self._moves = record.compile([np.array(bits + [ZERO] * (-len(bits) % 32)).reshape(-1, 32)])

    def encode(self, weight: QuantizedWeight) -> NDArray[np.uint8]:
        """[outputs, row bytes]. Raises ValueError unless the weight has the fields that the decoder gives."""
        self._check(weight)
        rows, blocks = weight.out_features, weight.in_features // self._type.block_values
        stored = np.empty((rows, blocks, self._type.block_bytes), np.uint8)
        tensors = [_as_integers(getattr(weight, name)).reshape(blocks, -1, rows) for name in self._fields]
        step = ROW_MULTIPLE * max(1, CHUNK_BYTES // (4 * ROW_MULTIPLE * blocks * self._record_bytes))
        for first in range(0, rows, step):
            chunk = slice(first, first + step)
            stored[chunk] = self._blocks([tensor[..., chunk] for tensor in tensors])
        if self._type.name == "MXFP4":  # the decoder looks its scale up, so no bit of that is a stored one
            stored[..., 0] = _exponents(weight.scales).T.numpy()
        return stored.reshape(rows, -1)

    def _blocks(self, fields: list[np.ndarray]) -> NDArray[np.uint8]:
        """[rows, blocks, block bytes], from fields that are each [blocks, values, rows]."""
        blocks, _, rows = fields[0].shape
        records, start = np.zeros((rows, blocks, self._record_bytes), np.uint8), 0
        for field in fields:
            end = start + field.shape[1] * field.itemsize
            records[..., start:end].view(field.dtype)[:] = field.transpose(2, 0, 1)
            start = end
        (words,) = self._moves.empty_outputs(blocks, rows)
        self._moves.run(records.reshape(rows, -1), [words], 0, native_module())
        return (
            np.ascontiguousarray(words.T)
            .view(np.uint8)
            .reshape(rows, blocks, -1)[..., : self._type.block_bytes]
        )

    def _check(self, weight: QuantizedWeight) -> None:
        block, name = self._block, self._type.name
        blocks, rest = divmod(weight.in_features, self._type.block_values)
        expected = {field: (blocks * len(bits), dtype) for field, (bits, dtype) in self._fields.items()}
        found = {field: (len(tensor), tensor.dtype) for field, tensor in weight.tensors().items()}
        grid = weight.table, weight.group_size, weight.gain
        if rest or found != expected or grid != (block.table, block.group_size, block.gain):
            raise ValueError(f"the weight does not have the table, groups and scales of {name}")
        for field in {"subscales", "suboffsets"} & self._fields.keys():
            lowest, highest = _range(self._fields[field][0][0])
            least, most = getattr(weight, field).aminmax()
            if least < lowest or most > highest:
                raise ValueError(f"the {field} of {name} must be from {lowest} to {highest}")


@cache
def encoder_of(ggml_type: GgmlType) -> Encoder:
    return Encoder(ggml_type)


def _as_integers(tensor: Tensor) -> np.ndarray:
    return tensor.detach().cpu().view(INTEGERS[tensor.element_size()]).numpy()


def _range(byte: Bits) -> tuple[int, int]:
    """The values of a signed byte whose high bits are zeros, or copies of its sign."""
    width = len(set(byte.tolist()) - {ZERO, ONE})
    return (0, 2**width - 1) if byte[-1] == ZERO else (-(2 ** (width - 1)), 2 ** (width - 1) - 1)


def _exponents(scales: Tensor) -> Tensor:
    """MXFP4's bytes, each of which stands for 2 ** (byte - 128)."""
    fractions, powers = scales.double().frexp()
    if (fractions != 0.5).any() or powers.min() < -127 or powers.max() > 127:
        raise ValueError("the scales of MXFP4 must be powers of two")
    return (powers + 127).to(torch.uint8)
