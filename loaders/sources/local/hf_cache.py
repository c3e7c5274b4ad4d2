"""The Hugging Face cache: models--ORG--NAME/snapshots/COMMIT/, and refs/BRANCH that name the commits."""

import os
from collections.abc import Iterator
from pathlib import Path

from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.local.ggufs import models_in
from halfbyte.loaders.sources.local.model import LocalModel
from halfbyte.loaders.sources.local.tasks import folder_purpose
from halfbyte.loaders.sources.local.walk import Folder, read_object, read_start, walk
from halfbyte.loaders.sources.quantizations import group_ggufs
from halfbyte.loaders.sources.weight_files import group_files
from halfbyte.loaders.tokenizer.vocabulary import has_vocabulary

STORE = "Hugging Face"
PREFIX = "models--"
OTHER_PREFIXES = ("datasets--", "spaces--")
DECODER_CLASSES = ("ForCausalLM", "LMHeadModel")


def is_repository(folder: Folder) -> bool:
    return folder.path.name.startswith(PREFIX) and "snapshots" in folder.folders


def cached_models(repository: Path, text_only: bool) -> Iterator[LocalModel]:
    """ORG/NAME for the main branch, ORG/NAME:BRANCH for another, and ORG/NAME:TAG for each GGUF.

    `text_only` leaves out what cannot write, embed or rerank text by itself, as most of a cache cannot.
    """
    repo_id = repository.name.removeprefix(PREFIX).replace("--", "/")
    folders = [folder for folder in walk(repository / "snapshots") if folder.parts]
    snapshots = {folder.parts[0]: folder for folder in folders if len(folder.parts) == 1}
    branches = {name: commit for name, commit in _refs(repository) if commit in snapshots}
    newest = sorted(
        snapshots, key=lambda commit: (commit != branches.get("main"), -_changed(snapshots[commit]))
    )
    if newest and not branches:  # it was fetched by its commit
        branches = {"main": newest[0]}
    is_taken = False
    for branch, commit in branches.items():
        snapshot = snapshots[commit]
        if _is_whole(snapshot) and (not text_only or _serves_text(snapshot.path)):
            name = repo_id if branch == "main" else f"{repo_id}:{branch}"
            is_taken |= branch == "main"
            yield LocalModel(name=name, path=snapshot.path, group=name)

    # A snapshot has only the files that were fetched while it was current, so older ones hold models too.
    ggufs: dict[str, Path] = {}
    for commit in newest:
        inside = (folder for folder in folders if folder.parts[0] == commit)
        paths = {
            "/".join((*each.parts[1:], name)): each.path / name for each in inside for name in each.files
        }
        for files in group_ggufs(paths):
            if not files.missing and files.names[0] not in ggufs:
                ggufs |= {name: paths[name] for name in files.names}
    yield from models_in(repo_id, ggufs, is_taken)


def _refs(repository: Path) -> Iterator[tuple[str, str]]:
    for folder in walk(repository / "refs"):
        for name in folder.files:
            commit = read_start(folder.path / name, 256).decode(errors="replace").strip()
            yield "/".join((*folder.parts, name)), commit


def _changed(snapshot: Folder) -> float:
    try:
        return os.path.getmtime(snapshot.path)
    except OSError:
        return 0


def _is_whole(snapshot: Folder) -> bool:
    """A cache also has repositories of which only the tokenizer, or only some shards, were fetched."""
    if "config.json" not in snapshot.files:
        return False
    for files in group_files(
        snapshot.path, snapshot.files, lambda name: read_start(snapshot.path / name, 1 << 26)
    ):
        try:
            if all(shard.name in snapshot.files for shard in files.shards()):
                return True
        except LoadError:
            continue
    return False


def _serves_text(snapshot: Path) -> bool:
    config = read_object(snapshot / "config.json")
    if (purpose := folder_purpose(snapshot, config)).task != "generate":
        return purpose.is_stated and not purpose.problem and has_vocabulary(snapshot)
    classes = config.get("architectures")
    name = str(classes[0]) if isinstance(classes, list) and classes else DECODER_CLASSES[0]
    has_text_model = "text_config" in config and name.endswith("ForConditionalGeneration")
    return has_vocabulary(snapshot) and (name.endswith(DECODER_CLASSES) or has_text_model)
