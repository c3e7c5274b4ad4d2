"""What the local models are. `halfbyte inspect` says, once for each state of a model's files."""

import asyncio
import contextlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path

from halfbyte.modules.model.info import ModelInfo
from halfbyte.modules.serving.jobs import run_command

Stamp = tuple[Path, int]


@dataclass(frozen=True, slots=True)
class CatalogEntry:
    family: str
    format: str
    bits: int
    size_bytes: int
    memory_bytes: int  # with no loading options


def model_label(info: ModelInfo) -> str:
    return f"{info.name} · {info.bits}-bit"


class Catalog:
    def __init__(self) -> None:
        self._known: dict[Stamp, CatalogEntry | str] = {}
        self._inspecting = asyncio.Lock()

    def known(self, folder: Path) -> CatalogEntry | str | None:
        """Its facts, or why it cannot be read, or None before `learn`."""
        return self._known.get(_stamp(folder))

    async def learn(self, folders: Iterable[Path]) -> None:
        async with self._inspecting:
            stamps = {str(folder): _stamp(folder) for folder in folders if self.known(folder) is None}
            if stamps:
                output = await run_command(["inspect", "--json", *stamps], check=False)
                for entry in map(json.loads, output.splitlines()):
                    self._known[stamps[entry["model"]]] = entry.get("error") or _facts(entry)


def _facts(entry: Mapping[str, object]) -> CatalogEntry:
    return CatalogEntry(**{field.name: entry[field.name] for field in fields(CatalogEntry)})  # type: ignore[arg-type]


def _stamp(folder: Path) -> Stamp:
    with contextlib.suppress(OSError):
        return folder, max(path.lstat().st_mtime_ns for path in (folder, *folder.iterdir()))
    return folder, 0
