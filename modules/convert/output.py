"""An output folder or file that appears whole or not at all, and never at the cost of its source."""

import errno
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.loaders.replace_folder import put_in_place, recover
from halfbyte.loaders.sources.gguf.shards import SHARD_NAME, SUFFIX
from halfbyte.loaders.sources.locate import list_models
from halfbyte.loaders.sources.model_folders import SPLIT_FOLDER


class ConvertError(HalfbyteError):
    """A model cannot be written as asked."""


def check_output(out: Path, sources: Iterable[Path], force: bool) -> Path:
    """Refuses, before any work is done, a folder that `output_folder` would. Gives its real path.

    `sources` are the files and folders that must stay as they are. An empty folder counts as absent.
    """
    target = _apart_from(out, sources)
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


def check_output_file(out: Path, sources: Iterable[Path], force: bool) -> Path:
    """As `check_output`, for `output_file`."""
    target = _apart_from(out, sources)
    if target.exists() and not target.is_file():
        raise ConvertError(f"{out} exists and is not a file; give another --out")
    if target.exists() and not force:
        raise ConvertError(f"{out} already exists; give another --out, or add --force to replace it")
    return target


def check_gguf_output(out: Path, sources: Iterable[Path], force: bool) -> Path:
    """As `check_output`, for `gguf_output`."""
    if SHARD_NAME.fullmatch(out.name):
        raise ConvertError(f"{out} is named like a shard, and one whole file is written; give another --out")
    return (check_output_file if _names_gguf(out) else check_output)(out, sources, force)


def gguf_path(out: Path, name: str) -> Path:
    """Where the file of `gguf_output` lies in the end."""
    return out if _names_gguf(out) else out / f"{name}{SUFFIX}"


@contextmanager
def output_folder(out: Path, sources: Iterable[Path], force: bool = False) -> Iterator[Path]:
    """Gives a hidden folder to fill, which becomes `out` if the block ends well and is removed if not."""
    sources = list(sources)
    target = check_output(out, sources, force)
    with _staging(out, target, sources) as staging:
        recover(target)  # after a run that was killed
        staging.mkdir()
        yield staging
        _flush(staging.rglob("*"))
        put_in_place(staging, check_output(out, sources, force))


@contextmanager
def output_file(out: Path, sources: Iterable[Path], force: bool = False) -> Iterator[Path]:
    """Gives a hidden path to write, which becomes `out` if the block ends well and is removed if not."""
    sources = list(sources)
    with _staging(out, check_output_file(out, sources, force), sources) as staging:
        staging.touch()  # a place that cannot be written fails before the work
        yield staging
        _flush([staging])
        staging.replace(check_output_file(out, sources, force))


@contextmanager
def gguf_output(out: Path, name: str, sources: Iterable[Path], force: bool = False) -> Iterator[Path]:
    """Gives the path at which to write a GGUF. `out` is that file, or else a folder that gets NAME.gguf."""
    sources = list(sources)
    check_gguf_output(out, sources, force)
    if _names_gguf(out):
        with output_file(out, sources, force) as path:
            yield path
    else:
        with output_folder(out, sources, force) as folder:
            yield folder / gguf_path(out, name).name


def _names_gguf(out: Path) -> bool:
    return out.suffix.lower() == SUFFIX


def _apart_from(out: Path, sources: Iterable[Path]) -> Path:
    """The real path of `out`, which neither holds a source nor lies in one."""
    target = Path(os.path.realpath(out.expanduser()))
    for source in map(Path.resolve, sources):
        if target.is_relative_to(source) or source.is_relative_to(target):
            raise ConvertError(f"writing {out} would change the source, {source}; give another --out")
    return target


@contextmanager
def _staging(out: Path, target: Path, sources: list[Path]) -> Iterator[Path]:
    """Locks `target`, and gives a free hidden path beside it. It puts the system's errors into words."""
    staging, lock = (target.with_name(f".{target.name}.{end}") for end in ("writing", "lock"))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock, timeout=0):
            try:
                _remove(staging)  # after a run that was killed
                yield staging
            finally:
                _remove(staging)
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


def _remove(path: Path) -> None:
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def _flush(paths: Iterable[Path]) -> None:
    """Syncs files, or a power cut could leave the new name on files that were never written."""
    for path in filter(Path.is_file, paths):
        with path.open("r+b") as file:
            os.fsync(file.fileno())
