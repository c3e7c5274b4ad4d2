"""What a quantization writes: the types that each matrix may have, their sizes, and the file or folder."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal, Protocol

from gguf import GGUF_DEFAULT_ALIGNMENT, GGUFWriter
from torch import Tensor

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.kernels.weight import SUPPORTED_BITS, Weight
from halfbyte.loaders.checkpoints.native import NativeCheckpoint
from halfbyte.loaders.formats.format import LinearName
from halfbyte.loaders.ggml_types import TYPES_BY_NAME
from halfbyte.loaders.progress import Report
from halfbyte.loaders.rtn import GROUP_SIZES, fitting_group_size
from halfbyte.modules.convert.gguf.mixes import FILE_TYPES, mix
from halfbyte.modules.convert.gguf.plan import FileMatrix, plan_file
from halfbyte.modules.convert.gguf.writer import write_gguf
from halfbyte.modules.convert.output import gguf_output, output_folder
from halfbyte.modules.convert.writer import write_quantized
from halfbyte.modules.quantize.rounding.ggml_grids import GGML_GRIDS
from halfbyte.modules.quantize.rounding.gptq import DAMPING
from halfbyte.modules.quantize.rounding.grids import GptqGrid, Grid
from halfbyte.modules.quantize.settings import Scheme

LAST_ROLES = ("output", "down", "expert_down")  # the linears that end a block


@dataclass(frozen=True, slots=True)
class Option:
    name: str
    grid: Grid | None  # None leaves the weights in 16 bits
    nbytes: int


@dataclass(frozen=True, slots=True, eq=False)
class Slot:
    """Linears or tables that must have one type."""

    linears: tuple[LinearName, ...]
    options: tuple[Option, ...]
    columns: Tensor | None = None  # the file's column j is input columns[j]


class Target(Protocol):
    slots: Sequence[Slot]
    room: int  # the bytes that the slots may take together
    job: Mapping[str, Any]  # what was asked for

    def output(self, out: Path, force: bool) -> AbstractContextManager[Path]: ...

    def write(
        self, path: Path, chosen: Sequence[Option], weights: Mapping[str, Weight], report: Report
    ) -> None:
        """`chosen` has an option for each slot."""

    def summary(self, chosen: Sequence[Option]) -> str: ...


class GptqTarget:
    """A GPTQ or Marlin folder. `target_bits` counts the layers' linears, and frees bits and group sizes."""

    def __init__(
        self,
        checkpoint: NativeCheckpoint,
        scheme: Scheme,
        shape: Sequence[int],  # of the calibration
        format_name: Literal["gptq", "marlin"] = "gptq",
        target_bits: float | None = None,
    ) -> None:
        self._checkpoint, self._scheme, self._shape, self._format = checkpoint, scheme, shape, format_name
        self._weights = checkpoint.spec.layer_parameters
        self.job: Mapping[str, Any] = {"scheme": asdict(scheme), "target_bits": target_bits}
        # Other programs fuse the linears that read one input, and stack experts.
        together = defaultdict(list)
        for index, layer in enumerate(checkpoint.spec.layers):
            for place, block in enumerate(layer):
                for matrix in checkpoint.matrices(index, block):
                    role, is_expert, _ = next(iter(matrix.outputs)).partition(".")
                    together[index, place, is_expert, role in LAST_ROLES].append(matrix.linear)
        self.slots: Sequence[Slot] = [self._slot(own, target_bits is None) for own in together.values()]
        self.room = _room(self.slots, target_bits, self._weights, 0, checkpoint.name)

    def output(self, out: Path, force: bool) -> AbstractContextManager[Path]:
        return output_folder(out, self._checkpoint.source.paths, force)

    def write(self, path: Path, chosen: Sequence[Option], weights: Mapping[str, Any], report: Report) -> None:
        settings = {
            # GPTQModel refuses asymmetric weights in v1, which old writers got wrong.
            **({} if self._scheme.symmetric else {"checkpoint_format": "gptq_v2"}),
            "damp_percent": DAMPING,
            "true_sequential": True,
            "static_groups": self._scheme.static_groups,
            "meta": dict(zip(("calibration_windows", "calibration_window"), self._shape, strict=True)),
        }
        write_quantized(
            self._checkpoint, path, self._format, replacements=weights, settings=settings, report=report
        )

    def summary(self, chosen: Sequence[Option]) -> str:
        return f"{8 * sum(option.nbytes for option in chosen) / self._weights:.2f} bits a quantized weight"

    def _slot(self, linears: Sequence[LinearName], is_fixed: bool) -> Slot:
        widths, schemes = {linear.in_features for linear in linears}, [self._scheme]
        if not is_fixed:
            sizes = [size for size in GROUP_SIZES if size <= fitting_group_size(widths)]
            schemes = [
                replace(self._scheme, bits=b, group_size=size) for b in SUPPORTED_BITS for size in sizes
            ]
        shapes = [(linear.out_features, linear.in_features) for linear in linears]
        weights = sum(map(math.prod, shapes))
        options = (
            Option(
                f"{one.bits}-bit/{one.group_size}",
                GptqGrid(one),
                round(one.bits_a_weight(shapes) * weights / 8),
            )
            for one in schemes
        )
        return Slot(tuple(linears), tuple(options))


