"""Fetches one copy of a model from the Hugging Face Hub: a set of weights, or one quantization's GGUFs.

Files gather in a hidden folder, and appear in the model's only once all are whole.
"""

import hashlib
import logging
from collections.abc import Iterable
from pathlib import Path

from filelock import FileLock

from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.progress import Report
from halfbyte.loaders.replace_folder import put_in_place
from halfbyte.loaders.sources.hub import http
from halfbyte.loaders.sources.hub.id import HubModel
from halfbyte.loaders.sources.hub.repository import Repository, hub_errors, open_repository
from halfbyte.loaders.sources.hub.transfer import fetch, is_intact
from halfbyte.loaders.sources.model_folders import is_model
from halfbyte.loaders.sources.quantizations import GgufFiles, choose
from halfbyte.loaders.sources.side_files import MODULES_FILE, PROCESSOR_FILES, module_list, side_files
from halfbyte.loaders.sources.weight_files import by_preference
from halfbyte.loaders.tokenizer.vocabulary import TOKENIZER_FILES

logger = logging.getLogger(__name__)

CONFIG_FILES = ("config.json", "generation_config.json", "quant_config.json", "quantize_config.json")


def download_model(
    hub: HubModel,
    model_dir: Path,
    *,
    bits: int | None = None,
    group_size: int | None = None,
    force: bool = False,
    report: Report | None = None,
) -> Path:
    """Downloads into ORG_NAME under `model_dir`, and gives that folder or the GGUF in it.

    What is there already stays, unless `force` replaces it once all is whole.
    """
    with hub_errors(hub):
        repository = open_repository(hub)
        hub, ggufs = repository.hub, repository.ggufs()
        weights = by_preference(repository.weights(), bits, group_size)
        if ggufs and (hub.quantization or not weights):
            folder = model_dir / (hub.gguf_folder_name if weights else hub.folder_name)
            chosen = choose(ggufs, hub.repo_id, hub.quantization, bits)
            _require(repository, chosen.names)
            return _download_gguf(repository, chosen, folder, force, report)
        if hub.quantization:
            raise LoadError(f"{hub.repo_id} has no GGUF model, so no {hub.quantization}; check the spelling")
        if not weights:
            raise LoadError(
                f"{hub.repo_id} has no GGUF, and no config.json with .safetensors, .pt or .bin weights "
                "beside it; choose a GGUF, GPTQ or unquantized repository, or a --branch that has them"
            )
        _require(repository, weights[0].names)
        folder = _download_folder(repository, weights[0].names, model_dir / hub.folder_name, force, report)
    if not is_model(folder):
        raise LoadError(f"{folder} exists and is not a model; move it, or replace it with `download --force`")
    return folder


def download_tokenizer(hub: HubModel, folder: Path) -> Path:
    with hub_errors(hub):
        repository = open_repository(hub)
        if repository.hub.quantization or (
            repository.ggufs() and repository.files.keys().isdisjoint(TOKENIZER_FILES)
        ):
            raise LoadError(
                f"the tokenizer of {hub.repo_id} is inside its GGUFs; "
                "download one first, or give --tokenizer the original model"
            )
        return _download_folder(repository, (), folder, force=False, report=None)


def _require(repository: Repository, names: tuple[str, ...]) -> None:
    if absent := sorted(set(names).difference(repository.files)):
        present = next(name for name in names if name in repository.files)
        raise LoadError(
            f"{repository.hub.repo_id} lacks {absent[0]}, which belongs with {present}; "
            "choose another repository or --branch"
        )


def _download_folder(
    repository: Repository, weights: Iterable[str], folder: Path, force: bool, report: Report | None
) -> Path:
    has_modules = MODULES_FILE in repository.files
    modules = module_list(http.get(repository.url_of(MODULES_FILE)).content) if has_modules else []
    beside = side_files(repository.files, [folder for _, folder in modules])
    wanted = {*CONFIG_FILES, *TOKENIZER_FILES, *PROCESSOR_FILES, *beside, *weights}
    files = sorted(
        (file for file in repository.files.values() if file.path in wanted), key=lambda file: file.size
    )
    staging = folder.with_name(f".{folder.name}.partial")
    with _lock(folder):
        if force or not folder.exists():  # another process may have finished it meanwhile
            logger.info("Downloading %s to %s", repository.hub.repo_id, folder)
            fetch(repository.url_of, files, staging, staging, report)
            put_in_place(staging, folder)
    return folder


def _download_gguf(
    repository: Repository, chosen: GgufFiles, folder: Path, force: bool, report: Report | None
) -> Path:
    """Adds one quantization to `folder`, beside any others. Each has its own partial copy and lock."""
    key = hashlib.sha256(chosen.names[0].encode()).hexdigest()[:12]
    own = folder.with_name(f"{folder.name}.{key}")
    staging = own.with_name(f".{own.name}.partial")
    with _lock(own):
        files = [repository.files[name] for name in chosen.names]
        if not force:
            is_whole = all((folder / file.path).is_file() for file in files)
            # A shard of an unfinished split is kept only if it is of this commit.
            files = [] if is_whole else [file for file in files if not _has(folder, repository, file.path)]
        for name in repository.mmproj_of(chosen):  # its quantizations share it
            if force or not (folder / name).is_file():
                files.insert(0, repository.files[name])
        if files:
            logger.info("Downloading %s of %s to %s", chosen.names[0], repository.hub.repo_id, folder)
            fetch(repository.url_of, files, staging, folder, report)
            staging.rmdir()
    return folder / chosen.names[0]


def _has(folder: Path, repository: Repository, name: str) -> bool:
    return (folder / name).is_file() and is_intact(repository.files[name], folder / name)


def _lock(folder: Path) -> FileLock:
    folder.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(folder.with_name(f".{folder.name}.lock"))
