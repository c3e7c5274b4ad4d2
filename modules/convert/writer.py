"""Writes a model folder in the GPTQ, Marlin or float format, one linear at a time.

with output_folder(out, checkpoint.source.paths, force) as folder:
    write_quantized(checkpoint, folder, "gptq", replacements=weights_by_linear_name)
"""

import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from halfbyte.kernels.weight import QuantizedWeight
from halfbyte.loaders.checkpoints.checkpoint import Checkpoint
from halfbyte.loaders.checkpoints.native import NativeCheckpoint
from halfbyte.loaders.formats.floats import require_finite, to_16_bits
from halfbyte.loaders.formats.format import LinearName
from halfbyte.loaders.progress import Report, silent
from halfbyte.loaders.sources.fastertransformer_layout import DTYPES
from halfbyte.modules.convert import gptq, marlin
from halfbyte.modules.convert.config_files import stated_dtype, write_config_files
from halfbyte.modules.convert.output import ConvertError
from halfbyte.modules.convert.shards import write_shards
from halfbyte.modules.convert.survey import kind_of, survey
from halfbyte.modules.convert.towers import unused_tensors
from halfbyte.modules.convert.transformers_layout import Modules, with_experts_stacked, with_heads_in_order

logger = logging.getLogger(__name__)

Encode = Callable[[LinearName, QuantizedWeight], dict[str, Tensor]]
Cast = Callable[[Tensor], Tensor]

OUTPUTS_AT_ONCE = 512  # dequantized together


def write_quantized(
    model: Checkpoint,
    folder: Path,
    format_name: Literal["gptq", "marlin"],
    *,
    replacements: Mapping[str, QuantizedWeight] | None = None,
    settings: Mapping[str, Any] | None = None,
    report: Report = silent,
) -> None:
    """Writes a GPTQ or Marlin folder.

    Every layer is checked before any is written.

    `replacements` stand in for linears, by `LinearName.name`. Each is fetched twice and not kept, so the
    mapping may read them from disk. `settings` go into the quantization config, and may ask for "gptq_v2".
    """
    if model.quantization.format in ("gguf", "mxfp4"):
        raise ConvertError(
            f"{model.name} is {kind_of(model)}, which --to {format_name} would have to quantize again; "
            "it runs as it is, or use `quantize` on the unquantized model"
        )
    layers = survey(model, replacements)
    pack: Callable[[QuantizedWeight], dict[str, Tensor]]
    if format_name == "marlin":
        marlin.refuse(model, marlin.obstacles(layers))
        config, pack = {**(settings or {}), **marlin.settings(layers)}, marlin.tensors
    elif all(layer.group_size is None for layer in layers):
        raise ConvertError(f"{model.name} is not quantized; use the `quantize` command to make it GPTQ")
    else:
        config = {**(settings or {}), **gptq.settings(layers, model)}
        if (settings or {}).get("checkpoint_format") == "gptq_v2":
            config["checkpoint_format"] = "gptq_v2"
        pack = partial(gptq.tensors, checkpoint_format=config["checkpoint_format"])
    config["lm_head"] = any(layer.linear == model.head for layer in layers)
    config["meta"] = {"quantizer": [f"halfbyte:{version('halfbyte')}"], **config.get("meta", {})}
    rounded: list[str] = []

    def encode(linear: LinearName, weight: QuantizedWeight) -> dict[str, Tensor]:
        scales = weight.scales.half()
        if not scales.isfinite().all():
            raise ConvertError(f"the scales of {linear.name} are too large for fp16; keep the model as it is")
        if not torch.equal(scales.to(weight.scales.dtype), weight.scales):
            rounded.append(linear.name)
        return pack(replace(weight, scales=scales))

    dtype = None if stated_dtype(model.source.config) == "bfloat16" else "float16"
    write_config_files(model, folder, config, dtype)
    write_shards(folder, _modules(model, replacements, encode, to_16_bits, report))
    if config["checkpoint_format"] == "gptq" and not config["sym"]:
        logger.warning(
            "These are asymmetric weights in GPTQ v1, which GPTQModel refuses unless it wrote them"
        )
    if rounded:
        logger.warning("The format holds scales in fp16, which rounded those of %d layers", len(rounded))


