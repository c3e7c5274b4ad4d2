"""Fetches a repository's files into a hidden folder, resumably.

The Hub client's `hf_hub_download` starts a cut-off file again from nothing, with Xet or without, and without
Xet it refuses a file over 50 GB. So each file is fetched here in byte ranges, which are appended to its
partial copy.
"""

import hashlib
import os
import shutil
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import BinaryIO

from huggingface_hub import RepoFile
from huggingface_hub.utils import httpx
from tqdm import tqdm

from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.progress import Report
from halfbyte.loaders.sources.hub import http

RANGE_BYTES = 1 << 30  # the Hub's CDN will not send a very large file in one response


def fetch(
    url_of: Callable[[str], str],
    files: Sequence[RepoFile],
    staging: Path,
    destination: Path,
    report: Report | None,
) -> None:
    """Gathers the files in `staging`. Once all are whole, they take their names in `destination`, in order.

    With no `report`, each file has a progress bar on stderr.
    """
    parts = _prepare(staging, files)
    _fetch_all(url_of, files, parts, report)
    for file, part in zip(files, parts, strict=True):
        (destination / file.path).parent.mkdir(parents=True, exist_ok=True)
        part.replace(destination / file.path)


def _prepare(staging: Path, files: Sequence[RepoFile]) -> list[Path]:
    """Each file's partial copy, named for its contents so that one from another commit is never resumed."""
    staging.mkdir(exist_ok=True)
    names = (hashlib.sha256(f"{file.path} {file.blob_id}".encode()).hexdigest()[:32] for file in files)
    parts = [staging / f"{name}.part" for name in names]
    for stale in set(staging.iterdir()).difference(parts):
        if stale.is_dir():
            shutil.rmtree(stale)
        else:
            stale.unlink()
    needed = sum(file.size for file in files) - sum(part.stat().st_size for part in staging.iterdir())
    if needed > (free := shutil.disk_usage(staging).free):
        raise LoadError(
            f"the download needs {needed / 1e9:.1f} GB, but {staging.parent} has {free / 1e9:.1f} GB free; "
            "make room or give another --model-dir"
        )
    return parts


def _fetch_all(
    url_of: Callable[[str], str], files: Sequence[RepoFile], parts: Sequence[Path], report: Report | None
) -> None:
    """Completes and checks each partial copy. `report` hears of all the files as one task."""
    sizes = {part: part.stat().st_size if part.exists() else 0 for part in parts}
    total = sum(file.size for file in files)

    def show(part: Path, bar: tqdm, size: int) -> None:
        sizes[part] = size
        bar.update(size - bar.n)
        if report:
            report("Downloading", min(sum(sizes.values()), total), total)

    for file, part in zip(files, parts, strict=True):
        bar = tqdm(
            desc=file.path,
            total=file.size,
            initial=sizes[part],
            unit="B",
            unit_scale=True,
            disable=bool(report),
        )
        with bar, part.open("ab") as output:
            show(part, bar, output.tell())
            append = partial(_append_range, url_of(file.path), file, output, partial(show, part, bar))
            while output.tell() < file.size:
                http.with_retries(append, reconnect=True)
            output.flush()
            os.fsync(output.fileno())
        if not is_intact(file, part):
            part.unlink()
            raise LoadError(
                f"{file.path} arrived damaged (its checksum is wrong); run the same command again"
            )


def _append_range(url: str, file: RepoFile, output: BinaryIO, show: Callable[[int], None]) -> None:
    """Lengthens `output` by one request, or raises. A range that breaks off partway is no failure."""
    start = output.tell()
    last = min(start + RANGE_BYTES, file.size) - 1
    with http.stream(url, {"Range": f"bytes={start}-{last}", "Accept-Encoding": "identity"}) as response:
        if is_whole := response.status_code != httpx.codes.PARTIAL_CONTENT:  # a server may ignore the range
            if int(response.headers.get("Content-Length", file.size)) != file.size:
                raise ValueError(f"the server sent something other than {file.path}")
            output.seek(0)
            output.truncate()
        try:
            for chunk in response.iter_bytes():
                output.write(chunk)
                show(output.tell())
                if output.tell() > file.size:
                    break
        except httpx.TransportError:
            if is_whole or output.tell() == start:
                raise
    if output.tell() <= start:
        raise EOFError(f"{file.path} ends after {output.tell()} of its {file.size} bytes")


def is_intact(file: RepoFile, part: Path) -> bool:
    """Large files are listed with their SHA-256, and the others with their Git object id."""
    digest = hashlib.sha256() if file.lfs else hashlib.sha1(b"blob %d\0" % file.size, usedforsecurity=False)
    with part.open("rb") as contents:
        hashlib.file_digest(contents, lambda: digest)
    return digest.hexdigest() == (file.lfs.sha256 if file.lfs else file.blob_id)
