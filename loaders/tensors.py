"""Reads single tensors from safetensors files and pickles.

Nothing is memory-mapped: a tensor is read into memory of its own, which is freed with it. So loading never
holds a file beside the repacked copy, and a file that changes later cannot crash a running model.
"""

import copy
import json
import pickle
import re
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from halfbyte.loaders.config import read_file
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.ggml_types import GgmlType

SAFETENSORS_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


@dataclass(frozen=True, slots=True)
class LazyTensor:
    dtype: torch.dtype
    shape: tuple[int, ...]
    read: Callable[[], Tensor]
    location: tuple[Path, int] | None = None  # its file and offset, if it lies there whole and row-major
    # For a GGUF's quantized matrix. `shape` then counts weights, and `read` gives uint8 [rows, row bytes].
    ggml_type: GgmlType | None = None


class TensorStore:
    """The tensors of one file or of a set of shards. Opening it reads only their names and shapes."""

    keeps_types = False  # each matrix's type was chosen for running it, so loading rounds none unasked

    def __init__(self, path: Path, shards: Sequence[Path]) -> None:
        self.path = path
        self.files = list(shards)
        self.file_bytes = 0
        self._tensors: dict[str, LazyTensor] = {}
        for shard in shards:
            start = read_file(shard, 64)
            is_safetensors = shard.suffix.lower() == ".safetensors" or start[8:10] == b'{"'
            self._tensors |= _list_safetensors(shard) if is_safetensors else _list_pickle(shard, start)
            self.file_bytes += shard.stat().st_size

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __getitem__(self, name: str) -> LazyTensor:
        if name not in self._tensors:
            raise LoadError(
                f"{self.path} has no tensor {name}; it is incomplete, or belongs to another model"
            )
        return self._tensors[name]

    @cached_property
    def suffixes(self) -> frozenset[str]:
        """The last parts of the tensors' names, such as `weight`."""
        return frozenset(name.rpartition(".")[2] for name in self._tensors)

    def replacing(self, removed: Collection[str], added: Mapping[str, LazyTensor]) -> Self:
        """The same files, with some of their tensors presented in another way."""
        view = copy.copy(self)
        vars(view).pop("suffixes", None)
        view._tensors = {name: one for name, one in self._tensors.items() if name not in removed} | dict(
            added
        )
        return view

    def name_in_file(self, name: str) -> str:
        """What the files call a tensor or a module, for a message."""
        return name

    def expect(self, name: str, *shape: int, dtypes: Sequence[torch.dtype]) -> LazyTensor:
        """The tensor, if it has this shape and one of these types."""
        tensor = self[name]
        if tensor.dtype not in dtypes:
            raise LoadError(f"{self.path}: {name} is stored as {tensor.dtype}, which halfbyte does not read")
        if tensor.shape != shape:
            raise self.mismatch(name, str(list(shape)))
        return tensor

    @contextmanager
    def naming_damage(self, module: str) -> Iterator[None]:
        """Turns the ValueError of values that make no sense into an error that says where they are."""
        try:
            yield
        except ValueError as error:
            name = self.name_in_file(module)
            raise LoadError(f"{self.path}: {name} is damaged: {error}; download it again") from error

    def mismatch(self, name: str, expected: str) -> LoadError:
        return LoadError(
            f"{self.path}: {name} has shape {list(self[name].shape)}, but config.json calls for {expected}; "
            "check that both come from the same model"
        )


def _damaged(path: Path, error: object) -> LoadError:
    reason = re.split(r"\. |\n", str(error))[0] or type(error).__name__
    return LoadError(f"{path} is truncated or damaged ({reason}); download it again")


def _read_range(path: Path, offset: int, layout: Tensor) -> Tensor:
    """The tensor whose first element is at `offset`, shaped and strided like the meta tensor `layout`."""
    if not layout.numel():
        return torch.empty(layout.shape, dtype=layout.dtype)
    last = sum((size - 1) * stride for size, stride in zip(layout.shape, layout.stride(), strict=True))
    data = torch.empty(last + 1, dtype=layout.dtype)
    try:
        with path.open("rb") as file:
            file.seek(offset)
            if file.readinto(data.view(torch.uint8).numpy().data) != data.nbytes:
                raise _damaged(path, "it ends inside a tensor")
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from error
    return data.as_strided(layout.shape, layout.stride()).contiguous()


