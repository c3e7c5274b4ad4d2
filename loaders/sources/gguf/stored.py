"""The tensors of a model's shards under the file's own names, each taken once and checked as it is."""

import math
import re
import struct
from collections.abc import Sequence
from dataclasses import replace

from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.gguf.cursor import damaged, open_cursor, shown
from halfbyte.loaders.sources.gguf.header import Header, TensorEntry
from halfbyte.loaders.sources.gguf.settings import Sizes

# Text needs neither the towers and draft layers that Ollama keeps in the same file, nor the scales with
# which other programs round activations to 4 or 8 bits.
PASSED_OVER = re.compile(r"(v|a|mm|mtp)\..*|.*\.input_scale")
DIVISORS = "rope_freqs.weight"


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
        if entry.type.name != "F32":
            raise LoadError(f"{entry.path}: {DIVISORS} is {entry.type.name}, but must be F32")
        with open_cursor(entry.path) as cursor:
            divisors = struct.unpack(f"<{count}f", cursor.read_at(entry.offset, entry.nbytes))
        if not all(1e-6 < divisor < math.inf for divisor in divisors):
            raise damaged(entry.path, f"the values of {DIVISORS} are not all positive numbers")
        return list(divisors)

    def split_qkv(self, layer: str, sizes: Sizes) -> None:
        """Stands attn_q, attn_k and attn_v in for a layer's attn_qkv, which the converter may have fused."""
        parts = {f"{layer}attn_q": sizes.queries, f"{layer}attn_k": sizes.keys, f"{layer}attn_v": sizes.keys}
        for suffix, shape in (("weight", (sizes.qkv, sizes.hidden)), ("bias", (sizes.qkv,)), ("scale", (1,))):
            name = f"{layer}attn_qkv.{suffix}"
            if name not in self or any(f"{part}.{suffix}" in self for part in parts):
                continue
            whole = self.take(name, shape)
            offset = whole.offset
            for part, rows in parts.items():
                own_rows = replace(whole, shape=(rows, *shape[1:]), offset=offset)
                self._left[f"{part}.{suffix}"] = whole if suffix == "scale" else own_rows
                offset += own_rows.nbytes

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
