"""A GGUF's tensors under Hugging Face's names, with what the converter did to them undone."""

from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from halfbyte.loaders.sources.gguf.architectures import Architecture
from halfbyte.loaders.sources.gguf.header import Header
from halfbyte.loaders.sources.gguf.modules import Module, RowOrder
from halfbyte.loaders.sources.gguf.settings import Sizes
from halfbyte.loaders.sources.gguf.stored import StoredTensors, lazy_tensor
from halfbyte.loaders.tensors import LazyTensor, TensorStore


class GgufStore(TensorStore):
    """Creating one checks every tensor's presence and shape, so that errors can use the file's own names."""

    keeps_types = True

    def __init__(
        self, headers: Sequence[Header], architecture: Architecture, sizes: Sizes, stored: StoredTensors
    ) -> None:
        super().__init__(headers[0].path, [])
        self.files = [header.path for header in headers]
        self.file_bytes = sum(header.file_bytes for header in headers)
        self._sizes, self._stored = sizes, stored
        self._own_names: dict[str, str] = {}
        for own, module in architecture.outer.items():
            self._add(own, module.name, module, has_bias=f"{own}.bias" in stored)
        if "attn_qkv" not in architecture.layer:
            for index in range(sizes.layers):
                stored.split_qkv(f"blk.{index}.", sizes)
        for own, module in architecture.layer.items():
            has_bias = any(f"blk.{index}.{own}.bias" in stored for index in range(sizes.layers))
            for index in range(sizes.layers):
                name = f"{architecture.layers}.{index}.{module.name}"
                self._add(f"blk.{index}.{own}", name, module, has_bias=has_bias)
        stored.refuse_rest(sizes.layers)

    def name_in_file(self, name: str) -> str:
        return self._own_names.get(name, name)

    def _add(self, own: str, name: str, module: Module, *, has_bias: bool) -> None:
        stored, shape = self._stored, tuple(getattr(self._sizes, size) for size in module.shape)
        shapes = {}
        if not module.optional or f"{own}.weight" in stored:
            shapes["weight"] = shape
            if module.linear and f"{own}.scale" in stored:
                shapes["scale"] = (1,)
        if module.bias == "always" or (module.bias == "optional" and has_bias):
            shapes["bias"] = shape[:1]
        self._own_names[name] = own
        for suffix, expected in shapes.items():
            tensor = lazy_tensor(stored.take(f"{own}.{suffix}", expected))
            if module.row_order and suffix != "scale":
                tensor = _reordered(tensor, module.row_order, self._sizes)
            if module.transposed and suffix == "weight" and not tensor.ggml_type:
                tensor = _transposed(tensor)
            self._tensors[f"{name}.{suffix}"] = tensor
            self._own_names[f"{name}.{suffix}"] = f"{own}.{suffix}"


def _reordered(tensor: LazyTensor, order: RowOrder, sizes: Sizes) -> LazyTensor:
    """Blocks never span rows, so quantized rows move as they are."""

    def read() -> Tensor:
        return tensor.read().index_select(0, order(tensor.shape[0], sizes))

    return replace(tensor, read=read, location=None)


def _transposed(tensor: LazyTensor) -> LazyTensor:
    return LazyTensor(tensor.dtype, tensor.shape[::-1], lambda: tensor.read().T.contiguous())
