"""Fetches one copy of a model from the Hugging Face Hub.

Files gather in a hidden folder, which takes the model's name once all are whole. The Hub client's own
downloader starts a cut-off file again from nothing, so the partial files are kept and resumed here.
"""

import hashlib
import logging
import os
import shutil
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock
from huggingface_hub import HfApi, RepoFile, hf_hub_url
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.file_download import http_get
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff
from tqdm import tqdm

from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.progress import Report
from halfbyte.loaders.replace_folder import put_in_place
from halfbyte.loaders.sources.hub_id import HubModel
from halfbyte.loaders.sources.weight_files import by_preference, group_files
from halfbyte.loaders.tokenizer.vocabulary import TOKENIZER_FILES

logger = logging.getLogger(__name__)

CONFIG_FILES = ("config.json", "generation_config.json", "quant_config.json", "quantize_config.json")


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
        commit = api.model_info(repo_id, revision=hub.branch, timeout=30).sha
        listing = [
            file for file in api.list_repo_tree(repo_id, revision=commit) if isinstance(file, RepoFile)
        ]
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
                bar = _reporting_bar(report, files, parts) if report else tqdm
                for file, part in zip(files, parts, strict=True):
                    _fetch(url_of(file.path), file, part, bar)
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
    except Exception as error:  # the Hub client's transport errors share no base class across its versions
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        is_refusal = getattr(getattr(error, "response", None), "status_code", None) in (401, 403)
        advice = "check HF_TOKEN and HF_ENDPOINT" if is_refusal else "run the same command to resume"
        raise LoadError(f"could not download {repo_id} ({reason}); {advice}") from error
    return folder


def _weight_files(
    repo_id: str,
    listing: list[RepoFile],
    url_of: Callable[[str], str],
    bits: int | None,
    group_size: int | None,
) -> tuple[str, ...]:
    """One set of weights."""

    def read(name: str) -> bytes:
        response = http_backoff("GET", url_of(name), headers=build_hf_headers(), timeout=30)
        hf_raise_for_status(response)
        return response.content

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


def _reporting_bar(report: Report, files: Sequence[RepoFile], parts: Sequence[Path]) -> type[tqdm]:
    """The Hub client's bar for each file: it draws nothing, and reports on all files as one task."""
    total, done = (
        sum(file.size for file in files),
        sum(part.stat().st_size for part in parts if part.exists()),
    )
    report("Downloading", done, total)

    class Bar(tqdm):
        def __init__(self, **settings: Any) -> None:
            super().__init__(disable=True)

        def update(self, n: float | None = 1) -> None:
            nonlocal done
            done += int(n or 0)
            report("Downloading", min(done, total), total)

    return Bar


def _fetch(url: str, file: RepoFile, part: Path, bar: type[tqdm]) -> None:
    with part.open("ab") as output:
        if output.tell() < file.size:
            http_get(
                url,
                output,
                resume_size=output.tell(),
                headers=build_hf_headers(),
                expected_size=file.size,
                displayed_filename=file.path,
                tqdm_class=bar,
            )
        output.flush()
        os.fsync(output.fileno())
    if not _is_intact(file, part):
        part.unlink()
        raise LoadError(f"{file.path} arrived damaged (its checksum is wrong); run the same command again")


def _is_intact(file: RepoFile, part: Path) -> bool:
    """Large files are listed with their SHA-256, and the others with their Git object id."""
    digest = hashlib.sha256() if file.lfs else hashlib.sha1(b"blob %d\0" % file.size, usedforsecurity=False)
    with part.open("rb") as contents:
        hashlib.file_digest(contents, lambda: digest)
    return digest.hexdigest() == (file.lfs.sha256 if file.lfs else file.blob_id)
