"""Refuses a bad GGUF in a moment, where importing torch or starting a worker takes seconds."""

from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.choice import WeightChoice
from halfbyte.loaders.sources.gguf.model import read_model
from halfbyte.loaders.sources.locate import ModelDirs, find_local


def refuse_bad_gguf(name: str | None, model_dirs: ModelDirs, bits: int | None = None) -> None:
    """Checks a model's headers, if the name means a GGUF on this machine."""
    found = find_local(name, model_dirs, WeightChoice(bits)) if name else None
    if found and found.problem:
        raise LoadError(found.problem)
    if found and found.gguf:
        read_model(found.path)
