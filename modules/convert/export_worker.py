"""What a worker process of a FasterTransformer export does. It imports no torch, so each stays small."""

import math
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.loaders.sources.fastertransformer_layout import ExportShape, Piece

CHUNK_VALUES = 1 << 20


@dataclass(frozen=True, slots=True)
class Region:
    """Where a row-major tensor lies in a file."""

    path: Path
    offset: int
    dtype: str

    def read(self, start: int, count: int) -> NDArray[Any]:
        """The values. bfloat16, which numpy lacks, comes as its bits."""
        dtype = np.dtype("uint16" if self.dtype == "bfloat16" else self.dtype)
        values = np.fromfile(self.path, dtype, count, offset=self.offset + start * dtype.itemsize)
        if len(values) < count:
            raise HalfbyteError(f"{self.path} ends inside a tensor; download it again")
        return values


def start_worker() -> None:
    """Has a worker ignore Ctrl-C, since its parent decides when to stop, and end with that parent."""

    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()


def write_piece(
    folder: Path, shape: ExportShape, piece: Piece, source: Region | NDArray[Any], dtype: str
) -> None:
    """Writes one tensor's files.

    It holds a tensor that is split whole, in its source's type, and any other a chunk at a time.
    """
    paths, count = [folder / name for name in piece.file_names(shape.ranks)], math.prod(piece.shape)
    if isinstance(source, Region) and piece.split == "whole":
        starts = range(0, count, CHUNK_VALUES)
        _write(paths[0], (source.read(at, min(CHUNK_VALUES, count - at)) for at in starts), piece, dtype)
        return
    values = source.read(0, count).reshape(piece.shape) if isinstance(source, Region) else source
    for path, part in zip(paths, shape.parts(piece, values), strict=True):
        step = max(1, CHUNK_VALUES * len(part) // part.size)
        # A copy in the source's order first, so that the transposition runs within the cache.
        _write(path, (part[at : at + step].copy("K") for at in range(0, len(part), step)), piece, dtype)


def cast(values: NDArray[Any], piece: Piece, dtype: str) -> NDArray[Any]:
    if values.dtype == np.uint16:
        values = (values.astype(np.uint32) << 16).view(np.float32)
    with np.errstate(over="ignore"):
        result = values.astype(dtype, order="C", copy=False)
    if np.isfinite(result).all():
        return result
    if np.isfinite(values).all():
        raise HalfbyteError(f"{piece.name} has values too large for fp16; add --dtype fp32")
    raise HalfbyteError(f"{piece.name} is damaged: its values are not all finite; download the model again")


def _write(path: Path, chunks: Iterable[NDArray[Any]], piece: Piece, dtype: str) -> None:
    with path.open("wb") as file:
        for chunk in chunks:
            file.write(cast(chunk, piece, dtype).data)
