"""Loads the small model that guesses tokens for a larger one."""

import logging
from dataclasses import replace

from halfbyte.loaders.sources.choice import WeightChoice
from halfbyte.modules.model.info import HeadShares
from halfbyte.modules.model.lazy_model import open_model
from halfbyte.modules.model.load import Model, load_model
from halfbyte.modules.model.plan import LoadPlan
from halfbyte.modules.model.runner import Runner

logger = logging.getLogger(__name__)


def load_draft(plan: LoadPlan) -> Model:
    """Loads a draft. A float one is rounded to 4 bits, since its guesses are checked anyway."""
    is_float = not open_model(plan.model, plan.model_dirs).quantized
    weights = WeightChoice(bits=4 if is_float else None)
    return load_model(replace(plan, model=replace(plan.model, weights=weights)))


def choose_draft(draft: Model | None, target: Model) -> Runner | HeadShares | None:
    """What guesses for `target` beside prompt lookup. The log names it."""
    if draft and suits(draft, target):
        logger.info("Guesses come from %s and from prompt lookup", draft.info.name)
        return draft.runner
    head = "the model's own draft head and from " if target.draft_head else ""
    logger.info("Guesses come from %sprompt lookup", head)
    return target.draft_head


def suits(draft: Model, target: Model) -> bool:
    """Whether `draft` can guess for `target`. If not, it warns: any model may load under the same flags."""
    ids = range(min(draft.tokenizer.vocab_size, target.tokenizer.vocab_size))
    different = sum(
        draft.tokenizer.token_bytes(token) != target.tokenizer.token_bytes(token) for token in ids
    )
    if different > len(ids) / 100:  # relatives may differ in a few special tokens
        fault = "has another vocabulary than"
    elif draft.info.weight_bytes >= target.info.weight_bytes:
        fault = "is no smaller than"
    else:
        if draft.info.context_size < target.info.context_size:
            logger.info(
                "%s guesses only within a text's first %d tokens", draft.info.name, draft.info.context_size
            )
        return True
    logger.warning(
        "--draft-model %s %s %s; guessing by prompt lookup", draft.info.name, fault, target.info.name
    )
    return False