class GgufTarget:
    """A GGUF with one of llama.cpp's mixes of types, or of `target_bits` a weight over the whole file."""

    def __init__(
        self, checkpoint: NativeCheckpoint, name: str, file_type: str | None, target_bits: float | None = None
    ) -> None:
        self._plan, self._file_type = plan_file(checkpoint), file_type
        self._weights = sum(math.prod(tensor.shape) for tensor in self._plan.tensors)
        self.name = f"{name}-{file_type or f'{target_bits:g}bpw'}"  # of the file, if the output is a folder
        types = mix(self._plan, file_type) if file_type else {}
        self.slots: Sequence[Slot] = [_gguf_slot(one, types.get(one.name)) for one in self._plan.matrices]
        some = [slot.options[0] for slot in self.slots]
        others = self._plan.size(self._types(some)) - sum(option.nbytes for option in some)
        self.room = _room(self.slots, target_bits, self._weights, others, checkpoint.name)
        # All sizes that hold the largest types are one job, as the page gives them one file name.
        most = sum(max(option.nbytes for option in slot.options) for slot in self.slots)
        self.job: Mapping[str, Any] = {"file_type": file_type, "room": min(self.room, most)}

    def output(self, out: Path, force: bool) -> AbstractContextManager[Path]:
        return gguf_output(out, self.name, self._plan.checkpoint.source.paths, force)

    def write(
        self, path: Path, chosen: Sequence[Option], weights: Mapping[str, Weight], report: Report
    ) -> None:
        plan, types = self._plan, self._types(chosen)
        # A file has to state a mix, and the one nearest in size says most.
        size = plan.size(types)
        stated = self._file_type or min(FILE_TYPES, key=lambda name: abs(plan.size(mix(plan, name)) - size))
        write_gguf(plan, path, types, weights, file_type=stated, report=report)

    def summary(self, chosen: Sequence[Option]) -> str:
        return f"{8 * self._plan.size(self._types(chosen)) / self._weights:.2f} bits a weight"

    def _types(self, chosen: Sequence[Option]) -> dict[str, str]:
        return {matrix.name: option.name for matrix, option in zip(self._plan.matrices, chosen, strict=True)}


def _gguf_slot(matrix: FileMatrix, type_name: str | None) -> Slot:
    fitting = [name for name in GGML_GRIDS if matrix.inputs % TYPES_BY_NAME[name].block_values == 0]
    options = []
    for name in [type_name] if type_name else fitting or ["F16"]:
        size = TYPES_BY_NAME[name].row_bytes(matrix.weights)
        # Each tensor is padded, so one that is cut in several may take a little more.
        padded = GGUFWriter.ggml_pad(size, GGUF_DEFAULT_ALIGNMENT)
        padded += GGUF_DEFAULT_ALIGNMENT * (len(matrix.tensors) - 1)
        options.append(Option(name, GGML_GRIDS.get(name), padded))
    return Slot(matrix.linears, tuple(options), matrix.columns)


def _room(slots: Sequence[Slot], bits: float | None, weights: int, other_bytes: int, name: str) -> int:
    least = sum(min(option.nbytes for option in slot.options) for slot in slots)
    room = least if bits is None else int(bits * weights / 8) - other_bytes
    if room < least:
        needed = math.ceil(800 * (least + other_bytes) / weights) / 100
        raise HalfbyteError(f"{name} cannot be made so small; give --target-bits {needed:.2f} or more")
    return room
