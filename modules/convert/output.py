"""An output folder that appears whole or not at all, and never at the cost of its source."""

import errno
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.loaders.replace_folder import put_in_place, recover
from halfbyte.loaders.sources.locate import list_models
from halfbyte.loaders.sources.model_folders import SPLIT_FOLDER


class ConvertError(HalfbyteError):
    """A model cannot be written as asked."""


def check_output(out: Path, sources: Iterable[Path], force: bool) -> Path:
    """Refuses, before any work is done, a folder that `output_folder` would. Gives its real path.

    `sources` are the files and folders that must stay as they are. An empty folder counts as absent.
    """
    target = Path(os.path.realpath(out.expanduser()))
    for source in map(Path.resolve, sources):
        if target.is_relative_to(source) or source.is_relative_to(target):
            raise ConvertError(f"writing {out} would change the source, {source}; give another --out")
    if not target.exists():
        return target
    if not target.is_dir():
        raise ConvertError(f"{out} exists and is not a folder; give another --out")
    if Path.cwd().is_relative_to(target) or Path.home().is_relative_to(target) or os.path.ismount(target):
        raise ConvertError(f"{out} is in use and cannot be replaced; give --out a new folder inside it")
    if not all(map(SPLIT_FOLDER.fullmatch, list_models(target))):
        raise ConvertError(f"{out} holds other models; give --out a new folder inside it")
    if not force and any(target.iterdir()):
        raise ConvertError(f"{out} already exists; give another --out, or add --force to replace it")
    return target


@contextmanager
def output_folder(out: Path, sources: Iterable[Path], force: bool = False) -> Iterator[Path]:
    """Gives a hidden folder to fill, which becomes `out` if the block ends well and is removed if not."""
    sources = list(sources)
    target = check_output(out, sources, force)
    staging, lock = (target.with_name(f".{target.name}.{end}") for end in ("writing", "lock"))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock, timeout=0):
            try:
                recover(target)  # these two clear up after a run that was killed
                shutil.rmtree(staging, ignore_errors=True)
                staging.mkdir()
                yield staging
                _flush(staging)
                put_in_place(staging, check_output(out, sources, force))
            finally:
                shutil.rmtree(staging, ignore_errors=True)
                with suppress(OSError):
                    lock.unlink()
    except Timeout:
        raise ConvertError(f"another process is writing {out}; wait for it, or give another --out") from None
    except OSError as error:
        # A copy that fails while writing names both of its files.
        named = Path(error.filename) if isinstance(error.filename, str) and not error.filename2 else None
        if named and any(named.is_relative_to(each) for path in sources for each in (path, path.resolve())):
            raise ConvertError(f"cannot read {named}: {error.strerror}") from error
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        cause = (
            f"the disk is full ({error.strerror}); make room or" if is_full else f"{error.strerror or error};"
        )
        raise ConvertError(f"cannot write {out}: {cause} give another --out") from error


def _flush(folder: Path) -> None:
    """Syncs a folder's files, or a power cut could leave its new name on files that were never written."""
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("r+b") as file:
                os.fsync(file.fileno())
