"""Opens the copy of a model's weights that suits the flags, and refuses flags that none suits."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from halfbyte.kernels.weight import SUPPORTED_BITS
from halfbyte.loaders.checkpoints.checkpoint import Checkpoint
from halfbyte.loaders.checkpoints.native import NativeCheckpoint
from halfbyte.loaders.config import Config
from halfbyte.loaders.errors import LoadError, PointerFileError
from halfbyte.loaders.families import describe_model, has_no_family
from halfbyte.loaders.formats.format import QuantizeConfig
from halfbyte.loaders.sources.fastertransformer import ExportStore
from halfbyte.loaders.sources.locate import export_folder, folder_of
from halfbyte.loaders.sources.weight_files import (
    WeightFiles,
    by_preference,
    files_beside,
    files_inside,
    named_bits,
)
from halfbyte.loaders.tensors import TensorStore

logger = logging.getLogger(__name__)


Opener = Callable[[Path, Config, TensorStore, QuantizeConfig], Checkpoint]


def open_native_checkpoint(
    path: Path, *, bits: int | None = None, group_size: int | None = None, family: str | None = None
) -> NativeCheckpoint:
    """As `open_checkpoint`, but it refuses a model that is of none of the families."""
    checkpoint = open_checkpoint(path, bits=bits, group_size=group_size, family=family, fallback=False)
    assert isinstance(checkpoint, NativeCheckpoint)
    return checkpoint


def open_checkpoint(
    path: Path,
    *,
    bits: int | None = None,
    group_size: int | None = None,
    family: str | None = None,
    rounds: bool = True,
    fallback: bool = True,
    ranks: int = 1,
) -> Checkpoint:
    """`path` is a model's folder, or one of its weight files. `bits` of 0 asks for unquantized weights.

    If `bits` is given and no file has them, the result may be a float checkpoint, for a caller that `rounds`.
    """
    if bits and bits not in SUPPORTED_BITS:
        raise LoadError(f"--gptq-bits {bits} is not supported; give 2, 3, 4 or 8, or 0 for unquantized")
    if group_size is not None and group_size < 1 and group_size != -1:
        raise LoadError(
            f"--groupsize {group_size} makes no sense; give a positive size, or -1 for per-channel"
        )
    folder = folder_of(path)
    if not (folder / "config.json").exists() and (export := export_folder(folder, ranks)):
        files_by_rank = ExportStore(export)
        model_config = files_by_rank.model_config
        make = _opener(model_config, folder, family, fallback)
        checkpoint = make(folder, model_config, files_by_rank, QuantizeConfig.read(folder, model_config))
        return (
            checkpoint
            if _suits(checkpoint, bits, group_size)
            else _to_round([checkpoint], bits, group_size, rounds)
        )

    model_config = Config.read(folder / "config.json")
    make = _opener(model_config, folder, family, fallback)
    stated = QuantizeConfig.read(folder, model_config)
    config = replace(stated, group_size=stated.group_size or group_size)

    candidates = _candidates(path, folder, bits, group_size, config.base_name)
    opened: dict[tuple[Path, str], Checkpoint] = {}
    passed_over: list[LoadError] = []
    for files in candidates:
        if (files.folder, files.variant) in opened:
            continue
        try:
            checkpoint = make(folder, model_config, TensorStore(files.path, files.shards()), config)
        except LoadError as error:
            # A clone without LFS may have had one file fetched into it. And a file that follows a good one
            # and claims no bits is something else, such as a projector or another program's copy.
            if not (isinstance(error, PointerFileError) or (opened and named_bits(files.stem) is None)):
                raise
            passed_over.append(error)
            continue
        opened[files.folder, files.variant] = checkpoint
        if _suits(checkpoint, bits, group_size):
            break
    else:
        if not opened:
            raise passed_over[0]
        checkpoint = _to_round(list(opened.values()), bits, group_size, rounds)

    for reason in passed_over:
        logger.warning("Passing over a file: %s", reason)
    if len({files.variant for files in candidates}) > 1 or checkpoint.store.path.parent != folder:
        logger.info("Using %s (%s)", checkpoint.store.path, checkpoint.quantization)
    _report_disagreement(checkpoint, stated)
    return checkpoint


def _opener(model_config: Config, folder: Path, family: str | None, fallback: bool) -> Opener:
    if not (fallback and has_no_family(model_config, folder.name, family)):
        return partial(NativeCheckpoint, describe_model(model_config, folder.name, family))
    from halfbyte.loaders.checkpoints.transformers_path.checkpoint import (
        TransformersCheckpoint,
    )  # transformers takes seconds to import
    from halfbyte.loaders.checkpoints.transformers_path.meta_model import read_config

    return partial(TransformersCheckpoint, read_config(model_config, folder.name))


def _candidates(
    path: Path, folder: Path, bits: int | None, group_size: int | None, base_name: str
) -> list[WeightFiles]:
    if path.is_file():
        found = [files for files in files_inside(path.parent) if path.name in files.names]
        return found or [WeightFiles(path.parent, path.stem, path.suffix, (path.name,))]
    inside = by_preference(files_inside(folder), bits, group_size, base_name)
    # A neighbour is tied to the folder by its name alone, so it is used only when asked for or needed.
    beside = by_preference(files_beside(folder), bits, group_size) if bits or not inside else []
    if not inside and not beside:
        raise LoadError(
            f"{folder} has no weights: put a .safetensors, .pt or .bin file in it, "
            f"or {folder.name}-{bits or 4}bit.pt beside it"
        )
    return inside + beside


def _suits(checkpoint: Checkpoint, bits: int | None, group_size: int | None) -> bool:
    found = checkpoint.quantization
    if found.group_size is None:
        return not bits and group_size in (None, -1)  # -1 was the old programs' default
    return bits in (None, found.bits) and (group_size is None or _has_groups_of(checkpoint, group_size))


def _has_groups_of(checkpoint: Checkpoint, size: int) -> bool:
    found = checkpoint.quantization.group_size
    return size == found or (found == -1 and all(size >= linear.in_features for linear in checkpoint.linears))


def _to_round(opened: list[Checkpoint], bits: int | None, group_size: int | None, rounds: bool) -> Checkpoint:
    """Where no file suits the flags: the float one, if rounding it would."""
    floats = [found for found in opened if found.quantization.format == "float"]
    if bits and floats and rounds:
        return floats[0]
    given = {"--gptq-bits": bits, "--groupsize": group_size}
    flags = " ".join(f"{flag} {value}" for flag, value in given.items() if value is not None)
    files = "; ".join(f"{found.store.path.name} is {found.quantization}" for found in opened)
    advice = "drop the flag, since the files say what they hold"
    if bits is None and floats and rounds:
        advice = "add --gptq-bits 4 to quantize while loading"
    raise LoadError(f"{flags} does not match {opened[0].folder.name} ({files}); {advice}")


def _report_disagreement(checkpoint: Checkpoint, stated: QuantizeConfig) -> None:
    found = checkpoint.quantization
    if stated.format and not found.format.startswith(stated.format):
        claim = stated.format
    elif stated.bits not in (None, found.bits):
        claim = f"{stated.bits} bits"
    elif stated.group_size and not _has_groups_of(checkpoint, stated.group_size):
        claim = f"group size {stated.group_size}"
    elif found.act_order and stated.raw.get("desc_act") is False:
        claim = "no act-order"
    else:
        return
    name, fact = (
        checkpoint.store.path.name,
        f"{found}, in the {found.format} format{' with act-order' * found.act_order}",
    )
    logger.warning("%s says %s, but %s is %s; going by the tensors", stated.raw.source, claim, name, fact)
