"""The catalog of local models: each one's family, format and size.

`halfbyte inspect` supplies them, since reading a checkpoint imports torch and this process must not.
"""

import asyncio
import contextlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path

from halfbyte.loaders.sources.gguf.shards import shard_paths
from halfbyte.modules.library.errors import ActionError
from halfbyte.modules.model.info import ModelInfo
from halfbyte.modules.model.options import LoadOptions
from halfbyte.modules.serving.jobs import run_command

Flags = tuple[str, ...]  # of `inspect`
CacheKey = tuple[Path, int, Flags]  # with the time of the files' last change


@dataclass(frozen=True, slots=True)
class CatalogEntry:
    family: str
    format: str
    bits: int
    group_size: int | None  # None for float
    file_type: str | None  # a GGUF's
    size_bytes: int
    memory_bytes: int  # with no loading options


def model_label(info: ModelInfo) -> str:
    return f"{info.name} · {info.precision}"


class Catalog:
    """A cache of what `inspect` says, which holds until a model's files change."""

    def __init__(self) -> None:
        self._entries: dict[CacheKey, CatalogEntry | str] = {}
        self._inspecting = asyncio.Lock()

    def cached(self, path: Path, flags: Flags = ()) -> CatalogEntry | str | None:
        """Its entry, or why it cannot be read, or None before `inspect`."""
        return self._entries.get(_key(path, flags))

    async def inspect(self, models: Iterable[Path], flags: Flags = ()) -> None:
        async with self._inspecting:
            keys = {str(each): _key(each, flags) for each in models if self.cached(each, flags) is None}
            if keys:
                output = await run_command(["inspect", "--json", *flags, *keys], check=False)
                for line in map(json.loads, output.splitlines()):
                    self._entries[keys[line["model"]]] = line.get("error") or _entry(line)

    async def lacks_weights(self, path: Path, options: LoadOptions) -> bool:
        """Whether the model is readable, but can neither supply nor be rounded to these bits and groups."""

        async def find(bits: int | None, group_size: int | None) -> CatalogEntry | None:
            given = {"--gptq-bits": bits, "--groupsize": group_size, "--gptq-model-type": options.family}
            flags = tuple(f"{flag}={value}" for flag, value in given.items() if value is not None)
            with contextlib.suppress(ActionError):  # what is wrong with it will show when it loads
                await self.inspect([path], flags)
            entry = self.cached(path, flags)
            return entry if isinstance(entry, CatalogEntry) else None

        bits, group_size = options.bits, options.group_size
        stored = await find(None, None)  # the Models tab has usually asked already
        if stored is None or (bits and stored.group_size is None):
            return False
        if bits in (None, stored.bits) and group_size in (None, stored.group_size):
            return False
        # A folder may hold several copies of its weights.
        return not (await find(bits, group_size) or (bits and await find(0, None)))


def _entry(line: Mapping[str, object]) -> CatalogEntry:
    return CatalogEntry(**{field.name: line[field.name] for field in fields(CatalogEntry)})  # type: ignore[arg-type]


def _key(path: Path, flags: Flags) -> CacheKey:
    with contextlib.suppress(OSError):
        paths = (path, *path.iterdir()) if path.is_dir() else shard_paths(path)
        return path, max(each.lstat().st_mtime_ns for each in paths), flags
    return path, 0, flags
