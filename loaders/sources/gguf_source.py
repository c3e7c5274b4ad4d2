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
from halfbyte.loaders.sources.gguf.modules import Module, Order
from halfbyte.loaders.sources.gguf.shards import is_gguf, model_stem
from halfbyte.loaders.sources.gguf.stored import View
from halfbyte.loaders.sources.local.tasks import gguf_purpose
from halfbyte.loaders.sources.recipe import Recipe, gguf_recipe
from halfbyte.loaders.sources.source import Source
from halfbyte.loaders.task import Task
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
        for pattern, (own_name, module, views) in model.modules.items():
            for expert in range(module.experts or 1):
                name = pattern.format(expert)
                self._own_names[name] = own_name
                for suffix, view in views.items():
                    self._tensors[name + suffix] = _restored(view, expert, module, suffix)
                    self._own_names[name + suffix] = view.own_name

    def name_in_file(self, name: str) -> str:
        return self._own_names.get(name, name)


def _restored(view: View, expert: int, module: Module, suffix: str) -> LazyTensor:
    """One of a module's tensors as Hugging Face has it."""
    tensor = lazy_tensor(view.of_expert(expert))
    if suffix == ".scale":
        return tensor
    for order in filter(None, (view.rows, module.row_order)):
        tensor = _with_rows(tensor, order, module.shape[0])
    if suffix == ".bias":
        return tensor
    if module.column_order:
        tensor = _with_columns(tensor, module.column_order)
    match module.change:
        case "transposed" if not tensor.ggml_type:
            return LazyTensor(tensor.dtype, tensor.shape[::-1], lambda: tensor.read().T.contiguous())
        case "plus_one":
            return LazyTensor(torch.float32, tensor.shape, lambda: tensor.read().float() - 1)
        case "negative_exp":
            return LazyTensor(torch.float32, tensor.shape, lambda: tensor.read().float().neg().log())
    return tensor


def lazy_tensor(entry: TensorEntry) -> LazyTensor:
    if not entry.type.quantized:
        layout = torch.empty(entry.shape, dtype=FLOATS[entry.type.name], device="meta")
        return tensor_at(entry.path, entry.offset, layout)
    rows, inputs = entry.shape
    layout = torch.empty(rows, entry.type.row_bytes(inputs), dtype=torch.uint8, device="meta")
    return replace(tensor_at(entry.path, entry.offset, layout), shape=entry.shape, ggml_type=entry.type)


def _with_rows(tensor: LazyTensor, order: Order, rows: int) -> LazyTensor:
    """Blocks never span rows, so quantized rows move as they are."""

    def read() -> Tensor:
        return tensor.read().index_select(0, torch.from_numpy(order()))

    return replace(tensor, shape=(rows, *tensor.shape[1:]), read=read, location=None)


def _with_columns(tensor: LazyTensor, order: Order) -> LazyTensor:
    def read() -> Tensor:
        runs = torch.from_numpy(order())
        return tensor.read().unflatten(1, (len(runs), -1)).index_select(1, runs).flatten(1)

    return replace(tensor, read=read, location=None)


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
        self._model, self._store = model, GgufStore(model)
        self._header = first

    @property
    def tensors(self) -> TensorStore:
        return self._store

    def draft_tensors(self) -> TensorStore:
        return GgufStore(replace(self._model, modules=self._model.draft_modules()))

    @property
    def quantize_config(self) -> QuantizeConfig:
        """It states nothing: a quantize_config.json in the same folder is another model's."""
        return QuantizeConfig.read(self.path, self.config)

    @property
    def task(self) -> Task:
        return gguf_purpose(self.path, self._header.metadata, self._header.tensors).task

    def recipe(self) -> Recipe:
        return gguf_recipe(self._header)

    @property
    def paths(self) -> list[Path]:
        """The files alone, since their folder may be the one that holds every model."""
        return list(self._store.files)

    def sampling_defaults(self) -> dict[str, float]:
        return gguf_sampling_defaults(self._header.metadata, self.path)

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