def tensor_at(path: Path, offset: int, layout: Tensor) -> LazyTensor:
    """The tensor at an offset in a file. `layout` is a meta tensor with its shape, strides and type."""
    location = (path, offset) if layout.is_contiguous() else None
    return LazyTensor(layout.dtype, tuple(layout.shape), partial(_read_range, path, offset, layout), location)


def _list_safetensors(path: Path) -> dict[str, LazyTensor]:
    try:
        with safe_open(path, "numpy"), path.open("rb") as file:  # the library checks the header and the size
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            data_start = file.tell()
    except (SafetensorError, OSError) as error:
        raise _damaged(path, error) from error
    header.pop("__metadata__", None)
    tensors, layouts = {}, {}  # experts by the thousand share a few layouts
    for name, entry in header.items():
        if entry["dtype"] not in SAFETENSORS_TYPES:
            raise LoadError(f"{path}: {name} is stored as {entry['dtype']}, which halfbyte does not read")
        dtype, shape = key = SAFETENSORS_TYPES[entry["dtype"]], tuple(entry["shape"])
        if key not in layouts:
            layouts[key] = torch.empty(shape, dtype=dtype, device="meta")
        offset = data_start + entry["data_offsets"][0]
        tensors[name] = LazyTensor(
            dtype, shape, partial(_read_range, path, offset, layouts[key]), (path, offset)
        )
    return tensors


def _list_pickle(path: Path, start: bytes) -> dict[str, LazyTensor]:
    if not start.startswith((b"PK", b"\x80")):
        raise _damaged(path, "it is not a PyTorch file")
    if start.startswith(b"PK") and (offsets := _record_offsets(path)):
        layouts = _unpickle(path, "meta")
        # On the meta device torch notes where it expects each storage. Another zip tool may have moved them.
        starts = {
            name: getattr(t.untyped_storage(), "_checkpoint_offset", None) for name, t in layouts.items()
        }
        if all(offsets.get(starts[name]) == t.untyped_storage().nbytes() for name, t in layouts.items()):
            return {
                name: tensor_at(path, (starts[name] or 0) + int(t.storage_offset()) * t.element_size(), t)
                for name, t in layouts.items()
            }
    return _list_whole_pickle(path)


def _record_offsets(path: Path) -> dict[int | None, int]:
    """The offset and size of each uncompressed record of a zip archive."""
    offsets: dict[int | None, int] = {}
    try:
        with zipfile.ZipFile(path) as archive, path.open("rb") as file:
            for record in archive.infolist():
                if record.compress_type == zipfile.ZIP_STORED:
                    # A record's 30-byte header ends with the lengths of the two fields that precede its data.
                    file.seek(record.header_offset + 26)
                    fields = int.from_bytes(file.read(2), "little") + int.from_bytes(file.read(2), "little")
                    offsets[record.header_offset + 30 + fields] = record.file_size
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError) as error:
        raise _damaged(path, "its table of contents is unreadable") from error
    return offsets


def _list_whole_pickle(path: Path) -> dict[str, LazyTensor]:
    """The tensors of a file from before torch 1.6, which is read whole. A layer is let go once read."""
    held = _unpickle(path, "cpu")

    def read(name: str) -> Tensor:
        if name not in held:
            held.update(_unpickle(path, "cpu"))
        is_layer_matrix = held[name].ndim == 2 and re.search(r"\.\d+\.", name)
        return (held.pop(name) if is_layer_matrix else held[name]).contiguous()

    return {name: LazyTensor(t.dtype, tuple(t.shape), partial(read, name)) for name, t in held.items()}


def _unpickle(path: Path, device: str) -> dict[str, Tensor]:
    try:
        with warnings.catch_warnings(action="ignore"):
            state = torch.load(path, map_location=device, weights_only=True)
    except Exception as error:  # a damaged pickle can raise nearly anything
        if isinstance(error, pickle.UnpicklingError) and (code := re.search(r"GLOBAL (\S+)", str(error))):
            raise LoadError(
                f"{path} holds more than tensors ({code[1]}), and loading that could run code; "
                "get the model as safetensors or as a plain state dict"
            ) from error
        raise _damaged(path, error) from error
    if isinstance(state, dict):
        state = next(
            (state[key] for key in ("state_dict", "model") if isinstance(state.get(key), dict)), state
        )
        if tensors := {str(name): t.detach() for name, t in state.items() if isinstance(t, Tensor)}:
            return tensors
    raise LoadError(f"{path} holds no named tensors, so it is not a model's weights")
