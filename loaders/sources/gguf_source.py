"""The source that is a GGUF file, or the shards of one."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from halfbyte.loaders.config import Config
from halfbyte.loaders.formats.format import QuantizeConfig
from halfbyte.loaders.ggml_types import TypeTotal
from halfbyte.loaders.sources.choice import WeightChoice
from halfbyte.loaders.sources.gguf.header import Header, TensorEntry
from halfbyte.loaders.sources.gguf.model import GgufModel, read_model
from halfbyte.loaders.sources.gguf.modules import RowOrder
from halfbyte.loaders.sources.gguf.settings import Sizes
from halfbyte.loaders.sources.gguf.shards import is_gguf, model_stem
from halfbyte.loaders.sources.source import Source
from halfbyte.loaders.tensors import LazyTensor, TensorStore, tensor_at
from halfbyte.loaders.tokenizer.gguf import gguf_sampling_defaults

logger = logging.getLogger(__name__)

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}


class GgufStore(TensorStore):
    """The tensors under Hugging Face's names, with what the converter did to them undone."""

    keeps_types = True

    def __init__(self, model: GgufModel) -> None:
        super().__init__(model.headers[0].path, [])
        self.files = [header.path for header in model.headers]
        self.file_bytes = sum(header.file_bytes for header in model.headers)
        self._own_names: dict[str, str] = {}
        for name, (own_name, module, entries) in model.modules.items():
            self._own_names[name] = own_name
            for suffix, entry in entries.items():
                tensor = _lazy_tensor(entry)
                if module.row_order and suffix != "scale":
                    tensor = _reordered(tensor, module.row_order, model.sizes)
                if module.transposed and suffix == "weight" and not tensor.ggml_type:
                    tensor = _transposed(tensor)
                self._tensors[f"{name}.{suffix}"] = tensor
                self._own_names[f"{name}.{suffix}"] = f"{own_name}.{suffix}"

    def name_in_file(self, name: str) -> str:
        return self._own_names.get(name, name)


def _lazy_tensor(entry: TensorEntry) -> LazyTensor:
    if not entry.type.quantized:
        layout = torch.empty(entry.shape, dtype=FLOATS[entry.type.name], device="meta")
        return tensor_at(entry.path, entry.offset, layout)
    rows, inputs = entry.shape
    layout = torch.empty(rows, entry.type.row_bytes(inputs), dtype=torch.uint8, device="meta")
    return replace(tensor_at(entry.path, entry.offset, layout), shape=entry.shape, ggml_type=entry.type)


def _reordered(tensor: LazyTensor, order: RowOrder, sizes: Sizes) -> LazyTensor:
    """Blocks never span rows, so quantized rows move as they are."""

    def read() -> Tensor:
        return tensor.read().index_select(0, torch.from_numpy(order(tensor.shape[0], sizes)))

    return replace(tensor, read=read, location=None)


def _transposed(tensor: LazyTensor) -> LazyTensor:
    return LazyTensor(tensor.dtype, tensor.shape[::-1], lambda: tensor.read().T.contiguous())


class GgufSource(Source):
    format = "gguf"

    def __init__(self, path: Path) -> None:
        """`path` is the file, or any of its shards."""
        model = read_model(path)
        first = model.headers[0]
        if model.ignored:
            logger.warning("%s has settings that are not applied: %s", path, ", ".join(model.ignored[:10]))
        super().__init__(first.path.parent, Config(str(first.path), model.config))
        self.path = self.tokenizer_folder = first.path
        self.name = model_stem(first.path.name) or first.path.name
        self.file_type, self.tensor_types = first.file_type, _type_totals(model.headers)
        self._store = GgufStore(model)
        self._metadata = first.metadata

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

    def sampling_defaults(self) -> dict[str, float]:
        return gguf_sampling_defaults(self._metadata, self.path)

    def save_tokenizer(self, folder: Path) -> None:
        """A generation_config.json in the same folder is another model's too."""
        self._write_tokenizer(folder)


def _type_totals(headers: Sequence[Header]) -> tuple[TypeTotal, ...]:
    sizes = defaultdict(list)
    for entry in (entry for header in headers for entry in header.tensors.values()):
        sizes[entry.type.name].append(entry.nbytes)
    totals = (TypeTotal(name, len(each), sum(each)) for name, each in sizes.items())
    return tuple(sorted(totals, key=lambda total: -total.size_bytes))


def find(path: Path, choice: WeightChoice, ranks: int) -> list[Source]:
    return [GgufSource(path)] if is_gguf(path) else []
