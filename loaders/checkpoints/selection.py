"""Opens the copy of a model's weights that suits the flags, and refuses flags that none suits."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from halfbyte.kernels.weight import SUPPORTED_BITS
from halfbyte.loaders.checkpoints.checkpoint import Checkpoint
from halfbyte.loaders.checkpoints.encoder import EncoderCheckpoint
from halfbyte.loaders.checkpoints.native import NativeCheckpoint
from halfbyte.loaders.errors import LoadError, PointerFileError, UnsupportedError
from halfbyte.loaders.families import describe_model, falls_back, has_no_family
from halfbyte.loaders.families.bert import describe_encoder
from halfbyte.loaders.formats.format import QuantizeConfig
from halfbyte.loaders.sources.choice import ANY_WEIGHTS, WeightChoice
from halfbyte.loaders.sources.local.tasks import is_encoder
from halfbyte.loaders.sources.registry import find_sources
from halfbyte.loaders.sources.source import Source
from halfbyte.loaders.task import KINDS

logger = logging.getLogger(__name__)


Opener = Callable[[Source, QuantizeConfig], Checkpoint]


def open_checkpoint(
    path: Path, choice: WeightChoice = ANY_WEIGHTS, *, rounds: bool = True, ranks: int = 1
) -> Checkpoint:
    """The checkpoint at a result of `find_model`.

    If no copy has the bits that `choice` asks for, the result may be a float one, for a caller that `rounds`.
    """
    sources = _sources(path, choice, ranks)
    return _select(sources, _opener(sources[0], choice.family), choice, rounds)


def open_native_checkpoint(path: Path, choice: WeightChoice = ANY_WEIGHTS) -> NativeCheckpoint:
    """As `open_checkpoint`, but it refuses a model that writes no text or is of none of the families."""
    sources = _sources(path, choice, 1)
    if sources[0].task != "generate":
        raise LoadError(
            f"{sources[0].name} is {KINDS[sources[0].task]}, and only chat models are calibrated; "
            "serve it with --gptq-bits 8, which rounds it as it loads, or take a GGUF of it"
        )
    checkpoint = _select(sources, _native_opener(sources[0], choice.family), choice, rounds=True)
    assert isinstance(checkpoint, NativeCheckpoint)
    return checkpoint


def _sources(path: Path, choice: WeightChoice, ranks: int) -> list[Source]:
    bits, group_size = choice.bits, choice.group_size
    if bits and bits not in SUPPORTED_BITS:
        raise LoadError(f"--gptq-bits {bits} is not supported; give 2, 3, 4 or 8, or 0 for unquantized")
    if group_size is not None and group_size < 1 and group_size != -1:
        raise LoadError(
            f"--groupsize {group_size} makes no sense; give a positive size, or -1 for per-channel"
        )
    return find_sources(path, choice, ranks)


def _native_opener(source: Source, family: str | None) -> Opener:
    return partial(NativeCheckpoint, describe_model(source.config, source.name, family))


def _opener(source: Source, family: str | None) -> Opener:
    if is_encoder(source.config.values):
        return partial(EncoderCheckpoint, describe_encoder(source.config))
    if has_no_family(source.config, source.name, family):
        return _transformers_opener(source)
    try:
        return _native_opener(source, family)
    except UnsupportedError as refusal:
        if source.format or not falls_back(source.config):
            raise
        return partial(_open_instead, refusal)


def _open_instead(refusal: UnsupportedError, source: Source, stated: QuantizeConfig) -> Checkpoint:
    """Opens with transformers what its family refused. If that fails too, the error gives both reasons."""
    try:
        checkpoint = _transformers_opener(source)(source, stated)
    except PointerFileError:
        raise
    except LoadError as error:
        raise LoadError(f"{refusal}. Nor does it load through transformers: {error}") from error
    logger.warning("%s runs through transformers, which is slower, because of %s", source.name, refusal)
    return checkpoint


def _transformers_opener(source: Source) -> Opener:
    # transformers takes seconds to import.
    from halfbyte.loaders.checkpoints.transformers_path.checkpoint import TransformersCheckpoint
    from halfbyte.loaders.checkpoints.transformers_path.meta_model import read_config

    return partial(TransformersCheckpoint, read_config(source.config, source.name))


def _select(sources: list[Source], opener: Opener, choice: WeightChoice, rounds: bool) -> Checkpoint:
    """Opens the sources in turn until one suits, since only the tensors say for sure what a copy is."""
    opened: dict[tuple[Path, str], Checkpoint] = {}
    passed_over: list[LoadError] = []
    for source in sources:
        if (copy := (source.path.parent, source.variant)) in opened:
            continue
        stated = source.quantize_config
        try:
            checkpoint = opener(source, replace(stated, group_size=stated.group_size or choice.group_size))
        except LoadError as error:
            # A clone without LFS may have had one file fetched into it. And a file that follows a good one
            # and claims no bits is something else, such as a projector or another program's copy.
            if not (isinstance(error, PointerFileError) or (opened and source.named_bits is None)):
                raise
            passed_over.append(error)
            continue
        opened[copy] = checkpoint
        if _suits(checkpoint, choice):
            break
    else:
        if not opened:
            raise passed_over[0]
        checkpoint = _to_round(list(opened.values()), choice, rounds)
    for reason in passed_over:
        logger.warning("Passing over a file: %s", reason)
    chosen = checkpoint.source
    if len({source.variant for source in sources}) > 1 or not chosen.path.is_relative_to(chosen.folder):
        logger.info("Using %s (%s)", chosen.path, checkpoint.quantization)
    _report_disagreement(checkpoint)
    return checkpoint


def _suits(checkpoint: Checkpoint, choice: WeightChoice) -> bool:
    found, bits, group_size = checkpoint.quantization, choice.bits, choice.group_size
    if found.group_size is None:
        return not bits and group_size in (None, -1)  # -1 was the old programs' default
    return bits in (None, found.bits) and (group_size is None or _has_groups_of(checkpoint, group_size))


def _has_groups_of(checkpoint: Checkpoint, size: int) -> bool:
    found = checkpoint.quantization.group_size
    return size == found or (found == -1 and all(size >= linear.in_features for linear in checkpoint.linears))


def _to_round(opened: list[Checkpoint], choice: WeightChoice, rounds: bool) -> Checkpoint:
    """The copy that has floats to round, if no other suits the flags. Otherwise it raises."""
    bits, group_size = choice.bits, choice.group_size
    floats = [found for found in opened if found.quantization.format in ("float", "mxfp4")]
    if bits and floats and rounds:
        return floats[0]
    given = {"--gptq-bits": bits, "--groupsize": group_size}
    flags = " ".join(f"{flag} {value}" for flag, value in given.items() if value is not None)
    files = "; ".join(f"{found.store.path.name} is {found.quantization}" for found in opened)
    advice = "drop the flag, since the files say what they hold"
    if bits is None and floats and rounds:
        advice = "add --gptq-bits 4 to quantize while loading"
    raise LoadError(f"{flags} does not match {opened[0].source.name} ({files}); {advice}")


def _report_disagreement(checkpoint: Checkpoint) -> None:
    found, stated = checkpoint.quantization, checkpoint.source.quantize_config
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
