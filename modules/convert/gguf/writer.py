"""Writes a planned GGUF, one linear at a time.

plan = plan_file(checkpoint)
with gguf_output(out, name, checkpoint.source.paths, force) as path:
    write_gguf(plan, path, mix(plan, "Q4_K_M"), weights_by_linear_name, file_type="Q4_K_M")
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np
import torch
from gguf import GGMLQuantizationType, GGUFValue, GGUFValueType, GGUFWriter
from torch import Tensor

from halfbyte.kernels.weight import QuantizedWeight, Weight
from halfbyte.loaders.checkpoints.native import NativeCheckpoint
from halfbyte.loaders.formats.floats import require_finite
from halfbyte.loaders.formats.format import LinearName
from halfbyte.loaders.formats.ggml.encoder import encoder_of
from halfbyte.loaders.ggml_types import FILE_TYPES, GgmlType
from halfbyte.loaders.progress import Report, silent
from halfbyte.loaders.sources.gguf_source import FLOATS
from halfbyte.modules.convert.gguf.keys import FILE_TYPE
from halfbyte.modules.convert.gguf.plan import FilePlan
from halfbyte.modules.convert.gguf.tensors import FileTensor, LinearTensor, PlainTensor
from halfbyte.modules.convert.output import ConvertError
from halfbyte.modules.convert.writer import dequantized


@dataclass(frozen=True, slots=True)
class _Stream:
    """What GGUFWriter needs of an array. Experts then pass one at a time, and a full disk keeps its errno."""

    nbytes: int
    chunks: Iterable[np.ndarray]

    def tofile(self, file: BinaryIO) -> None:
        written = sum(file.write(np.ascontiguousarray(chunk).data) for chunk in self.chunks)
        assert written == self.nbytes


def write_gguf(
    plan: FilePlan,
    path: Path,
    types: Mapping[str, str],
    replacements: Mapping[str, Weight],
    *,
    file_type: str,
    report: Report = silent,
) -> None:
    """Writes `plan.size(types)` bytes. `file_type` is the mix that the file states, such as Q4_K_M or F16.

    `replacements` is read as it is needed, and no value is kept. By `LinearName.name` it has matrices, with
    the checkpoint's order of rows and the file's order of columns; a quantized type needs one, with the
    fields that its decoder gives. By a name in `checkpoint.store` it has floats in place of the stored ones.
    """
    own_types, values = plan.tensor_types(types), _Values(plan.checkpoint, replacements)
    sizes = {one.name: own_types[one.name].row_bytes(math.prod(one.shape)) for one in plan.tensors}
    numbers = {name: number for number, name in FILE_TYPES.items()}
    with closing(GGUFWriter(path, plan.settings.architecture)) as writer:
        writer.kv_data = [{**plan.keys, FILE_TYPE: GGUFValue(numbers[file_type], GGUFValueType.UINT32)}]
        for tensor in plan.tensors:
            stored = GGMLQuantizationType[own_types[tensor.name].name]
            writer.add_tensor_info(
                tensor.name, tensor.shape, np.dtype(np.float32), sizes[tensor.name], stored
            )
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for done, tensor in enumerate(plan.tensors):
            report("Writing", done, len(plan.tensors))
            stream = _Stream(sizes[tensor.name], values.chunks(tensor, own_types[tensor.name]))
            writer.write_tensor_data(cast(np.ndarray, stream))
    report("Writing", len(plan.tensors), len(plan.tensors))


@dataclass(frozen=True, slots=True)
class _Values:
    checkpoint: NativeCheckpoint
    replacements: Mapping[str, Weight]

    def chunks(self, tensor: FileTensor, ggml_type: GgmlType) -> Iterator[np.ndarray]:
        """The tensor's stored bytes, an expert at a time."""
        if isinstance(tensor, PlainTensor):
            yield self._plain(tensor).numpy()
            return
        for part in tensor.parts:
            rows = [
                self._bias(linear).numpy() if tensor.is_bias else self._rows(linear, tensor, ggml_type)
                for linear in part.linears
            ]
            whole = rows[0] if len(rows) == 1 else np.concatenate(rows)
            yield whole if part.order is None else whole[part.order]

    def _floats(self, name: str) -> Tensor:
        """A tensor of the store, or what stands in for it."""
        if (values := self.replacements.get(name)) is None:
            with self.checkpoint.store.naming_damage(name):
                return require_finite(self.checkpoint.store[name].read())
        assert isinstance(values, Tensor) and values.numel() == math.prod(self.checkpoint.store[name].shape)
        return require_finite(values.detach().cpu()).reshape(self.checkpoint.store[name].shape)

    def _plain(self, tensor: PlainTensor) -> Tensor:
        source = tensor.source
        values = (self._floats(source) if isinstance(source, str) else torch.tensor(source)).float()
        values = values.reshape(tensor.shape)[slice(None) if tensor.order is None else tensor.order]
        if tensor.change == "plus_one":
            return values + 1
        return -values.exp() if tensor.change == "negative_exp" else values

    def _bias(self, linear: LinearName) -> Tensor:
        name = self.checkpoint.bias_name(linear)
        return (
            self._floats(name).float() if name in self.checkpoint.store else torch.zeros(linear.out_features)
        )

    def _rows(self, linear: LinearName, tensor: LinearTensor, ggml_type: GgmlType) -> np.ndarray:
        """uint8 [outputs, row bytes]."""
        weight = self.replacements.get(linear.name)
        if weight is None and linear == self.checkpoint.head and tensor.name == "token_embd.weight":
            weight = self.replacements.get(self.checkpoint.token_table)
        assert weight is None or weight.shape == (linear.out_features, linear.in_features)
        if ggml_type.quantized:
            if not isinstance(weight, QuantizedWeight):
                raise ValueError(f"{tensor.name} is {ggml_type.name}, but {linear.name} was not quantized")
            return encoder_of(ggml_type).encode(weight)
        dtype, columns = FLOATS[ggml_type.name], tensor.columns if weight is None else None
        weight = self._stored(linear) if weight is None else weight
        floats = (
            weight.detach().to("cpu", dtype) if isinstance(weight, Tensor) else dequantized(weight, dtype)
        )
        if not torch.stack(floats.aminmax()).isfinite().all():
            raise ConvertError(
                f"{linear.name} has weights that {ggml_type.name} cannot hold; use a wider type"
            )
        return (floats if columns is None else floats[:, columns]).contiguous().view(torch.uint8).numpy()

    def _stored(self, linear: LinearName) -> Weight:
        """Floats come from the store, since a loaded linear has only 16 bits."""
        checkpoint, name = self.checkpoint, f"{linear.name}.weight"
        found = checkpoint.linears.get(linear) or checkpoint.tables[linear]
        if found.group_size is None and name in checkpoint.store and checkpoint.is_plain(name):
            return self._floats(name).T if linear.transposed else self._floats(name)
        with checkpoint.store.naming_damage(linear.name):
            return found.read()
