"""`halfbyte remove`: deletes a model from the folder that downloads go to."""

import argparse
import contextlib
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.gguf.shards import shard_paths
from halfbyte.loaders.sources.local.listing import local_models
from halfbyte.loaders.sources.local.model import LocalModel
from halfbyte.loaders.sources.local.names import named, some_names
from halfbyte.loaders.sources.local.removal import orphaned_mmprojs, remove_model, require_removable
from halfbyte.loaders.sources.local.sizes import freed_bytes
from halfbyte.modules.cli.flags.loading import add_model_dir_argument, model_dirs
from halfbyte.modules.cli.flags.parser import UsageError, add_config_argument
from halfbyte.modules.cli.flags.ui import add_user_data_argument
from halfbyte.modules.cli.terminal.text import printable
from halfbyte.modules.engine.cache.disk.folder import FOLDER_NAME, forget_deleted_models
from halfbyte.modules.ui.formatting import size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a model that `halfbyte list` shows, by name or path")
    parser.add_argument("-y", "--yes", action="store_true", help="do not ask first")
    add_model_dir_argument(parser)
    add_user_data_argument(parser)
    add_config_argument(parser)


def run(args: argparse.Namespace) -> int:
    folders = model_dirs(args)
    listed = local_models(folders)
    model = _meant(args.model, listed, folders[0])
    require_removable(model, folders[0], listed)
    towers = orphaned_mmprojs(model, folders[0])
    what = ", and ".join([_describe(model), *(path.name for path in towers)])
    freed = size(sum(freed_bytes(replace(model, path=path)) for path in (model.path, *towers)))
    if not args.yes and not _agrees(f"Remove {what}? That frees {freed}, and cannot be undone."):
        print("Nothing was removed", file=sys.stderr)
        return 1
    remove_model(model, folders[0], local_models(folders))
    print(printable(f"Removed {model.name}, which freed {freed}"))
    forget_deleted_models(args.user_data_dir.expanduser() / FOLDER_NAME)
    return 0


def _meant(name: str, listed: Sequence[LocalModel], folder: Path) -> LocalModel:
    """The one listed model that a name means. Unlike a load, it takes no default among several."""
    if exact := next((model for model in listed if model.name == name), None):
        return exact
    if name and os.path.lexists(path := Path(os.path.expanduser(name))):
        for model in listed:
            if _place(path) in map(_place, shard_paths(model.path) if model.gguf else [model.path]):
                return model
    if (found := named(listed, name.rstrip("/"))) is None:
        raise LoadError(f"no model {name!r} in {folder}; halfbyte list shows the names")
    others = [model for model in listed if model is not found and model.root == found.root]
    if other := _named_or_none(others, name.rstrip("/")):
        meant = [model for model in listed if model.root == found.root and model.group == found.group]
        choices = some_names(meant if other in meant else [found, other])
        raise LoadError(f"{name} could mean several models; give one of {choices}")
    return found


def _named_or_none(models: Sequence[LocalModel], name: str) -> LocalModel | None:
    with contextlib.suppress(LoadError):  # they lack the tag that was named
        return named(models, name)
    return None


def _place(path: Path) -> Path:
    """Where it really lies, though it may itself be a link."""
    return Path(os.path.realpath(path.absolute().parent), path.name)


def _describe(model: LocalModel) -> str:
    if model.gguf and (count := len(shard_paths(model.path))) > 1:
        return f"{model.path} and its other shards, {count} files in all"
    if model.path.is_symlink():
        return f"the link {model.path}, but not its target"
    return str(model.path) if model.gguf else f"the folder {model.path}, with all that is in it"


def _agrees(question: str) -> bool:
    if not sys.stdin.isatty():
        raise UsageError("there is no terminal to ask in; add --yes to remove without asking")
    print(printable(question), "[y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")
