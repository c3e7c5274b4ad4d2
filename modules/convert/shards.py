"""Writes tensors as safetensors shards, holding one shard at a time."""

import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

SHARD_BYTES = 512 * 2**20
METADATA = {"format": "pt", "halfbyte_format_version": "1"}


def write_shards(folder: Path, modules: Iterable[Mapping[str, Tensor]]) -> None:
    """model.safetensors, or numbered shards and their index. A module's tensors stay in one shard."""
    shards: list[list[str]] = []
    held: dict[str, Tensor] = {}
    pointers: set[int] = set()  # to the memory of those
    held_bytes = total_bytes = 0

    def flush() -> None:
        _save(held, folder / f"{len(shards)}.part")
        shards.append(list(held))
        held.clear()
        pointers.clear()

    for tensors in modules:
        size = sum(tensor.nbytes for tensor in tensors.values())
        if held and held_bytes + size > SHARD_BYTES:
            flush()
            held_bytes = 0
        for name, tensor in tensors.items():
            is_shared = tensor.untyped_storage().data_ptr() in pointers  # which safetensors refuses
            held[name] = (tensor.clone() if is_shared else tensor).cpu().contiguous()
            pointers.add(held[name].untyped_storage().data_ptr())
        held_bytes, total_bytes = held_bytes + size, total_bytes + size
    flush()

    if len(shards) == 1:
        (folder / "0.part").rename(folder / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for index, names in enumerate(shards):
        file_name = f"model-{index + 1:05}-of-{len(shards):05}.safetensors"
        (folder / f"{index}.part").rename(folder / file_name)
        weight_map |= dict.fromkeys(names, file_name)
    listing = {"metadata": {"total_size": total_bytes}, "weight_map": weight_map}
    write_json(folder / "model.safetensors.index.json", listing)


def write_json(path: Path, values: Mapping[str, object]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n")


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    path.touch()
    mode = path.stat().st_mode  # the library's own files are readable by their owner alone
    try:
        save_file(tensors, path, METADATA)
    except SafetensorError as error:
        if code := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1]))) from error
        raise
    path.chmod(mode)
