"""The tensors of a planned file, and where in the checkpoint each one's rows come from."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from halfbyte.loaders.checkpoints.native import Matrix, NativeCheckpoint, block_matrices
from halfbyte.loaders.formats.format import LinearName
from halfbyte.loaders.sources.gguf.model import layer_fusions
from halfbyte.loaders.sources.gguf.modules import Change, Fusion, Module
from halfbyte.modules.convert.gguf.architectures import TARGETS, unwritable
from halfbyte.modules.convert.gguf.read_back import ReadBack
from halfbyte.modules.convert.gguf.settings import FileSettings

Placed = tuple[np.ndarray, "Rows"]  # rows, and their places in a larger tensor


@dataclass(frozen=True, slots=True, eq=False)
class Rows:
    """A matrix, or one expert of a stack: the rows of `linears` end to end, of which it takes `order`."""

    linears: tuple[LinearName, ...]
    order: np.ndarray | None = None

    @property
    def indices(self) -> np.ndarray:
        return np.arange(sum(one.out_features for one in self.linears)) if self.order is None else self.order


@dataclass(frozen=True, slots=True, eq=False)
class LinearTensor:
    """The weights or the biases of linears."""

    name: str
    shape: tuple[int, ...]
    parts: tuple[Rows, ...]  # one for each expert
    columns: np.ndarray | None = None  # the checkpoint's input for each of the file's
    is_bias: bool = False

    @property
    def linears(self) -> tuple[LinearName, ...]:
        return tuple(linear for part in self.parts for linear in part.linears)


@dataclass(frozen=True, slots=True, eq=False)
class PlainTensor:
    """Any other tensor. It is written in F32."""

    name: str
    shape: tuple[int, ...]
    source: str | Sequence[float]  # its name in the checkpoint's store, or its values
    order: np.ndarray | None = None  # the source's row for each of the file's
    change: Change | None = None


FileTensor = LinearTensor | PlainTensor


class TensorPlanner:
    """Reverses the reader's description. A family's roles link its names to the checkpoint's."""

    def __init__(self, checkpoint: NativeCheckpoint, settings: FileSettings, read: ReadBack) -> None:
        self._checkpoint, self._settings = checkpoint, settings
        self._description, self._layout = read
        self._target = TARGETS[settings.architecture]

    def tensors(self) -> Iterator[FileTensor]:
        for name, values in self._settings.divisors.items():
            yield PlainTensor(name, (len(values),), values)
        yield from self._outer()
        for index in range(len(self._checkpoint.spec.layers)):
            yield from self._layer(index)

    @cached_property
    def is_tied(self) -> bool:
        """Whether the head is the table of tokens. Some tied models store it under both names."""
        checkpoint = self._checkpoint
        table, head = (f"{name}.weight" for name in (checkpoint.token_table, checkpoint.head.name))
        if table == head or not (checkpoint.tied and head in checkpoint.store):
            return table == head
        return torch.equal(checkpoint.store[table].read(), checkpoint.store[head].read())

    def _outer(self) -> Iterator[FileTensor]:
        checkpoint, target = self._checkpoint, self._target
        linears = {linear.name: linear for linear in (*checkpoint.linears, *checkpoint.tables)}
        for name, module in self._description.outer.items():
            own = checkpoint.base + module.name.removeprefix(self._layout.base)
            if module.kind == "floats":
                yield from self._plain(name, module, own)
            elif name != "output":
                linear = linears[checkpoint.token_table if name == "token_embd" else own]
                spare_rows = linear.out_features > module.shape[0]
                rows = Rows((linear,), np.arange(module.shape[0]) if spare_rows else None)
                yield LinearTensor(f"{name}.weight", module.shape, (rows,))
            elif not (self.is_tied or target.takes_head):
                raise unwritable(
                    checkpoint, f"llama.cpp ties the head of every {self._settings.architecture}"
                )
            else:
                weight, *bias = self._linear(name, module, [Rows((checkpoint.head,))])
                yield from [weight, *bias] if target.needs_head or not self.is_tied else bias

    def _layer(self, index: int) -> Iterator[FileTensor]:
        checkpoint, modules = self._checkpoint, self._description.layer(index)
        prefix, by_name = f"blk.{index}.", dict(self._linears(index))
        linears = {
            name: module for name, module in modules.items() if module.name and module.kind == "linear"
        }
        parts = {
            name: [
                _reordered(by_name[module.name.format(expert)], module)
                for expert in range(module.experts or 1)
            ]
            for name, module in linears.items()
        }
        for name, fusion in layer_fusions(modules, self._description.fusions).items():
            if name in self._target.fused:
                like = linears[fusion.runs[0][0]]
                linears[name] = replace(like, shape=(fusion.rows, like.shape[1]))
                parts[name] = _fused(fusion, {part: parts.pop(part) for part, _ in fusion.runs})
        for name, module in modules.items():
            if module.name and module.kind == "floats":
                own = f"{checkpoint.base}{checkpoint.layout.layers}.{index}.{module.name}"
                yield from self._plain(prefix + name, module, own)
        for name, rows in parts.items():
            yield from self._linear(prefix + name, linears[name], rows)

    def _linears(self, index: int) -> Iterator[tuple[str, Rows]]:
        """A layer's linears as the reader would present them, which may be fused otherwise than here."""
        checkpoint, hidden = self._checkpoint, self._checkpoint.spec.hidden_size
        for block in checkpoint.spec.layers[index]:
            own = (*checkpoint.matrices(index, block), *checkpoint.small_matrices(index, block))
            holders = {role: matrix for matrix in own for role in matrix.outputs}
            for shapes in (block.linear_shapes(hidden), block.small_shapes(hidden)):
                for matrix in block_matrices(self._layout, block, shapes):
                    yield matrix.linear.name, _gathered(matrix, holders)

    def _linear(self, name: str, module: Module, parts: Sequence[Rows]) -> Iterator[LinearTensor]:
        checkpoint, target = self._checkpoint, self._target
        role, stack = name.split(".", 2)[-1], (module.experts,) if module.experts else ()
        weight = LinearTensor(f"{name}.weight", (*stack, *module.shape), tuple(parts), _columns(module))
        yield weight
        is_needed = module.bias == "always" or role in target.needed_biases
        is_real = any(map(checkpoint.has_real_bias, weight.linears))
        if is_real and not (is_needed or role in target.biases):
            architecture = self._settings.architecture
            raise unwritable(
                checkpoint, f"its {role} has a bias, which llama.cpp's {architecture} cannot have"
            )
        # A quantized model may store zeros for a bias that it lacks.
        is_stored = checkpoint.quantization.group_size is None and all(
            checkpoint.bias_name(linear) in checkpoint.store for linear in weight.linears
        )
        if is_needed or is_real or (is_stored and role in target.biases):
            yield LinearTensor(f"{name}.bias", weight.shape[:-1], weight.parts, is_bias=True)

    def _plain(self, name: str, module: Module, own: str) -> Iterator[PlainTensor]:
        order = np.argsort(module.row_order()) if module.row_order else None
        shape = module.shape[::2] if len(module.shape) == 3 else module.shape  # a convolution's taps
        suffix = "" if module.single else ".weight"
        source: str | list[float] = own + suffix
        if module.name == self._layout.layer_scale and own not in self._checkpoint.store:
            source = [1.0] * math.prod(shape)
        yield PlainTensor(name + suffix, shape, source, order, module.change)
        if module.bias == "always":
            yield PlainTensor(f"{name}.bias", shape, f"{own}.bias", order)


