"""Fetches one copy of a model from the Hugging Face Hub.

Files gather in a hidden folder, which takes the model's name once all are whole. The Hub client's
`hf_hub_download` starts a cut-off file again from nothing, with Xet or without, and without Xet it refuses a
file over 50 GB. So each file is fetched here in byte ranges, which are appended to its partial copy.
"""

import hashlib
import logging
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock
from huggingface_hub import HfApi, RepoFile, hf_hub_url
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import httpx
from tqdm import tqdm

from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.progress import Report
from halfbyte.loaders.replace_folder import put_in_place
from halfbyte.loaders.sources import hub_http
from halfbyte.loaders.sources.hub_id import HubModel
from halfbyte.loaders.sources.weight_files import by_preference, group_files
from halfbyte.loaders.tokenizer.vocabulary import TOKENIZER_FILES

logger = logging.getLogger(__name__)

CONFIG_FILES = ("config.json", "generation_config.json", "quant_config.json", "quantize_config.json")
RANGE_BYTES = 1 << 30  # the Hub's CDN will not send a very large file in one response


def download_model(
    hub: HubModel,
    folder: Path,
    *,
    bits: int | None = None,
    group_size: int | None = None,
    with_weights: bool = True,
    force: bool = False,
    report: Report | None = None,
) -> Path:
    """Downloads into `folder` unless that exists, or with `force` in its place once all is whole.

    HF_TOKEN and HF_ENDPOINT apply. With no `report`, each file has a progress bar on stderr.
    """
    repo_id, staging = hub.repo_id, folder.with_name(f".{folder.name}.partial")
    try:
        api = HfApi(endpoint=os.environ.get("HF_ENDPOINT"))
        commit = hub_http.with_retries(partial(api.model_info, repo_id, revision=hub.branch, timeout=30)).sha
        listing = list(_list_files(f"{api.endpoint}/api/models/{repo_id}/tree/{commit}"))
        url_of = partial(hf_hub_url, repo_id, revision=commit, endpoint=api.endpoint)
        wanted = {*CONFIG_FILES, *TOKENIZER_FILES}
        if with_weights:
            wanted.update(_weight_files(repo_id, listing, url_of, bits, group_size))
        files = sorted((file for file in listing if file.path in wanted), key=lambda file: file.size)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_name(f".{folder.name}.lock")):
            if force or not folder.exists():  # another process may have finished it meanwhile
                parts = _prepare(staging, files)
                logger.info("Downloading %s to %s", repo_id, folder)
                _fetch_all(url_of, files, parts, report)
                for file, part in zip(files, parts, strict=True):
                    part.rename(staging / file.path)
                put_in_place(staging, folder)
    except LoadError:
        raise
    except GatedRepoError as error:
        raise LoadError(f"{repo_id} is gated: accept its terms on huggingface.co and set HF_TOKEN") from error
    except RevisionNotFoundError as error:
        raise LoadError(f"{repo_id} has no branch or commit {hub.branch}; check the spelling") from error
    except RepositoryNotFoundError as error:
        raise LoadError(
            f"{repo_id} is neither a folder here nor a model on Hugging Face; "
            "check the spelling, or set HF_TOKEN if it is private"
        ) from error
    except Exception as error:  # those of the transport, the disk and a garbled answer share no base class
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        is_refusal = getattr(getattr(error, "response", None), "status_code", None) in (401, 403)
        advice = "check HF_TOKEN and HF_ENDPOINT" if is_refusal else "run the same command to resume"
        raise LoadError(f"could not download {repo_id} ({reason}); {advice}") from error
    return folder


def _list_files(url: str | None) -> Iterator[RepoFile]:
    """The files on every page of a listing. `list_repo_tree` would wait with no limit, and has no timeout."""
    while url:
        page = hub_http.get(url)
        yield from (RepoFile(**entry) for entry in page.json() if entry["type"] == "file")
        url = page.links.get("next", {}).get("url")


def _weight_files(
    repo_id: str,
    listing: list[RepoFile],
    url_of: Callable[[str], str],
    bits: int | None,
    group_size: int | None,
) -> tuple[str, ...]:
    """One set of weights."""

    def read(name: str) -> bytes:
        return hub_http.get(url_of(name)).content

    names = [file.path for file in listing if Path(file.path).name == file.path]
    weights = by_preference(group_files(Path(), names, read), bits, group_size)
    if "config.json" not in names or not weights:
        raise LoadError(
            f"{repo_id} has no config.json with .safetensors, .pt or .bin weights beside it; "
            "choose a GPTQ or unquantized repository, or a --branch that has them"
        )
    if absent := sorted(set(weights[0].names).difference(names)):
        raise LoadError(
            f"{repo_id} lacks {absent[0]}, which {weights[0].names[0]} lists; "
            "choose another repository or --branch"
        )
    return weights[0].names


def _prepare(staging: Path, files: Sequence[RepoFile]) -> list[Path]:
    """Each file's partial copy, named for its contents so that one from another commit is never resumed."""
    staging.mkdir(exist_ok=True)
    names = (hashlib.sha256(f"{file.path} {file.blob_id}".encode()).hexdigest()[:32] for file in files)
    parts = [staging / f"{name}.part" for name in names]
    for stale in set(staging.iterdir()).difference(parts):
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
                hub_http.with_retries(append, reconnect=True)
            output.flush()
            os.fsync(output.fileno())
        if not _is_intact(file, part):
            part.unlink()
            raise LoadError(
                f"{file.path} arrived damaged (its checksum is wrong); run the same command again"
            )


def _append_range(url: str, file: RepoFile, output: BinaryIO, show: Callable[[int], None]) -> None:
    """Lengthens `output` by one request, or raises. A range that breaks off partway is no failure."""
    start = output.tell()
    last = min(start + RANGE_BYTES, file.size) - 1
    with hub_http.stream(url, {"Range": f"bytes={start}-{last}", "Accept-Encoding": "identity"}) as response:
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


def _is_intact(file: RepoFile, part: Path) -> bool:
    """Large files are listed with their SHA-256, and the others with their Git object id."""
    digest = hashlib.sha256() if file.lfs else hashlib.sha1(b"blob %d\0" % file.size, usedforsecurity=False)
    with part.open("rb") as contents:
        hashlib.file_digest(contents, lambda: digest)
    return digest.hexdigest() == (file.lfs.sha256 if file.lfs else file.blob_id)
