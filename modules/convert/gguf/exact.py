"""Writes a checkpoint as a GGUF with no change in any weight, or says why that cannot be done."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor

from halfbyte.kernels.packing import pack_bits
from halfbyte.kernels.weight import QuantizedWeight, Weight, counting_table
from halfbyte.loaders.formats.format import LinearName
from halfbyte.loaders.progress import Report, silent
from halfbyte.loaders.sources.gguf_source import FLOATS
from halfbyte.modules.convert.gguf.plan import FileMatrix, FilePlan
from halfbyte.modules.convert.gguf.writer import write_gguf
from halfbyte.modules.convert.output import ConvertError

logger = logging.getLogger(__name__)

FLOAT_TYPES = {"fp16": "F16", "bf16": "BF16", "fp32": "F32"}  # by --dtype
# The types that are a scale times a signed code, by their bits. A zero-point is moved into the codes.
SIGNED_TYPES = {"Q4_0": 4, "Q5_0": 5, "Q8_0": 8}
BLOCK = 32


def exact_types(plan: FilePlan, dtype: str | None = None, report: Report = silent) -> dict[str, str]:
    """The smallest type that holds each matrix as it is, or the floats of `dtype` for all."""
    checkpoint, types = plan.checkpoint, {}
    if dtype:
        return dict.fromkeys((matrix.name for matrix in plan.matrices), FLOAT_TYPES[dtype])
    if checkpoint.quantization.format == "gguf":
        raise ConvertError(
            f"{checkpoint.name} is {checkpoint.quantization} already; add --dtype fp16 to write it as floats"
        )
    if checkpoint.quantization.group_size is None:
        report = silent  # nothing is read
    for done, matrix in enumerate(plan.matrices):
        report("Checking", done, len(plan.matrices))
        own = {_type_of(plan, matrix, linear) for linear in matrix.linears}
        if len(own) > 1 and not (own <= SIGNED_TYPES.keys() or own <= FLOATS.keys()):
            raise _inexact(
                plan, f"the linears of {matrix.name} are {' and '.join(sorted(own))}, and it has one type"
            )
        types[matrix.name] = own.pop() if len(own) == 1 else max(own) if own <= SIGNED_TYPES.keys() else "F32"
    report("Checking", len(plan.matrices), len(plan.matrices))
    _report_growth(plan, types)
    return types


def file_type_of(plan: FilePlan, types: Mapping[str, str]) -> str:
    """The name that the file states: its commonest type, and a quantized one if it has any."""
    weights = Counter[str]()
    for matrix in plan.matrices:
        weights[types[matrix.name]] += matrix.weights
    commonest = max(weights, key=lambda name: (name not in FLOATS, weights[name]))
    return "MXFP4_MOE" if commonest == "MXFP4" else commonest


def write_exact(plan: FilePlan, path: Path, types: Mapping[str, str], report: Report = silent) -> None:
    """`types` are those of `exact_types`."""
    write_gguf(plan, path, types, _Recoded(plan, types), file_type=file_type_of(plan, types), report=report)


class _Recoded(Mapping[str, Weight]):
    """The quantized linears in their file types' own fields, each read when it is asked for."""

    def __init__(self, plan: FilePlan, types: Mapping[str, str]) -> None:
        self._plan, self._types = plan, types
        quantized = (matrix for matrix in plan.matrices if types[matrix.name] not in FLOATS)
        self._places = {linear.name: (matrix, linear) for matrix in quantized for linear in matrix.linears}

    def __getitem__(self, name: str) -> Weight:
        matrix, linear = self._places[name]
        weight = _read(self._plan, linear)
        if weight.table:
            return weight
        bits, groups = SIGNED_TYPES[self._types[matrix.name]], _groups(weight, matrix)[:, 0]
        codes, middle = weight.unpack(), 2 ** (bits - 1)
        codes = codes if matrix.columns is None else codes[matrix.columns]
        # Bytes wrap around, and the sum is within the type's range.
        codes = codes.unflatten(0, (-1, BLOCK)) + (middle - weight.zero_points[groups])[:, None]
        return QuantizedWeight(
            codes=pack_bits(codes.flatten(0, 1), bits),
            scales=weight.scales[groups].half(),
            zeros=None,
            bits=bits,
            in_features=weight.in_features,
            group_size=BLOCK,
            table=counting_table(bits, -middle),
        )

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


def _read(plan: FilePlan, linear: LinearName) -> QuantizedWeight:
    weight = plan.checkpoint.projection(linear).weight
    assert isinstance(weight, QuantizedWeight)
    return weight


def _groups(weight: QuantizedWeight, matrix: FileMatrix) -> Tensor:
    """The group of each input, as [the file's blocks, their inputs]."""
    groups = weight.input_groups()
    return (groups if matrix.columns is None else groups[matrix.columns]).view(-1, BLOCK)


def _type_of(plan: FilePlan, matrix: FileMatrix, linear: LinearName) -> str:
    checkpoint = plan.checkpoint
    found = checkpoint.linears.get(linear) or checkpoint.tables[linear]
    if found.group_size is None:
        name = f"{linear.name}.weight"
        if name not in checkpoint.store or not checkpoint.is_plain(name):  # its scales were multiplied in
            return "F32"
        stored = checkpoint.store[name].dtype
        return next((type_name for type_name, dtype in FLOATS.items() if dtype == stored), "F32")
    if found.format == "mxfp4":
        return "MXFP4"
    if linear.in_features % BLOCK:
        raise _inexact(
            plan, f"{linear.name} has {linear.in_features} inputs, which are not blocks of {BLOCK}"
        )
    weight = _read(plan, linear)
    groups = _groups(weight, matrix)
    if (groups != groups[:, :1]).any():
        kind = "act-order" if found.act_order else f"groups of {weight.group_size}"
        raise _inexact(plan, f"{linear.name} has {kind}, and a GGUF's groups are {BLOCK} inputs in a row")
    if not torch.equal(weight.scales.half().to(weight.scales.dtype), weight.scales):
        raise _inexact(plan, f"the scales of {linear.name} are not all exact in fp16, as a GGUF's are")
    least, most = map(int, weight.zero_points.aminmax())
    reach = max(most, 2**weight.bits - least)  # a code less its zero-point is from -reach to reach - 1
    if reach > 2 ** (SIGNED_TYPES["Q8_0"] - 1):
        raise _inexact(plan, f"{linear.name} has asymmetric 8-bit weights, and a GGUF's are symmetric")
    return next(name for name, bits in SIGNED_TYPES.items() if reach <= 2 ** (bits - 1))


def _inexact(plan: FilePlan, reason: str) -> ConvertError:
    return ConvertError(
        f"{plan.checkpoint.name} does not fit a GGUF exactly: {reason}; "
        "run `quantize --format gguf` on the unquantized model, or add --dtype fp16 to write floats"
    )


def _report_growth(plan: FilePlan, types: Mapping[str, str]) -> None:
    grown = Counter(
        (plan.checkpoint.linears[linear].bits, types[matrix.name])
        for matrix in plan.matrices
        if types[matrix.name] in SIGNED_TYPES
        for linear in matrix.linears
        if plan.checkpoint.linears[linear].bits < SIGNED_TYPES[types[matrix.name]]
    )
    for (bits, type_name), count in grown.items():
        logger.warning(
            "%d linears of %d bits are written as %s, which holds them exactly in %.1f bits a weight",
            count,
            bits,
            type_name,
            SIGNED_TYPES[type_name] + 16 / BLOCK,
        )
