"""A tower's settings and tensors, in one form whatever files they came from.

Settings have Hugging Face's words. Tensors have llama.cpp's names, which are the same in every family, and
`v.patch_embd.weight` is [width, 3, patch, patch].
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from halfbyte.kernels.ops import Norm, NormKind, Projection
from halfbyte.loaders.config import Config
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.formats import find_linear
from halfbyte.loaders.formats.floats import require_finite
from halfbyte.loaders.formats.format import FLOAT_TYPES, LinearName, QuantizeConfig
from halfbyte.loaders.tensors import LazyTensor, TensorStore
from halfbyte.loaders.vision.kinds import Kind

Renames = Iterable[tuple[str, str]]  # patterns and their replacements, applied in turn
Shape = tuple[int, ...]

PATCHES = "v.patch_embd.weight"


class TowerStore(TensorStore):
    """The tower's share of some tensors, renamed."""

    def __init__(
        self,
        path: Path,
        files: Iterable[Path],
        tensors: Mapping[str, LazyTensor],
        renames: Renames,
        is_gguf: bool,
    ) -> None:
        super().__init__(path, [])
        self.files, self.keeps_types = list(files), is_gguf
        self._own_names: dict[str, str] = {}
        for own_name, tensor in tensors.items():
            name = own_name
            for pattern, replacement in renames:
                name = re.sub(pattern, replacement, name)
            if name.startswith(("v.", "mm.")):
                self._tensors[name], self._own_names[name] = tensor, own_name

    def name_in_file(self, name: str) -> str:
        return self._own_names.get(name, self._own_names.get(f"{name}.weight", name))

    def mismatch(self, name: str, expected: str) -> LoadError:
        return LoadError(
            f"{self.path}: {self.name_in_file(name)} has shape {list(self[name].shape)}, but the model calls "
            f"for {expected}; check that the tower and the model belong together"
        )

    def floats(self, name: str) -> Tensor:
        tensor = self[name]
        with self.naming_damage(name):
            if not tensor.ggml_type:
                return require_finite(tensor.read().float())
            linear = LinearName(name.removesuffix(".weight"), tensor.shape[0], tensor.shape[1])
            weight = find_linear(self, linear, QuantizeConfig.read(self.path, Config("", {}))).read()
        return weight if isinstance(weight, Tensor) else weight.dequantize().float()

    def rearrange(self, name: str, shape: Shape, change: Callable[[Tensor], Tensor], copies: int = 1) -> None:
        """Presents a tensor as `change` leaves it. It is stored with `copies` times the values of `shape`."""
        if math.prod(self[name].shape) != copies * math.prod(shape):
            raise self.mismatch(name, str(list(shape)))
        before = self.replacing((), {})
        self._tensors[name] = LazyTensor(
            torch.float32, shape, lambda: change(before.floats(name)).reshape(shape).contiguous()
        )


@dataclass(frozen=True, slots=True)
class StoredTower:
    kind: Kind
    config: Config  # the vision config, where `merge_size` patches in a row make one token's side
    processor: Config  # the image processor's
    tensors: TowerStore
    quantize_config: QuantizeConfig


class TowerWeights:
    """Checks each tensor as it is expected, and reads it later."""

    def __init__(self, stored: StoredTower) -> None:
        self.store = stored.tensors
        self._quantize_config = stored.quantize_config
        self._linears: dict[str, Callable[[], Projection]] = {}

    def expect(self, name: str, *shape: int) -> None:
        tensor = self.store[name]
        self.store.expect(name, *shape, dtypes=[tensor.dtype] if tensor.ggml_type else FLOAT_TYPES)

    def expect_norm(self, name: str, kind: NormKind, width: int) -> None:
        for part in ("weight", "bias") if kind == "layer" else ("weight",):
            self.expect(f"{name}.{part}", width)

    def expect_linear(self, name: str, outputs: int, inputs: int, *, bias: bool) -> None:
        found = find_linear(self.store, LinearName(name, outputs, inputs), self._quantize_config)
        if bias:
            self.expect(f"{name}.bias", outputs)

        def read() -> Projection:
            with self.store.naming_damage(name):
                return Projection(found.read(), self.store.floats(f"{name}.bias") if bias else None)

        self._linears[name] = read

    def linear(self, name: str) -> Projection:
        return self._linears[name]()

    def norm(self, name: str, kind: NormKind, eps: float) -> Norm:
        bias = self.store.floats(f"{name}.bias") if kind == "layer" else None
        return Norm(kind, self.store.floats(f"{name}.weight"), bias, eps)

    def patch_linear(self, *, bias: bool) -> Projection:
        offsets = self.store.floats("v.patch_embd.bias") if bias else None
        return Projection(self.store.floats(PATCHES).flatten(1), offsets)
