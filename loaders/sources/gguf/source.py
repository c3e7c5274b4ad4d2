"""The source that is a GGUF file, or the shards of one."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from halfbyte.loaders.config import Config
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.formats.format import QuantizeConfig
from halfbyte.loaders.ggml_types import TypeTotal
from halfbyte.loaders.sources.choice import WeightChoice
from halfbyte.loaders.sources.gguf.architectures import ARCHITECTURES, Architecture
from halfbyte.loaders.sources.gguf.cursor import shown
from halfbyte.loaders.sources.gguf.header import Header
from halfbyte.loaders.sources.gguf.settings import Settings, Sizes
from halfbyte.loaders.sources.gguf.shards import is_gguf, model_stem, read_shards
from halfbyte.loaders.sources.gguf.store import GgufStore
from halfbyte.loaders.sources.gguf.stored import StoredTensors
from halfbyte.loaders.sources.source import Source
from halfbyte.loaders.tensors import TensorStore
from halfbyte.loaders.tokenizer.gguf import gguf_sampling_defaults, gguf_tokenizer, save_gguf_tokenizer
from halfbyte.loaders.tokenizer.tokenizer import Tokenizer

COMPANIONS = {
    "projector": "a projector (mmproj) for pictures or sound",
    "adapter": "a LoRA adapter",
    "imatrix": "an importance matrix (imatrix)",
    "vocabulary": "a vocabulary with no weights",
}
ROTATED_WEIGHTS = "prism.hadamard."


class GgufSource(Source):
    format = "gguf"

    def __init__(self, path: Path) -> None:
        """`path` is the file, or any of its shards."""
        headers = read_shards(path)
        first = headers[0]
        architecture = _architecture(first)
        settings, stored = Settings(first), StoredTensors(headers)
        settings.refuse_features()
        sizes = Sizes.read(settings, stored.embedding_rows())
        fields = architecture.config(settings, sizes, stored)
        settings.refuse_unread()
        fields |= {"vocab_size": sizes.tokens, "tie_word_embeddings": "output.weight" not in stored}
        for role in ("bos", "eos"):
            token = first.metadata.integer(f"tokenizer.ggml.{role}_token_id")
            fields[f"{role}_token_id"] = token if token is not None and 0 <= token < sizes.tokens else None
        super().__init__(first.path.parent, Config(str(first.path), fields))
        self.path = self.tokenizer_folder = first.path
        self.name = model_stem(first.path.name) or first.path.name
        self.file_type, self.tensor_types = first.file_type, _type_totals(headers)
        self._store = GgufStore(headers, architecture, sizes, stored)
        self._metadata, self._rows = first.metadata, sizes.tokens

    @property
    def tensors(self) -> TensorStore:
        return self._store

    @property
    def quantize_config(self) -> QuantizeConfig:
        """It states nothing: a quantize_config.json in the same folder is another model's."""
        return QuantizeConfig.read(self.path, self.config)

    @property
    def paths(self) -> list[Path]:
        """The files alone, since their folder may be the one that holds every model."""
        return list(self._store.files)

    @property
    def has_tokenizer(self) -> bool:
        if self._uses_own_tokenizer:
            return "tokenizer.ggml.tokens" in self._metadata
        return super().has_tokenizer

    def tokenizer(self) -> Tokenizer:
        if self._uses_own_tokenizer:
            return gguf_tokenizer(self._metadata, self.path, self._rows)
        return super().tokenizer()

    def sampling_defaults(self) -> dict[str, float]:
        return gguf_sampling_defaults(self._metadata, self.path)

    def save_tokenizer(self, folder: Path) -> None:
        if self._uses_own_tokenizer:
            save_gguf_tokenizer(self._metadata, self.path, folder, self._rows)
        else:
            self._copy_tokenizer(folder)

    @property
    def _uses_own_tokenizer(self) -> bool:
        return self.tokenizer_folder == self.path


def _architecture(header: Header) -> Architecture:
    """The architecture of a file that holds a model of ours."""
    path, name = header.path, header.architecture
    if header.kind != "model":
        raise LoadError(f"{path} is {COMPANIONS[header.kind]}, not a model; name the model's own GGUF")
    if name is None:
        raise LoadError(f"{path} names no general.architecture; download or convert it again")
    if name not in ARCHITECTURES:
        raise LoadError(
            f"{path} has the architecture {shown(name)}, which halfbyte does not run from a GGUF; "
            f"it runs {', '.join(ARCHITECTURES)}"
        )
    for key in header.metadata:
        if key.startswith(ROTATED_WEIGHTS):
            raise LoadError(
                f"{path} has {shown(key)}: its weights are rotated, which halfbyte does not support; "
                "get another quantization, such as Q4_K_M"
            )
    return ARCHITECTURES[name]


def _type_totals(headers: Sequence[Header]) -> tuple[TypeTotal, ...]:
    sizes = defaultdict(list)
    for entry in (entry for header in headers for entry in header.tensors.values()):
        sizes[entry.type.name].append(entry.nbytes)
    totals = (TypeTotal(name, len(each), sum(each)) for name, each in sizes.items())
    return tuple(sorted(totals, key=lambda total: -total.size_bytes))


def find(path: Path, choice: WeightChoice, ranks: int) -> list[Source]:
    return [GgufSource(path)] if is_gguf(path) else []
