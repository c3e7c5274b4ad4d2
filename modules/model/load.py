"""From the user's flags to a model that can run."""

import logging
import time
from dataclasses import dataclass

from halfbyte.kernels.backend import Backend
from halfbyte.kernels.choice import choose_backend
from halfbyte.loaders.checkpoints.checkpoint import Checkpoint
from halfbyte.loaders.sources.locate import find_tokenizer
from halfbyte.loaders.tokenizer.tokenizer import Tokenizer, load_tokenizer
from halfbyte.modules.model.assemble import OnLoss, assemble, exit_on_loss
from halfbyte.modules.model.graph import Decoder
from halfbyte.modules.model.info import ModelInfo
from halfbyte.modules.model.lazy_model import CheckpointModel, locate
from halfbyte.modules.model.memory import choose_context
from halfbyte.modules.model.options import LoadOptions
from halfbyte.modules.model.parallel.rank import rank_threads

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Model:
    decoder: Decoder
    tokenizer: Tokenizer
    info: ModelInfo


def load_model(
    options: LoadOptions, *, max_rows: int = 512, sequences: int = 1, on_loss: OnLoss = exit_on_loss
) -> Model:
    """Steps take up to `max_rows` tokens, with KV pages for `sequences` contexts if memory allows."""
    backend = first_backend(options)
    path = locate(options)
    started = time.perf_counter()
    blueprint = CheckpointModel(path, options)
    checkpoint, rounding, quantization = blueprint.checkpoint, blueprint.rounding, blueprint.quantization
    spec, name = checkpoint.spec, checkpoint.name
    context_size = choose_context(spec, options.context_size, checkpoint.steady_positions)
    tokenizer = _tokenizer(checkpoint, options)

    if rounding:
        logger.info(
            "%s has no %d-bit file, so it is quantized while loading (round-to-nearest, %s); "
            "the `quantize` command gives better quality",
            name,
            rounding.bits,
            rounding,
        )
    decoder = assemble(blueprint, backend, context_size, max_rows, sequences, on_loss)
    info = ModelInfo(
        name=name,
        folder=checkpoint.folder,
        family=spec.family,
        format=rounding.format if rounding else checkpoint.format,
        bits=quantization.bits,
        group_size=quantization.group_size,
        kernels=decoder.kernels,
        context_size=context_size,
        vocab_size=spec.vocab_size,
        weight_bytes=decoder.weight_bytes,
    )
    seconds = time.perf_counter() - started
    logger.info(
        "Loaded %s in %.1f seconds: %s, context %d, kernels %s",
        name,
        seconds,
        info.summary,
        context_size,
        info.kernels,
    )
    return Model(decoder, tokenizer, info)


def first_backend(options: LoadOptions) -> Backend:
    """Rank 0's, or that of the first of several devices."""
    return choose_backend(options.kernels, rank_threads(options), options.cpu_only)


def _tokenizer(checkpoint: Checkpoint, options: LoadOptions) -> Tokenizer:
    folder = find_tokenizer(options.tokenizer, options.model_dir) if options.tokenizer else None
    tokenizer = load_tokenizer(folder or checkpoint.tokenizer_folder, checkpoint.model_config)
    tokens, rows = tokenizer.vocab_size, checkpoint.spec.vocab_size
    if folder and not 0.9 * rows <= tokens <= rows:  # a model's vocabulary is often padded a little
        logger.warning(
            "--tokenizer has %d tokens and the model has %d; check that they belong together", tokens, rows
        )
    return tokenizer
