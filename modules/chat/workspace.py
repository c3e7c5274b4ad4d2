"""Builds and closes the objects that the page works with."""

import logging
from pathlib import Path

from halfbyte.modules.chat import database
from halfbyte.modules.chat.account import Account
from halfbyte.modules.chat.conversations import Conversations
from halfbyte.modules.chat.history import History
from halfbyte.modules.chat.notebook import Notebooks
from halfbyte.modules.library.characters import Characters
from halfbyte.modules.library.preferences import load_defaults
from halfbyte.modules.library.presets import Presets
from halfbyte.modules.serving.model_jobs import ModelJobs
from halfbyte.modules.serving.models import ModelManager

logger = logging.getLogger(__name__)


class Workspace:
    """The chats, library and models that the page works with.

    Use it from the engine's event loop. Without `saves_chats`, what is a user's own stays in memory.
    """

    def __init__(
        self,
        models: ModelManager,
        user_data: Path,
        *,
        settings_file: Path | None = None,
        saves_chats: bool = True,
    ) -> None:
        self._defaults = load_defaults(settings_file, user_data)
        self._database = database.open_database(user_data / database.FILE_NAME if saves_chats else None)
        self.engine = engine = models.engine
        self.characters = Characters(user_data)
        self.presets = Presets(user_data)
        self.conversations = Conversations(engine, self.characters)
        self.notebooks = Notebooks(engine)
        self.models = models
        self.model_jobs = ModelJobs(models)
        if missing := self.account("").missing_choices(self.characters):
            logger.warning("Settings that cannot be followed: %s", ", ".join(missing))

    def account(self, owner: str) -> Account:
        model_sampling = info.sampling_defaults if (info := self.engine.info) else {}
        return Account(History(self._database, owner), self._defaults, self.presets, model_sampling)

    async def close(self) -> None:
        await self.conversations.close()
        await self.model_jobs.jobs.close()
        self._database.close()