def _gathered(matrix: Matrix, holders: Mapping[str, Matrix]) -> Rows:
    """A matrix from the checkpoint's matrices that hold its roles."""
    first = holders[next(iter(matrix.outputs))]
    if (first.outputs, first.interleave) == (matrix.outputs, matrix.interleave):
        return Rows((first.linear,))
    return _joined(
        [
            (places.numpy(), Rows((holders[role].linear,), holders[role].rows()[role].numpy()))
            for role, places in matrix.rows().items()
        ]
    )


def _fused(fusion: Fusion, parts: Mapping[str, list[Rows]]) -> list[Rows]:
    places = [fusion.rows_of(name) for name in parts]
    return [_joined(list(zip(places, expert, strict=True))) for expert in zip(*parts.values(), strict=True)]


def _joined(parts: Sequence[Placed]) -> Rows:
    linears = tuple(dict.fromkeys(linear for _, rows in parts for linear in rows.linears))
    ends = np.cumsum([linear.out_features for linear in linears])
    own_rows = dict(zip(linears, np.split(np.arange(ends[-1]), ends[:-1]), strict=True))
    order = np.empty(sum(len(places) for places, _ in parts), np.int64)
    for places, rows in parts:
        order[places] = np.concatenate([own_rows[linear] for linear in rows.linears])[rows.indices]
    return Rows(linears, None if np.array_equal(order, np.arange(ends[-1])) else order)


def _reordered(rows: Rows, module: Module) -> Rows:
    return _joined([(module.row_order(), rows)]) if module.row_order else rows


def _columns(module: Module) -> np.ndarray | None:
    if not module.column_order:
        return None
    runs = np.argsort(module.column_order())
    return np.arange(module.shape[1]).reshape(len(runs), -1)[runs].flatten()
