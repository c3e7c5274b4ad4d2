"""What a format file provides, and the quantization settings that it may consult."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from halfbyte.kernels.weight import Weight
from halfbyte.loaders.config import Config
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.tensors import TensorStore

FLOAT_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
KNOWN_FORMATS = ("gptq", "marlin", "awq", "compressed-tensors", "mxfp4")


@dataclass(frozen=True, slots=True)
class LinearName:
    """A linear layer as the config describes it."""

    name: str  # the module's, without `.weight`
    out_features: int
    in_features: int
    transposed: bool = False  # as floats, it is stored [inputs, outputs]


@dataclass(frozen=True, slots=True)
class LazyLinear:
    """A linear layer whose tensors are present and have the right shapes, but are not yet read."""

    format: str
    bits: int  # of a code or a float
    group_size: int | None  # -1 is per-channel; None for floats
    act_order: bool
    read: Callable[[], Weight]  # raises ValueError for values that make no sense
    read_zeros: Callable[[], Tensor] | None = None  # the weight's zero-points alone, if it has any
    scale_bits: float | None = None  # with a table: what its scales and offsets take, for each weight
    narrow_bits: float | None = None  # with a GGML type: all that the CPU kernels hold, for each weight


@dataclass(frozen=True, slots=True, kw_only=True)
class QuantizeConfig:
    """What the folder says of its quantization. Only what shapes cannot show is taken from here."""

    raw: Config
    format: str | None  # one of KNOWN_FORMATS, or the name of another; None if there is no config
    is_v2: bool
    schemes: tuple[Config, ...]  # compressed-tensors' settings for each set of layers
    bits: int | None
    group_size: int | None
    base_name: str

    @classmethod
    def read(cls, folder: Path, model_config: Config) -> Self:
        files = [
            path for name in ("quantize_config.json", "quant_config.json") if (path := folder / name).exists()
        ]
        raw = Config.read(files[0]) if files else model_config.section("quantization_config")
        groups = raw.section("config_groups")
        schemes = tuple(groups.section(key).section("weights") for key in groups.values)
        sizes = schemes[0] if len(schemes) == 1 else raw
        bits_key = sizes.spelling("bits", "w_bit", "num_bits")
        group_key = sizes.spelling("group_size", "q_group_size")
        layout = raw.keyword(raw.spelling("checkpoint_format", "format"), "")
        return cls(
            raw=raw,
            format=_stated_format(raw, layout) if raw.values else None,
            is_v2=layout == "gptq_v2",
            schemes=schemes,
            bits=int(sizes.number(bits_key)) if bits_key in sizes else None,
            group_size=sizes.count(group_key, minimum=-1) if group_key in sizes else None,
            base_name=raw.text("model_file_base_name", ""),
        )

    def require_known(self) -> None:
        """Refuses a format that we do not read, whose tensors may only look like a known one's."""
        if self.format not in (None, *KNOWN_FORMATS):
            raise LoadError(
                f"{self.raw.source} names the format {self.format}, which halfbyte does not read; "
                "choose a GPTQ, AWQ GEMM, Marlin, pack-quantized or unquantized copy of the model"
            )


def _stated_format(raw: Config, layout: str) -> str:
    method = raw.keyword(raw.spelling("quant_method", "method"), "awq" if "w_bit" in raw else "gptq")
    if method == "awq":
        layout = str(raw.get("version", layout)).lower()
    match method, layout:
        case ("gptq", "marlin") | ("marlin", _):
            return "marlin"
        case "gptq", "" | "gptq" | "gptq_v2":
            return "marlin" if raw.get("is_marlin_format") is True else "gptq"
        case ("awq", "gemm") | ("compressed-tensors", "pack-quantized") | (_, ""):
            return method
    return layout if method == "gptq" else f"{method} {layout}"


# Gives None if the layer's tensors are not in its format, and raises LoadError if they are but do not fit.
Format = Callable[[TensorStore, LinearName, QuantizeConfig], LazyLinear | None]
