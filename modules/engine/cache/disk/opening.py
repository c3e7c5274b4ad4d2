"""Opens the prompt cache for a model that has just loaded, and tells the log what it will do."""

import logging
from typing import TYPE_CHECKING

from halfbyte.kernels.host import GIB
from halfbyte.modules.engine.cache.disk.folder import ModelFolder
from halfbyte.modules.engine.cache.disk.store import DiskStore
from halfbyte.modules.model.options import PromptCache

if TYPE_CHECKING:
    from halfbyte.modules.model.load import Model

logger = logging.getLogger(__name__)


def open_store(choice: PromptCache, model: "Model") -> DiskStore | None:
    if (transfer := model.runner.transfer()) is None:
        logger.warning("--prompt-cache has no effect on %s, which runs through transformers", model.info.name)
        return None
    logger.info("Prompt cache: up to %.3g GiB in %s", choice.limit_bytes / GIB, choice.folder)
    folder = ModelFolder(choice.folder, choice.limit_bytes, model.stored.checkpoint.store.files[0])
    return DiskStore(folder, transfer, model.fingerprint())
