"""Gives a finished folder its name, and loses nothing if that is interrupted."""

import shutil
from pathlib import Path


def put_in_place(staging: Path, target: Path) -> None:
    """Whatever was at `target` is deleted only once the new folder is there."""
    recover(target)
    try:
        if target.exists():
            target.rename(_aside(target))
        staging.rename(target)
    finally:
        recover(target)


def recover(target: Path) -> None:
    """Puts back, or deletes, the folder that a replacement set aside."""
    old = _aside(target)
    if old.exists() and not target.exists():
        old.rename(target)
    elif old.is_symlink() or old.is_file():
        old.unlink()
    shutil.rmtree(old, ignore_errors=True)


def _aside(target: Path) -> Path:
    return target.with_name(f".{target.name}.old")
