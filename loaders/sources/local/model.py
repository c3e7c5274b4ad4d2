"""A model on this machine, and the names that it goes by."""

from dataclasses import dataclass, replace
from pathlib import Path

from halfbyte.loaders.sources.local.tasks import purpose_of
from halfbyte.loaders.sources.quantizations import FLOAT_BITS, GgufFiles
from halfbyte.loaders.task import Task


@dataclass(frozen=True, slots=True, kw_only=True)
class LocalModel:
    name: str  # unique in a listing; empty for a path to a model that its source names
    path: Path  # what a source is found at: a folder, a GGUF or its first shard
    group: str = ""  # the name that it shares with its other quantizations
    gguf: GgufFiles | None = None
    aliases: tuple[str, ...] = ()
    store: str | None = None  # the program that holds it; None in a folder of the user's
    root: Path | None = None  # the model folder or store that it was listed in
    manifest: Path | None = None  # Ollama's
    problem: str | None = None  # why it cannot load, if its listing shows that
    task: Task = "generate"

    @property
    def is_quantized_gguf(self) -> bool:
        """Whether it is a GGUF whose name does not say that it holds floats."""
        return self.gguf is not None and (self.gguf.bits or 0) < FLOAT_BITS

    def with_task(self) -> "LocalModel":
        """With the task that its files show, and as a problem an encoder family that does not run."""
        purpose = purpose_of(self.path)
        return replace(self, task=purpose.task, problem=self.problem or purpose.problem)


def as_file_name(name: str) -> str:
    """A model's name as that of a copy's folder: llama3.2_1b for llama3.2:1b."""
    return name.replace("/", "_").replace(":", "_")