def write_float(
    model: Checkpoint,
    folder: Path,
    type_name: str = "fp16",
    *,
    report: Report = silent,
) -> None:
    """A folder as transformers writes it. `type_name` is fp16 or fp32."""
    dtype = getattr(torch, DTYPES[type_name])

    def cast(tensor: Tensor) -> Tensor:
        result = tensor.to(dtype)
        if result.numel() and torch.stack(result.aminmax()).isinf().any():
            raise ConvertError(f"{model.name} has weights too large for fp16; add --dtype fp32")
        return result

    def encode(linear: LinearName, weight: QuantizedWeight) -> dict[str, Tensor]:
        floats = cast(dequantized(weight, dtype))
        return {"weight": floats.T if linear.transposed else floats}

    write_config_files(model, folder, None, DTYPES[type_name])
    modules: Modules = _modules(model, None, encode, cast, report, dtype)
    if isinstance(model, NativeCheckpoint):
        modules = with_experts_stacked(model, with_heads_in_order(model, modules))
    write_shards(folder, modules)


def exact_dtype(model: Checkpoint) -> str:
    """fp16 if that is how the model's float matrices are stored, and otherwise fp32, which holds any."""
    store = model.store
    matrices = (name for name in store if name.endswith(".weight") and len(store[name].shape) == 2)
    is_half = all(store[name].dtype == torch.float16 and model.is_plain(name) for name in matrices)
    return "fp16" if is_half else "fp32"


def dequantized(weight: QuantizedWeight, dtype: torch.dtype) -> Tensor:
    """The weight as floats, made in slices so that the whole is never held in a wider type."""
    floats = torch.empty(weight.shape, dtype=dtype)
    for start in range(0, len(floats), OUTPUTS_AT_ONCE):
        rows = slice(start, start + OUTPUTS_AT_ONCE)
        floats[rows] = weight.select_outputs(rows).dequantize()
    return floats


def _is_precise(model: Checkpoint, name: str) -> bool:
    """Whether a tensor is one of a block's few float32 values, such as a router's bias, which need it."""
    if not isinstance(model, NativeCheckpoint) or model.store[name].dtype != torch.float32:
        return False
    return name.endswith(
        tuple(own for names in model.layout.blocks.values() for own in names.tensors.values())
    )


def _modules(
    model: Checkpoint,
    replacements: Mapping[str, QuantizedWeight] | None,
    encode: Encode,
    cast: Cast,
    report: Report,
    table_dtype: torch.dtype = torch.float32,
) -> Iterator[dict[str, Tensor]]:
    """The tensors to write, by full name: the embeddings and norms, then each linear's together.

    A quantized table goes straight to `table_dtype`, since Gemma 4's would take 11 GB in float32.
    """

    def plain(name: str) -> Tensor:
        tensor = model.tensor(name)
        if isinstance(tensor, QuantizedWeight):
            return cast(dequantized(tensor, table_dtype))
        if not tensor.is_floating_point():
            return tensor
        with model.store.naming_damage(name):
            return cast(require_finite(tensor))

    def linear_tensors(linear: LinearName) -> dict[str, Tensor]:
        weight = None if replacements is None else replacements.get(linear.name)
        keeps_bias = f"{linear.name}.bias" in model.store
        if model.linears[linear].group_size is None and f"{linear.name}.weight" in model.store:
            tensors = {"weight": plain(f"{linear.name}.weight")} if weight is None else encode(linear, weight)
        else:
            part = model.projection(linear)
            keeps_bias &= model.has_real_bias(linear)  # zeros here may stand for a bias that the model lacks
            source = part.weight if weight is None else weight
            tensors = {"weight": cast(source)} if isinstance(source, Tensor) else encode(linear, source)
        if keeps_bias:
            bias = plain(f"{linear.name}.bias")
            tensors["bias"] = bias if "weight" in tensors else bias.half()
        return tensors

    others, unused = list(model.other_tensors()), set(unused_tensors(model))
    total = len(model.linears)
    report("Writing", 0, total)
    for name in others:
        if name in unused:
            yield {model.full_name(name): model.store[name].read()}
        else:
            yield {model.full_name(name): model.vector(name) if _is_precise(model, name) else plain(name)}
    for done, linear in enumerate(model.linears, 1):
        yield {
            model.full_name(f"{linear.name}.{key}"): value for key, value in linear_tensors(linear).items()
        }
        report("Writing", done, total)
