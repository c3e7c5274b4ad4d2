"""Decodes a stored matrix into a QuantizedWeight. It only moves bits, so no value changes."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import ModuleType

import numpy as np
import torch
from numpy.typing import NDArray

from halfbyte.kernels.bit_moves import Record
from halfbyte.kernels.cpu.backend import load_native
from halfbyte.kernels.errors import BackendError
from halfbyte.kernels.weight import QuantizedWeight, held_bits
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.formats.ggml.grid_types import GRID_TYPES
from halfbyte.loaders.formats.ggml.scalar_types import SCALAR_TYPES
from halfbyte.loaders.ggml_types import GgmlType
from halfbyte.loaders.tensors import LazyTensor

logger = logging.getLogger(__name__)

# A chunk is decoded while it is still in the cache from being read, and fills whole lines of the outputs.
CHUNK_BYTES = 1 << 20
ROW_MULTIPLE = 128


class Decoder:
    """One type's description, compiled."""

    def __init__(self, ggml_type: GgmlType) -> None:
        record = Record(ggml_type.block_bytes)
        block = {**SCALAR_TYPES, **GRID_TYPES}[ggml_type.name](record)
        present = block.tensors()
        outputs = {name: bits for name, (bits, _) in present.items()}
        self._type, self._block = ggml_type, block
        self._dtypes = {name: dtype for name, (_, dtype) in present.items()}
        self._moves = record.compile(list(outputs.values()))
        self._block_groups = ggml_type.block_values // block.group_size // len(outputs["scales"])
        self.bits, self.group_size = block.codes.shape[1], block.group_size
        self.scale_bits = sum(bits.size for bits in outputs.values()) / ggml_type.block_values - self.bits
        saved = 8 / self.group_size if block.levels_fit_nibbles else 0  # the two levels then share a byte
        self.narrow_bits = held_bits(self.bits, True, block.table) + self.scale_bits - saved

    def read(self, stored: LazyTensor, gain: float = 1.0) -> QuantizedWeight:
        """The matrix times `gain`. Raises ValueError if its scales are not finite."""
        rows, inputs = stored.shape
        outputs = self._moves.empty_outputs(inputs // self._type.block_values, rows)
        row_bytes = self._type.row_bytes(inputs)
        read_rows, native = _row_reader(stored, row_bytes), native_module()
        step = ROW_MULTIPLE * max(1, CHUNK_BYTES // (ROW_MULTIPLE * row_bytes))

        def decode(first: int) -> None:
            self._moves.run(read_rows(first, min(first + step, rows)), outputs, first, native)

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(decode, range(0, rows, step)))
        tensors = {
            name: torch.from_numpy(output).view(dtype)
            for (name, dtype), output in zip(self._dtypes.items(), outputs, strict=True)
        }
        return QuantizedWeight(
            codes=tensors["codes"],
            scales=tensors["scales"],
            zeros=None,
            bits=self.bits,
            in_features=inputs,
            group_size=self.group_size,
            table=self._block.table,
            block_groups=self._block_groups,
            subscales=tensors.get("subscales"),
            offsets=tensors.get("offsets"),
            suboffsets=tensors.get("suboffsets"),
            gain=self._block.gain * gain,
        )


@cache
def decoder_of(ggml_type: GgmlType) -> Decoder:
    return Decoder(ggml_type)


def _row_reader(stored: LazyTensor, row_bytes: int) -> Callable[[int, int], NDArray[np.uint8]]:
    """Gives the rows from a start to a stop. Only a matrix whose rows were reordered is held whole."""
    if stored.location is None:
        whole = stored.read().contiguous().numpy()
        return lambda start, stop: whole[start:stop]
    path, offset = stored.location

    def read(start: int, stop: int) -> NDArray[np.uint8]:
        rows = np.empty((stop - start, row_bytes), np.uint8)
        try:
            with path.open("rb") as file:
                file.seek(offset + start * row_bytes)
                if file.readinto(rows.data) != rows.size:
                    raise LoadError(f"{path} ends inside a tensor; download it again")
        except OSError as error:
            raise LoadError(f"cannot read {path}: {error.strerror}") from error
        return rows

    return read


@cache
def native_module() -> ModuleType | None:
    try:
        return load_native()
    except BackendError as error:
        logger.warning("Moving the weights' bits with numpy, which is several times slower: %s", error)
        return None
