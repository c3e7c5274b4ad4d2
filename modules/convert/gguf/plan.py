"""What a model's GGUF will hold, known before any matrix is read or any type is chosen."""

import logging
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import torch
from gguf import GGUF_DEFAULT_ALIGNMENT, GGUFValue, GGUFWriter
from torch import Tensor

from halfbyte.loaders.blocks import SelfAttention
from halfbyte.loaders.checkpoints.native import NativeCheckpoint
from halfbyte.loaders.formats.format import LinearName
from halfbyte.loaders.ggml_types import TYPES_BY_NAME, GgmlType
from halfbyte.loaders.sources.gguf.shards import read_shards
from halfbyte.modules.convert.gguf.architectures import TARGETS, architecture_of
from halfbyte.modules.convert.gguf.keys import file_keys, header_bytes, kept_settings
from halfbyte.modules.convert.gguf.read_back import read_back
from halfbyte.modules.convert.gguf.settings import FileSettings, blocks_of, file_settings
from halfbyte.modules.convert.gguf.tensors import FileTensor, LinearTensor, TensorPlanner
from halfbyte.modules.convert.towers import report_left_out

logger = logging.getLogger(__name__)

TOKEN_TABLE = "token_embd.weight"
# The linears that llama-quantize leaves alone: in F32, and the last in 16 bits.
IN_F32, IN_16_BITS = ("ffn_gate_inp.weight", "position_embd.weight"), "per_layer_model_proj.weight"


@dataclass(frozen=True, slots=True, eq=False)
class FileMatrix:
    """What gets one type: a tensor, or the few that are cut from one linear. No linear is in two."""

    name: str  # the first of `tensors`
    inputs: int
    weights: int  # how many the file holds
    # The checkpoint's linears or tables. A tied pair that is stored twice is both, and the head is written.
    linears: tuple[LinearName, ...]
    columns: Tensor | None  # the file's column j is the checkpoint's input columns[j]; None is in order
    tensors: tuple[str, ...]


@dataclass(frozen=True, slots=True, eq=False)
class FilePlan:
    checkpoint: NativeCheckpoint
    settings: FileSettings
    keys: Mapping[str, GGUFValue]
    tensors: tuple[FileTensor, ...]  # in the file's order
    matrices: tuple[FileMatrix, ...]  # those that llama-quantize would quantize
    header_bytes: int

    def size(self, types: Mapping[str, str]) -> int:
        """The file's bytes, given the name of a GGML type for each matrix."""
        own = self.tensor_types(types)
        sizes = (self.header_bytes, *(own[one.name].row_bytes(math.prod(one.shape)) for one in self.tensors))
        return sum(GGUFWriter.ggml_pad(size, GGUF_DEFAULT_ALIGNMENT) for size in sizes)

    def tensor_types(self, types: Mapping[str, str]) -> dict[str, GgmlType]:
        """Every tensor's type. Raises ValueError for one whose blocks do not divide its matrix's rows."""
        names = dict.fromkeys((tensor.name for tensor in self.tensors), "F32")
        if IN_16_BITS in names and not TYPES_BY_NAME[types[TOKEN_TABLE]].quantized:
            names[IN_16_BITS] = types[TOKEN_TABLE]
        elif IN_16_BITS in names:
            table = self.checkpoint.store[f"{self.checkpoint.token_table}.weight"]
            names[IN_16_BITS] = "BF16" if table.dtype == torch.bfloat16 else "F16"
        for matrix in self.matrices:
            if matrix.inputs % TYPES_BY_NAME[types[matrix.name]].block_values:
                raise ValueError(
                    f"{matrix.name} has {matrix.inputs} inputs, which {types[matrix.name]} cannot"
                )
            names |= dict.fromkeys(matrix.tensors, types[matrix.name])
        return {name: TYPES_BY_NAME[type_name] for name, type_name in names.items()}


def plan_file(checkpoint: NativeCheckpoint) -> FilePlan:
    """Raises ConvertError for a model or a tokenizer that llama.cpp would not run alike.

    It reads only biases, and a tied pair that is stored twice.
    """
    source = read_shards(checkpoint.source.path)[0] if checkpoint.source.format == "gguf" else None
    settings = file_settings(checkpoint, architecture_of(checkpoint, source.architecture if source else None))
    settings = replace(settings, keys=kept_settings(source) | settings.keys)
    planner = TensorPlanner(checkpoint, settings, read_back(checkpoint, settings))
    tensors = tuple(planner.tensors())
    if planner.is_tied:
        tensors = tuple(_with_head(tensor, checkpoint.head) for tensor in tensors)
    keys = file_keys(checkpoint, settings, source)
    report_left_out(checkpoint)
    _report_window(checkpoint, settings.architecture)
    matrices = _matrices(tensors, checkpoint, tied=planner.is_tied)
    return FilePlan(checkpoint, settings, keys, tensors, matrices, header_bytes(keys, tensors))


def _with_head(tensor: FileTensor, head: LinearName) -> FileTensor:
    if not (isinstance(tensor, LinearTensor) and tensor.name == TOKEN_TABLE):
        return tensor
    return replace(tensor, parts=(replace(tensor.parts[0], linears=(head,)),))


def _matrices(
    tensors: Iterable[FileTensor], checkpoint: NativeCheckpoint, *, tied: bool
) -> tuple[FileMatrix, ...]:
    groups: dict[LinearName, list[LinearTensor]] = {}
    for tensor in tensors:
        is_matrix = isinstance(tensor, LinearTensor) and not tensor.is_bias and tensor.shape[:-1] != (1,)
        if is_matrix and not tensor.name.endswith((*IN_F32, IN_16_BITS)):
            assert isinstance(tensor, LinearTensor)
            groups.setdefault(tensor.linears[0], []).append(tensor)
    matrices = []
    for first, *others in groups.values():
        linears = [linear for tensor in (first, *others) for linear in tensor.linears]
        if tied and first.name == TOKEN_TABLE:
            linears.insert(0, replace(checkpoint.head, name=checkpoint.token_table))
        matrices.append(
            FileMatrix(
                name=first.name,
                inputs=first.shape[-1],
                weights=sum(math.prod(tensor.shape) for tensor in (first, *others)),
                linears=tuple(dict.fromkeys(linears)),
                columns=None if first.columns is None else torch.from_numpy(first.columns),
                tensors=tuple(tensor.name for tensor in (first, *others)),
            )
        )
    return tuple(matrices)


def _report_window(checkpoint: NativeCheckpoint, architecture: str) -> None:
    window = max(mixer.sliding_window or 0 for mixer in blocks_of(checkpoint.spec, SelfAttention))
    if 0 < window < checkpoint.spec.max_position_embeddings and not TARGETS[architecture].window_period:
        logger.warning(
            "llama.cpp does not apply this model's sliding window, so its results differ past %d tokens",
            window,
        )
