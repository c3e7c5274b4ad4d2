"""The catalog of local models: each one's family, format and size.

`halfbyte inspect` supplies them, since reading a checkpoint imports torch and this process must not.
"""

import asyncio
import contextlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from halfbyte.loaders.sources.gguf.shards import shard_paths
from halfbyte.loaders.sources.local.damage import find_damage
from halfbyte.loaders.task import Task
from halfbyte.modules.library.errors import ActionError
from halfbyte.modules.model.info import ModelInfo
from halfbyte.modules.model.options import LoadOptions
from halfbyte.modules.serving.jobs import run_command

Flags = tuple[str, ...]  # of `inspect`
CacheKey = tuple[Path, int, Flags]  # with the time of the files' last change


@dataclass(frozen=True, slots=True)
class CatalogEntry:
    task: Task
    family: str
    native: bool  # False: it runs through transformers
    format: str
    bits: int
    group_size: int | None  # None for float
    act_order: bool
    file_type: str | None  # a GGUF's
    parameters: int
    size_bytes: int
    memory_bytes: int  # with no loading options
    kv_cache_bytes: int  # the part of that which a context of `context_size` takes
    context_size: int
    max_context_size: int
    marlin_obstacles: tuple[str, ...]

    @property
    def targets(self) -> list[str]:
        """The formats that `convert` can write it in. The first is the likeliest to be wanted.

        Only `convert` knows all that a GGUF cannot hold, and it refuses that before it writes.
        """
        has_zero_points = self.group_size is not None and self.format not in ("gguf", "mxfp4")
        possible = {
            "marlin": not self.marlin_obstacles,
            "gptq": has_zero_points,
            "float": True,
            "gguf": self.native and self.task == "generate" and self.format != "gguf" and not self.act_order,
            "fastertransformer": self.family == "gptneox",
        }
        targets = [name for name, is_possible in possible.items() if is_possible]
        return sorted(targets, key=lambda name: has_zero_points and name == self.format)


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
        if not (unread := [each for each in models if self.cached(each, flags) is None]):
            return
        async with self._inspecting:
            keys = {}
            for path in unread:
                if (key := _key(path, flags)) in self._entries:
                    continue
                if damage := await asyncio.to_thread(find_damage, path, tokenizer=False):
                    self._entries[key] = damage
                else:
                    keys[str(path)] = key
            if keys:
                output = await run_command(["inspect", "--json", *flags, *keys], check=False)
                for line in map(json.loads, output.splitlines()):
                    self._entries[keys[line["model"]]] = line.get("error") or _entry(line)

    async def lacks_weights(self, path: Path, options: LoadOptions) -> bool:
        """Whether the model is readable, but can neither supply nor be rounded to these bits and groups."""
        stored = await self.describe(path, family=options.family)
        return isinstance(stored, CatalogEntry) and isinstance(await self._copy_for(path, options), str)

    async def refusal(self, path: Path, options: LoadOptions) -> str | None:
        """Why a load with these options would fail, as far as `inspect` can tell."""
        self.forget_errors(path)
        entry = await self._copy_for(path, options)
        if not isinstance(entry, CatalogEntry):
            return entry
        if (size := options.context_size or 0) > (most := entry.max_context_size):
            return f"Context size {size} is more than {options.model} takes; give 1 to {most}"
        return None

    async def describe(
        self, path: Path, bits: int | None = None, group_size: int | None = None, family: str | None = None
    ) -> CatalogEntry | str | None:
        """As `cached`, once it has been read. None if `inspect` itself failed."""
        given = {"--gptq-bits": bits, "--groupsize": group_size, "--gptq-model-type": family}
        flags = tuple(f"{flag}={value}" for flag, value in given.items() if value is not None)
        with contextlib.suppress(ActionError):  # what is wrong with it will show when it loads
            await self.inspect([path], flags)
        return self.cached(path, flags)

    def forget_errors(self, path: Path) -> None:
        """An error may have been put right with no file of the model changing, as by its permissions."""
        for key in [key for key, entry in self._entries.items() if key[0] == path and isinstance(entry, str)]:
            del self._entries[key]

    async def _copy_for(self, path: Path, options: LoadOptions) -> CatalogEntry | str | None:
        """The copy of the weights that these options would load, as it is or rounded."""
        bits, group_size, family = options.bits, options.group_size, options.family
        stored = await self.describe(path, family=family)  # the Models tab has usually asked already
        if isinstance(stored, CatalogEntry):
            is_float = stored.group_size is None
            if bits and (is_float or stored.format == "mxfp4"):
                return stored
            if bits in (None, 0 if is_float else stored.bits) and group_size in (None, stored.group_size):
                return stored
        # A folder may hold several copies of its weights.
        asked = await self.describe(path, bits, group_size, family)
        if isinstance(asked, str) and bits:
            floats = await self.describe(path, 0, None, family)
            return asked if isinstance(floats, str) else floats
        return asked


def _entry(line: Mapping[str, Any]) -> CatalogEntry:
    values = {**line, "marlin_obstacles": tuple(line["marlin"]["reasons"])}
    return CatalogEntry(**{field.name: values[field.name] for field in fields(CatalogEntry)})


def _key(path: Path, flags: Flags) -> CacheKey:
    with contextlib.suppress(OSError):
        paths = (path, *path.iterdir()) if path.is_dir() else shard_paths(path)
        return path, max(each.lstat().st_mtime_ns for each in paths), flags
    return path, 0, flags
