"""Opens the tower that belongs with a model."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from halfbyte.kernels.backend import Backend
from halfbyte.kernels.choice import cpu_backend
from halfbyte.loaders.checkpoints.checkpoint import Checkpoint
from halfbyte.loaders.checkpoints.native import NativeCheckpoint
from halfbyte.loaders.errors import LoadError
from halfbyte.loaders.tokenizer.tokenizer import Tokenizer
from halfbyte.loaders.vision.finding import named_tower, own_towers
from halfbyte.loaders.vision.folder import NoProcessor
from halfbyte.loaders.vision.kinds import DECODERS, Kind
from halfbyte.loaders.vision.stored import StoredTower
from halfbyte.modules.model.plan import BackendChoice
from halfbyte.modules.model.vision.gemma4 import Gemma4Embedder, Gemma4Tower
from halfbyte.modules.model.vision.qwen3_vl import QwenTower
from halfbyte.modules.model.vision.siglip import Gemma3Tower, Idefics3Tower
from halfbyte.modules.model.vision.tower import Decoder, Tower

logger = logging.getLogger(__name__)

TOWERS: Mapping[Kind, Callable[[StoredTower, Decoder, Callable[[], Backend]], Tower]] = {
    "idefics3": Idefics3Tower,
    "gemma3": Gemma3Tower,
    "gemma4": Gemma4Tower,
    "gemma4_unified": Gemma4Embedder,
    "qwen3_vl": QwenTower,
}


def open_tower(
    checkpoint: Checkpoint,
    tokenizer: Tokenizer,
    choice: BackendChoice,
    mmproj: Path | None = None,
    manifest: Path | None = None,
) -> Tower | None:
    """A fault in `mmproj` is an error. One in a tower that was only found leaves a model for text."""
    if mmproj:
        return _tower(named_tower(mmproj), checkpoint, tokenizer, choice)
    faults = []
    for open_stored in own_towers(checkpoint.source, manifest):
        try:
            if stored := open_stored():
                return _tower(stored, checkpoint, tokenizer, choice)
        except LoadError as error:
            faults.append(error)
    if faults:
        level = logging.INFO if isinstance(faults[0], NoProcessor) else logging.WARNING
        logger.log(level, "%s takes no pictures: %s", checkpoint.name, faults[0])
    return None


def _tower(stored: StoredTower, checkpoint: Checkpoint, tokenizer: Tokenizer, choice: BackendChoice) -> Tower:
    config = checkpoint.source.config
    if (model_type := config.get("model_type")) not in DECODERS[stored.kind]:
        raise LoadError(
            f"{stored.tensors.path} is a tower for {stored.kind}, and the model is {model_type}; "
            "get the mmproj that was made with the model"
        )
    if not isinstance(checkpoint, NativeCheckpoint):
        raise LoadError(f"{checkpoint.name} runs through transformers, which takes text alone")
    text = config.section("text_config") if "text_config" in config else config
    decoder = Decoder(
        text, checkpoint.spec.hidden_size, checkpoint.spec.vocab_size, tokenizer, checkpoint.spec.deepstack
    )
    return TOWERS[stored.kind](stored, decoder, partial(cpu_backend, choice.kernels, choice.threads))
