"""The tensors of a model's shards under the file's own names, each taken once and checked as it is."""

import re
from collections.abc import Sequence
from dataclasses import replace

import torch

from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.gguf.cursor import damaged, shown
from halfbyte.loaders.sources.gguf.header import Header, TensorEntry
from halfbyte.loaders.sources.gguf.settings import Sizes
from halfbyte.loaders.tensors import LazyTensor, tensor_at

FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# Text needs neither the towers and draft layers that Ollama keeps in the same file, nor the scales with
# which other programs round activations to 4 or 8 bits.
PASSED_OVER = re.compile(r"(v|a|mm|mtp)\..*|.*\.input_scale")
DIVISORS = "rope_freqs.weight"


def lazy_tensor(entry: TensorEntry) -> LazyTensor:
    if not entry.type.quantized:
        layout = torch.empty(entry.shape, dtype=FLOATS[entry.type.name], device="meta")
        return tensor_at(entry.path, entry.offset, layout)
    rows, inputs = entry.shape
    layout = torch.empty(rows, entry.type.row_bytes(inputs), dtype=torch.uint8, device="meta")
    return replace(tensor_at(entry.path, entry.offset, layout), shape=entry.shape, ggml_type=entry.type)


class StoredTensors:
    """What is left in it at the end has no place in the model."""

    def __init__(self, headers: Sequence[Header]) -> None:
        self.path = headers[0].path
        self._architecture = headers[0].architecture
        entries = (item for header in headers for item in header.tensors.items())
        self._left = {name: entry for name, entry in entries if not PASSED_OVER.fullmatch(name)}
        self._names = frozenset(self._left)

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def has_bias(self, *modules: str) -> bool:
        """Whether the first layer has a bias in any of these."""
        return any(f"blk.0.{module}.bias" in self._names for module in modules)

    def embedding_rows(self) -> int:
        return self._entry("token_embd.weight").shape[0]

    def take(self, name: str, shape: tuple[int, ...]) -> TensorEntry:
        entry = self._entry(name)
        if entry.shape != shape:
            shapes = f"the shape {list(entry.shape)}, but the file's settings call for {list(shape)}"
            raise damaged(entry.path, f"{name} has {shapes}")
        if len(shape) == 1 and entry.type.quantized:
            raise LoadError(
                f"{entry.path}: {name} is {entry.type.name}, but a vector must be F32, F16 or BF16"
            )
        return self._left.pop(name)

    def take_divisors(self, count: int) -> list[float] | None:
        """What each rotary frequency is divided by, if the file says."""
        if DIVISORS not in self:
            return None
        entry = self.take(DIVISORS, (count,))
        if count > 1 << 16:
            raise damaged(entry.path, f"{DIVISORS} has {count:,} values, more than any head has pairs")
        divisors = lazy_tensor(entry).read().float()
        if not (divisors.isfinite() & (divisors > 1e-6)).all():
            raise damaged(entry.path, f"the values of {DIVISORS} are not all positive numbers")
        return divisors.tolist()

    def split_qkv(self, layer: str, sizes: Sizes) -> None:
        """Stands attn_q, attn_k and attn_v in for a layer's attn_qkv, which the converter may have fused."""
        parts = {"attn_q": sizes.queries, "attn_k": sizes.keys, "attn_v": sizes.keys}
        for suffix, shape in (("weight", (sizes.qkv, sizes.hidden)), ("bias", (sizes.qkv,)), ("scale", (1,))):
            name = f"{layer}attn_qkv.{suffix}"
            if name not in self or any(f"{layer}{part}.{suffix}" in self for part in parts):
                continue
            entry = self.take(name, shape)
            for part, rows in parts.items():
                if suffix != "scale":
                    entry = replace(entry, shape=(rows, *shape[1:]))
                self._left[f"{layer}{part}.{suffix}"] = entry
                if suffix != "scale":
                    entry = replace(entry, offset=entry.offset + entry.nbytes)

    def refuse_rest(self, layers: int) -> None:
        for name, entry in self._left.items():
            raise LoadError(
                f"{entry.path} has the tensor {shown(name)}, for which halfbyte has no place "
                f"in a {self._architecture} model of {layers} layer{'s' * (layers > 1)}"
            )

    def _entry(self, name: str) -> TensorEntry:
        if name not in self:
            raise LoadError(f"{self.path} has no tensor {name}; download or convert it again")
        return self._left[name]
