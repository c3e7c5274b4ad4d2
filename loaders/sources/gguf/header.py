"""The header of one GGUF file: its metadata, and where its tensors lie. It imports no torch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from halfbyte.loaders.config import read_file
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.ggml_types import FILE_TYPES, GGML_TYPES, GgmlType, describe_unread_type
from halfbyte.loaders.sources.gguf.cursor import Cursor, damaged, open_cursor, shown
from halfbyte.loaders.sources.gguf.metadata import MAX_NAME_BYTES, Metadata, read_metadata

MAGIC = b"GGUF"
GGML_MAGICS = (b"lmgg", b"fmgg", b"tjgg", b"algg")  # the formats before GGUF
MAX_KEYS = 16384
MAX_TENSORS = 32768  # the largest models have about 2,000
MAX_RANK = 4
DEFAULT_ALIGNMENT = 32
LEAST_KEY_BYTES, LEAST_TENSOR_BYTES = 13, 24

Kind = Literal["model", "projector", "adapter", "imatrix", "vocabulary"]


@dataclass(frozen=True, slots=True)
class TensorEntry:
    shape: tuple[int, ...]  # outputs first, as in torch; the file lists inputs first
    type: GgmlType
    path: Path
    offset: int  # from the start of the file

    @property
    def nbytes(self) -> int:
        return self.type.row_bytes(math.prod(self.shape))


@dataclass(frozen=True, slots=True)
class Header:
    """What a file says of itself. The properties read no array, and give None for a wrong value."""

    path: Path
    metadata: Metadata
    tensors: Mapping[str, TensorEntry]
    file_bytes: int

    @property
    def architecture(self) -> str | None:
        return self.metadata.text("general.architecture")

    @property
    def file_type(self) -> str | None:
        """The name of the mix of types, such as Q4_K_M."""
        file_type = self.metadata.integer("general.file_type")
        return None if file_type is None else FILE_TYPES.get(file_type)

    @property
    def context_length(self) -> int | None:
        return self.metadata.integer(f"{self.architecture}.context_length")

    @property
    def kind(self) -> Kind:
        stated = self.metadata.text("general.type")
        if stated == "mmproj" or self.architecture == "clip":
            return "projector"
        if stated == "adapter":
            return "adapter"
        if stated == "imatrix":
            return "imatrix"
        # The first shard of a split may hold the metadata alone.
        return "model" if self.tensors or self.metadata.integer("split.tensors.count") else "vocabulary"


def read_header(path: Path) -> Header:
    """One file's header, once every tensor is known to lie within the file and apart from the others."""
    with open_cursor(path) as cursor:
        _check_magic(path)
        _, version, tensor_count, key_count = cursor.numbers("4sIQQ", "a header")
        _check_version(path, version)
        for count, least_bytes, limit, what in (
            (key_count, LEAST_KEY_BYTES, MAX_KEYS, "keys"),
            (tensor_count, LEAST_TENSOR_BYTES, MAX_TENSORS, "tensors"),
        ):
            cursor.require(count * least_bytes, f"{count:,} {what}")
            if count > limit:
                raise damaged(path, f"it lists {count:,} {what}, and the limit is {limit:,}")
        metadata = read_metadata(cursor, key_count)
        tensors = _read_tensors(cursor, tensor_count, _alignment(path, metadata))
    _check_extents(path, tensors, cursor.file_bytes)
    return Header(path, metadata, tensors, cursor.file_bytes)


def read_leading_keys(path: Path) -> Metadata:
    """The keys before the vocabulary, which is most of a header. Writers put the settings there."""
    with open_cursor(path) as cursor:
        _check_magic(path)
        key_count = cursor.numbers("4sIQQ", "a header")[-1]
        return read_metadata(cursor, min(key_count, MAX_KEYS), until="tokenizer.ggml.tokens")


def _check_magic(path: Path) -> None:
    start = read_file(path, 64)
    if MAGIC.startswith(start[:4]):
        return
    if start.startswith(GGML_MAGICS):
        raise LoadError(f"{path} is in the GGML format that came before GGUF; get the model as a GGUF")
    if start.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"<"):
        raise LoadError(f"{path} is a web page, not a model; download the file itself, and not its page")
    raise LoadError(f"{path} is not a GGUF file: it starts with {start[:16]!r}; download it again")


def _check_version(path: Path, version: int) -> None:
    if version in (1 << 24, 2 << 24, 3 << 24):
        raise LoadError(f"{path} is a big-endian GGUF; get the usual little-endian file")
    if version not in (2, 3):
        raise LoadError(f"{path} is GGUF version {version}; get a file of version 2 or 3")


def _alignment(path: Path, metadata: Metadata) -> int:
    if "general.alignment" not in metadata:
        return DEFAULT_ALIGNMENT
    alignment = metadata.integer("general.alignment")
    if alignment is None or alignment < 1 or alignment.bit_count() != 1:
        raise damaged(path, "general.alignment is not a power of two")
    return alignment


def _read_tensors(cursor: Cursor, count: int, alignment: int) -> dict[str, TensorEntry]:
    tensors: dict[str, TensorEntry] = {}
    for index in range(count):
        name = cursor.string(f"the name of tensor {index + 1}", MAX_NAME_BYTES)
        if name in tensors:
            raise damaged(cursor.path, f"it has the tensor {shown(name)} twice")
        tensors[name] = _read_entry(cursor, shown(name), alignment)
    data_start = cursor.position + -cursor.position % alignment
    return {name: replace(entry, offset=data_start + entry.offset) for name, entry in tensors.items()}


def _read_entry(cursor: Cursor, name: str, alignment: int) -> TensorEntry:
    """A tensor's entry, whose offset is still from the start of the data."""
    path, what = cursor.path, f"the entry of {name}"
    (rank,) = cursor.numbers("I", what)
    if rank > MAX_RANK:
        raise damaged(path, f"{name} has {rank:,} dimensions, and the limit is {MAX_RANK}")
    *sizes, type_id, offset = cursor.numbers(f"{rank}qIQ", what)
    if type_id not in GGML_TYPES:
        raise LoadError(
            f"{path}: {name} has {describe_unread_type(type_id)}, which halfbyte does not read; "
            "get another quantization, such as Q4_K_M"
        )
    ggml_type, shape = GGML_TYPES[type_id], tuple(reversed(sizes)) or (1,)
    if min(shape) < 1:
        raise damaged(path, f"{name} has the shape {list(shape)}")
    if shape[-1] % ggml_type.block_values:
        blocks = f"whole {ggml_type.name} blocks of {ggml_type.block_values}"
        raise damaged(path, f"{name} has rows of {shape[-1]:,}, which are not {blocks}")
    if offset % alignment:
        raise damaged(path, f"{name} is not aligned to {alignment:,} bytes")
    return TensorEntry(shape, ggml_type, path, offset)


def _check_extents(path: Path, tensors: Mapping[str, TensorEntry], file_bytes: int) -> None:
    end, previous = 0, ""
    for name, entry in sorted(tensors.items(), key=lambda item: item[1].offset):
        if entry.offset < end:
            raise damaged(path, f"the tensors {shown(previous)} and {shown(name)} overlap")
        end, previous = entry.offset + entry.nbytes, name
    if end > file_bytes:
        raise LoadError(
            f"{path} is truncated: it has {file_bytes:,} bytes, and its tensors need {end:,}; "
            "download it again"
        )
