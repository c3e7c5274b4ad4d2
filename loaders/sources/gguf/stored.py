"""The tensors of a model's shards under the file's own names, each taken once and checked as it is."""

import math
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.sources.gguf.cursor import damaged, open_cursor, shown
from halfbyte.loaders.sources.gguf.header import Header, TensorEntry
from halfbyte.loaders.sources.gguf.modules import Fusion, Module, Order

# Text needs neither the towers and draft layers that Ollama keeps in the same file, nor the scales with
# which other programs round activations to 4 or 8 bits.
PASSED_OVER = re.compile(r"(v|a|mm|mtp|model\.vision_tower)\..*|.*\.input_scale")
LAYER_PREFIX = re.compile(r"blk\.([0-9]{1,9})\.")


@dataclass(frozen=True, slots=True)
class View:
    """Where a tensor lies. Of a stack it is the first expert's, and each next one is `stride` bytes on."""

    own_name: str  # the file's
    entry: TensorEntry
    stride: int = 0
    rows: Order | None = None  # which of the entry's rows are its own, if it takes turns with others

    def of_expert(self, index: int) -> TensorEntry:
        return replace(self.entry, offset=self.entry.offset + index * self.stride)


class StoredTensors:
    """What is left in it at the end has no place in the model."""

    def __init__(self, headers: Sequence[Header]) -> None:
        self.path = headers[0].path
        self._architecture = headers[0].architecture
        entries = (item for header in headers for item in header.tensors.items())
        self._left = {name: entry for name, entry in entries if not PASSED_OVER.fullmatch(name)}
        self._parts: dict[str, View] = {}  # of the fused tensors that have been split
        self._in_layers = {name[match.end() :] for name in self._left if (match := LAYER_PREFIX.match(name))}

    def __contains__(self, name: str) -> bool:
        return name in self._left or name in self._parts

    def in_any_layer(self, *names: str) -> bool:
        """Whether the file came with one of these, such as attn_q.bias, in some layer."""
        return not self._in_layers.isdisjoint(names)

    def spelling(self, *names: str) -> str:
        """The first of these names for a layer's module or tensor that the file uses, or else the first."""
        return next((name for name in names if self.in_any_layer(name, f"{name}.weight")), names[0])

    def entry(self, name: str) -> TensorEntry:
        if name not in self._left:
            raise LoadError(f"{self.path} has no tensor {name}; download or convert it again")
        return self._left[name]

    def take(self, name: str, shape: tuple[int, ...], experts: int = 0, *, matrix: bool = False) -> View:
        """A tensor, or a stack of `experts`. Only a `matrix` may be quantized."""
        if name in self._parts:
            return self._parts.pop(name)
        entry, whole = self.entry(name), (experts, *shape) if experts else shape
        if _squeezed(entry.shape) != _squeezed(whole) or (entry.type.quantized and shape[-1] == 1):
            shapes = f"the shape {list(entry.shape)}, but the file's settings call for {list(whole)}"
            raise damaged(entry.path, f"{name} has {shapes}")
        if entry.type.quantized and not matrix:
            raise LoadError(f"{entry.path}: {name} is {entry.type.name}, but must be F32, F16 or BF16")
        first = replace(self._left.pop(name), shape=shape)
        return View(name, first, first.nbytes)

    def take_divisors(self, name: str, count: int) -> list[float]:
        """What each rotary frequency is divided by."""
        entry = self.take(name, (count,)).entry
        if entry.type.name != "F32":
            raise LoadError(f"{entry.path}: {name} is {entry.type.name}, but must be F32")
        with open_cursor(entry.path) as cursor:
            divisors = struct.unpack(f"<{count}f", cursor.read_at(entry.offset, entry.nbytes))
        if not all(1e-6 < divisor < math.inf for divisor in divisors):
            raise damaged(entry.path, f"the values of {name} are not all positive numbers")
        return list(divisors)

    def split(self, layer: str, fused: str, fusion: Fusion, like: Module) -> None:
        """Stands a layer's fused tensors' parts in for them. `like` is one of the parts."""
        shapes = {"weight": (fusion.rows, *like.shape[1:]), "bias": (fusion.rows,), "scale": (1,)}
        for suffix, shape in shapes.items():
            name = f"{layer}{fused}.{suffix}"
            if name not in self or any(f"{layer}{part}.{suffix}" in self for part, _ in fusion.runs):
                continue
            whole = self.take(name, shape, like.experts, matrix=suffix == "weight")
            offset = whole.entry.offset
            for part, rows in fusion.runs:
                if suffix == "scale":
                    view = whole
                elif fusion.turns > 1 or len(dict(fusion.runs)) < len(fusion.runs):
                    view = replace(whole, rows=partial(fusion.rows_of, part))
                else:
                    view = replace(whole, entry=replace(whole.entry, shape=(rows, *shape[1:]), offset=offset))
                    offset += view.entry.nbytes
                self._parts[f"{layer}{part}.{suffix}"] = view

    def pass_over(self, layers: range) -> None:
        """Forgets the tensors of these layers."""
        for name in list(self._left):
            if (match := LAYER_PREFIX.match(name)) and int(match[1]) in layers:
                del self._left[name]

    def refuse_rest(self, layers: int) -> None:
        parts = ((view.own_name, view.entry) for view in self._parts.values())
        for name, entry in (*self._left.items(), *parts):
            raise LoadError(
                f"{entry.path} has the tensor {shown(name)}, for which halfbyte has no place "
                f"in a {self._architecture} model of {layers} layer{'s' * (layers > 1)}"
            )


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Writers differ in whether they keep a dimension of 1."""
    return tuple(size for size in shape if size > 1)
