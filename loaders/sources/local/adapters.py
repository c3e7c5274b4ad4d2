"""Finds LoRA adapters on this machine, and what each says of its base. It imports no torch."""

import contextlib
import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count
from pathlib import Path

from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.gguf.header import read_leading_keys
from halfbyte.loaders.sources.local import hf_cache, ollama
from halfbyte.loaders.sources.local.ggufs import is_adapter_gguf
from halfbyte.loaders.sources.local.walk import read_object, walk

PEFT_CONFIG = "adapter_config.json"
PEFT_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
GGUF_BASE_KEYS = ("general.base_model.0.repo_url", "general.base_model.0.name")
# What a base's name may end in and a copy's need not: how it was quantized for training, or its revision.
BASE_SUFFIX = re.compile(r"((-unsloth)?-bnb-\dbit|-hf)?(/snapshots/\w+)?/*$")


@dataclass(frozen=True, slots=True)
class LocalAdapter:
    name: str
    path: Path  # a PEFT folder, or a GGUF

    @property
    def files(self) -> list[Path]:
        """Those that say what it computes, with the weights last."""
        if not self.path.is_dir():
            return [self.path]
        weights = [self.path / name for name in PEFT_WEIGHTS]
        return [self.path / PEFT_CONFIG, next(filter(os.path.isfile, weights), weights[0])]

    def stated_base(self) -> str:
        """The name of the model that it was trained on, without its owner; empty if it does not say."""
        stated = None
        if self.path.is_dir():
            stated = read_object(self.path / PEFT_CONFIG).get("base_model_name_or_path")
        else:
            with contextlib.suppress(LoadError):  # loading it will say what is wrong
                stated = next(filter(None, map(read_leading_keys(self.path).text, GGUF_BASE_KEYS)), None)
        path = BASE_SUFFIX.sub("", stated[-300:].replace("\\", "/")) if isinstance(stated, str) else ""
        return re.split("/|--", path)[-1]


def is_copy_of(name: str, base: str) -> bool:
    """Whether a model's name holds that of a base, as its quantized copies' names do."""
    squeezed, wanted = (re.sub(r"[\W_]", "", text.casefold()) for text in (name, base))
    return bool(wanted) and wanted in squeezed


def local_adapters(
    model_dirs: Sequence[Path], taken: Collection[str] = (), given: LocalAdapter | None = None
) -> list[LocalAdapter]:
    """`given`, and those under the model folders. A name that is `taken` gets @lora."""
    adapters, names = dict[str, LocalAdapter](), {name.casefold() for name in taken}
    for found in chain(filter(None, [given]), *map(_adapters_under, model_dirs)):
        if (real := os.path.realpath(found.path)) not in adapters:
            choices = chain([found.name, f"{found.name}@lora"], (f"{found.name}@lora.{n}" for n in count(2)))
            name = next(name for name in choices if name.casefold() not in names)
            names.add(name.casefold())
            adapters[real] = LocalAdapter(name, found.path)
    return list(adapters.values())


def find_adapter(name: str, model_dirs: Sequence[Path]) -> LocalAdapter:
    """The adapter that --lora names: one under a model folder, or a path."""
    listed = local_adapters(model_dirs)
    if found := next((each for each in listed if each.name == name.rstrip("/")), None):
        return found
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if path.name in (PEFT_CONFIG, *PEFT_WEIGHTS):
        path = path.parent
    if not (os.path.isfile(path / PEFT_CONFIG) or is_adapter_gguf(path)):
        fault = (
            f"is neither a folder with {PEFT_CONFIG} nor a GGUF adapter"
            if os.path.exists(path)
            else "is not there"
        )
        raise LoadError(f"--lora {name} {fault}; give a PEFT folder or an adapter's GGUF")
    same = (each for each in listed if os.path.realpath(each.path) == os.path.realpath(path))
    return next(same, LocalAdapter(path.name if path.is_dir() else path.stem, path))


def _adapters_under(root: Path) -> Iterator[LocalAdapter]:
    for folder in walk(Path(os.path.abspath(root))):
        if hf_cache.is_repository(folder) or ollama.is_store(folder):
            folder.folders.clear()
        if folder.parts and PEFT_CONFIG in folder.files:
            yield LocalAdapter("/".join(folder.parts), folder.path)
        for name in folder.files:
            if name.lower().endswith(".gguf") and is_adapter_gguf(path := folder.path / name):
                yield LocalAdapter("/".join((*folder.parts, path.stem)), path)
