"""Where other programs keep their models. halfbyte only ever reads these folders."""

import os
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from halfbyte.loaders.sources.local import hf_cache, ollama
from halfbyte.loaders.sources.local.walk import read_object, read_start, walk

LM_STUDIO, LLAMA_CPP = "LM Studio", "llama.cpp"
OLLAMA_SERVICE = Path("/usr/share/ollama/.ollama/models")  # of Ollama's installer on Linux


@dataclass(frozen=True, slots=True)
class Store:
    program: str
    folder: Path


def known_stores() -> list[Store]:
    """Each program's folders, as its environment variables and settings say. They need not exist."""
    home = Path(os.path.expanduser("~"))
    cache = _variable("XDG_CACHE_HOME") or home / ".cache"
    hub = _variable("HF_HUB_CACHE") or _variable("HUGGINGFACE_HUB_CACHE")
    own_ollama = _variable("OLLAMA_MODELS")
    folders = {
        ollama.STORE: [own_ollama] if own_ollama else [home / ".ollama/models", OLLAMA_SERVICE],
        LM_STUDIO: _lm_studio_folders(home),
        hf_cache.STORE: [hub or (_variable("HF_HOME") or cache / "huggingface") / "hub"],
        LLAMA_CPP: [_variable("LLAMA_CACHE") or platformdirs.user_cache_path("llama.cpp", appauthor=False)],
    }
    return [Store(program, folder.absolute()) for program, each in folders.items() for folder in each]


def is_store(folder: Path) -> bool:
    """Whether a folder is another program's or lies in one, by where it is or by what it holds."""
    real = Path(os.path.realpath(folder))
    for store in known_stores():
        root = Path(os.path.realpath(store.folder))
        # A Hugging Face cache owns only its models-- folders, and may be a whole disk.
        if real == root or (store.program != hf_cache.STORE and real.is_relative_to(root)):
            return True
    if any(part.startswith(hf_cache.PREFIX) for part in real.parts):
        return True
    if any(all(os.path.isdir(each / name) for name in ollama.FOLDERS) for each in (real, *real.parents)):
        return True
    # A models folder of the user's own may have had a repository cached into it.
    names = top.folders if (top := next(walk(folder), None)) else []
    return bool(names) and all(name.startswith((hf_cache.PREFIX, *hf_cache.OTHER_PREFIXES)) for name in names)


def _variable(name: str) -> Path | None:
    value = os.environ.get(name, "").strip()
    return Path(os.path.expanduser(value)) if value else None


def _lm_studio_folders(home: Path) -> list[Path]:
    pointer = os.fsdecode(read_start(home / ".lmstudio-home-pointer", 4096)).strip().strip('"')
    homes = [Path(pointer), home / ".lmstudio", home / ".cache/lm-studio"]
    chosen = [Path(str(read_object(each / "settings.json").get("downloadsFolder"))) for each in homes]
    folders = [*chosen, *(each / "models" for each in homes)]
    return [folder for folder in folders if folder.is_absolute() and os.path.isdir(folder)]
