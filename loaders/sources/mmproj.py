"""Tells by their names which mmproj files may belong with a GGUF. It imports no torch."""

import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path, PurePosixPath

from halfbyte.loaders.sources.gguf.shards import model_stem
from halfbyte.loaders.sources.quantizations import ANONYMOUS_BASES, group_ggufs, has_suffix, split_tag

PREFERRED_TAGS = ("F16", "FP16", "BF16", "F32", "Q8_0")


def mmproj_names(model: str, names: Collection[str]) -> list[str]:
    """The likeliest first. All names are paths within one folder or repository.

    One lies beside the model or in a folder above it. Among several models it must be named for this one,
    since another's tower may fit and would give wrong answers.
    """
    own = _base(model)
    others = {_base(files.names[0]) for files in group_ggufs(names)}.difference(ANONYMOUS_BASES, [own])
    folders = list(PurePosixPath(model).parents)

    def may_belong(name: str) -> bool:
        path = PurePosixPath(name)
        is_mmproj = has_suffix(name) and "mmproj" in path.name.lower() and not path.name.startswith(".")
        return is_mmproj and path.parent in folders and (_base(name) == own or not others)

    def rank(name: str) -> tuple[object, ...]:
        path = PurePosixPath(name)
        tag = split_tag(model_stem(path.name))[1]
        place = PREFERRED_TAGS.index(tag) if tag in PREFERRED_TAGS else len(PREFERRED_TAGS)
        return _base(name) != own, _base(name) not in ANONYMOUS_BASES, folders.index(path.parent), place, name

    return sorted(filter(may_belong, names), key=rank)


def mmprojs_beside(model: Path) -> list[Path]:
    root, names = _neighbours(model)
    return [root / name for name in mmproj_names(model.relative_to(root).as_posix(), names)]


def own_mmprojs(model: Path) -> list[Path]:
    """Those in its very folder, if no other model there or below could use them."""
    names = [path.relative_to(model.parent).as_posix() for path in model.parent.rglob("*")]
    if len(group_ggufs(names)) > 1:
        return []
    return [model.parent / name for name in mmproj_names(model.name, names)]


def _neighbours(model: Path) -> tuple[Path, set[str]]:
    """A repository keeps a split in a folder named for its tag, and the mmproj above that."""
    base, tag = split_tag(model.parent.name)
    root = model.parent.parent if tag and not base else model.parent
    names: set[str] = set()
    for folder in {root, model.parent}:
        with suppress(OSError):
            names.update(path.relative_to(root).as_posix() for path in folder.iterdir())
    return root, names


def _base(name: str) -> str:
    base = split_tag(model_stem(PurePosixPath(name).name))[0]
    return re.sub(r"[-._ ]*mmproj[-._ ]*", "-", base.casefold()).strip("-")
