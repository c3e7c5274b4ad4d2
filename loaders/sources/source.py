"""What a source provides: one copy of a model, whatever kind of files it lies in."""

import shutil
from abc import ABC, abstractmethod
from pathlib import Path

from halfbyte.loaders.config import Config
from halfbyte.loaders.formats.format import QuantizeConfig
from halfbyte.loaders.ggml_types import TypeTotal
from halfbyte.loaders.sources.gguf.header import Header
from halfbyte.loaders.sources.gguf.shards import is_gguf, read_shards
from halfbyte.loaders.sources.local.tasks import folder_purpose
from halfbyte.loaders.sources.local.walk import read_start
from halfbyte.loaders.sources.recipe import Recipe, folder_recipe
from halfbyte.loaders.sources.side_files import MODULES_FILE, module_list, side_files
from halfbyte.loaders.task import Task
from halfbyte.loaders.tensors import TensorStore
from halfbyte.loaders.tokenizer.gguf import gguf_tokenizer, save_gguf_tokenizer
from halfbyte.loaders.tokenizer.gguf.embedding import embedding_tokenizer
from halfbyte.loaders.tokenizer.tokenizer import Tokenizer, load_tokenizer
from halfbyte.loaders.tokenizer.vocabulary import TOKENIZER_FILES, has_vocabulary


class Source(ABC):
    """A config and named tensors, both in Hugging Face's words, and a tokenizer."""

    path: Path  # what stands for the weights in a message: their file, their index or their folder
    format: str | None = None  # set if the arrangement of the files is a format in itself
    variant = ""  # equal for the same weights in another container
    named_bits: int | None = None  # the bits that its file's name claims
    file_type: str | None = None  # the name that it states for its mix of types, such as Q4_K_M
    tensor_types: tuple[TypeTotal, ...] = ()  # with `file_type`; the most bytes first

    def __init__(self, folder: Path, config: Config) -> None:
        self.folder = folder
        self.name = folder.name
        self.config = config
        self.tokenizer_folder = folder  # or a GGUF; --tokenizer puts another in its place

    @property
    @abstractmethod
    def tensors(self) -> TensorStore:
        """The named tensors, listed when first asked for, so that a spare copy is never opened."""

    def draft_tensors(self) -> TensorStore:
        """A store that has the tensors of the model's draft head, if any. It may raise LoadError."""
        return self.tensors

    @property
    def quantize_config(self) -> QuantizeConfig:
        return QuantizeConfig.read(self.folder, self.config)

    @property
    def task(self) -> Task:
        return folder_purpose(self.folder, self.config.values).task

    def recipe(self) -> Recipe:
        """What an embedder or a reranker does before and after its layers."""
        return folder_recipe(self.folder)

    @property
    def paths(self) -> list[Path]:
        """Where the model lies, for a writer to keep away from."""
        return [self.folder, *self.tensors.files]

    @property
    def has_tokenizer(self) -> bool:
        if gguf := self._tokenizer_gguf():
            return "tokenizer.ggml.tokens" in gguf.metadata
        return has_vocabulary(self.tokenizer_folder)

    def tokenizer(self) -> Tokenizer:
        if gguf := self._tokenizer_gguf():
            read = gguf_tokenizer if self.task == "generate" else embedding_tokenizer
            return read(gguf.metadata, gguf.path, self._embedding_rows)
        return load_tokenizer(self.tokenizer_folder, self.config)

    def sampling_defaults(self) -> dict[str, float]:
        """Sampler settings, by a request's names, for the requests that leave them unset."""
        return {}

    def save_tokenizer(self, folder: Path) -> None:
        """Writes the tokenizer and the generation config into a new model folder."""
        self._write_tokenizer(folder)
        if (path := self.folder / "generation_config.json").exists():
            shutil.copyfile(path, folder / path.name)

    def _write_tokenizer(self, folder: Path) -> None:
        if gguf := self._tokenizer_gguf():
            save_gguf_tokenizer(gguf.metadata, gguf.path, folder, self._embedding_rows)
            return
        origin = self.tokenizer_folder
        paths = filter(Path.is_file, [*origin.glob("*"), *origin.glob("*/*")])
        names = {path.relative_to(origin).as_posix() for path in paths}
        modules = [subfolder for _, subfolder in module_list(read_start(origin / MODULES_FILE))]
        own = [name for name in TOKENIZER_FILES if (origin / name).exists()]
        for name in (*own, *side_files(names, modules)):
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(origin / name, folder / name)

    def _tokenizer_gguf(self) -> Header | None:
        return read_shards(self.tokenizer_folder)[0] if is_gguf(self.tokenizer_folder) else None

    @property
    def _embedding_rows(self) -> int | None:
        return self.config.count("vocab_size") if "vocab_size" in self.config else None

    def restrict_to_rank(self, rank: int, ranks: int) -> None:  # noqa: B027
        """Lets files that are split for these ranks leave the other ranks' values unread, as zeros."""
