"""Loads the small model that guesses tokens for a larger one."""

import logging

from halfbyte.loaders.checkpoints.selection import open_checkpoint
from halfbyte.loaders.sources.locate import find_model
from halfbyte.modules.model.load import Model, load_model
from halfbyte.modules.model.options import LoadOptions

logger = logging.getLogger(__name__)


def load_draft(options: LoadOptions) -> Model | None:
    """A float draft is rounded to 4 bits: only its speed matters, since its guesses are checked."""
    if options.draft_model is None:
        return None
    is_float = (
        open_checkpoint(find_model(options.draft_model, options.model_dir)).quantization.format == "float"
    )
    return load_model(
        LoadOptions(
            model=options.draft_model,
            model_dir=options.model_dir,
            bits=4 if is_float else None,
            kernels=options.kernels,
            cpu_only=options.cpu_only,
            threads=options.threads,
        )
    )


def suits(draft: Model, target: Model) -> bool:
    """Only a warning if not, because the page and the API can load any model under the same flags."""
    ids = range(min(draft.tokenizer.vocab_size, target.tokenizer.vocab_size))
    different = sum(
        draft.tokenizer.token_bytes(token) != target.tokenizer.token_bytes(token) for token in ids
    )
    if different > len(ids) / 100:  # relatives may differ in a few special tokens
        fault = "has another vocabulary than"
    elif draft.info.weight_bytes >= target.info.weight_bytes:
        fault = "is no smaller than"
    else:
        return True
    logger.warning(
        "--draft-model %s %s %s; guessing by prompt lookup", draft.info.name, fault, target.info.name
    )
    return False
