"""Builds and closes the objects that the page works with."""

import logging
from pathlib import Path

from halfbyte.modules.chat import database
from halfbyte.modules.chat.account import Account
from halfbyte.modules.chat.conversations import Conversations
from halfbyte.modules.chat.history import History, rename_character
from halfbyte.modules.chat.notebook import Notebooks
from halfbyte.modules.library.cards import Character
from halfbyte.modules.library.characters import Characters
from halfbyte.modules.library.errors import ActionError
from halfbyte.modules.library.preferences import load_defaults
from halfbyte.modules.library.presets import BUILT_IN, Presets
from halfbyte.modules.serving.model_jobs import ModelJobs
from halfbyte.modules.serving.models import ModelManager

logger = logging.getLogger(__name__)


class Workspace:
    """The chats, library and models that the page works with.

    The database and the documents are used in threads, and all else on the engine's event loop. Without
    `saves_chats`, what is a user's own stays in memory.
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

    def save_character(self, character: Character, replacing: str | None = None) -> None:
        """Its chats follow a change of name."""
        self.characters.save(character, replacing)
        if replacing and replacing != character.name:
            rename_character(self._database, replacing, character.name)

    def save_preset(self, account: Account, name: str) -> None:
        """Saves the user's sampler values. Presets are shared, so only its author may save over one."""
        if name.casefold() in map(str.casefold, BUILT_IN):
            raise ActionError(f"{name} is built in; type another name for your values")
        shared, owner = self.account("").history, account.history.owner
        with shared.lock:
            authors = shared.get_value("preset authors", {})
            if self.presets.is_saved(name):
                if name != account.preset[0]:
                    raise ActionError(
                        f"Another preset is called {name}; type a new name, or delete that one first"
                    )
                if owner and authors.get(name) != owner:
                    raise ActionError(
                        f"Others may use {name}, and this account did not make it; type a new name"
                    )
            self.presets.save(name, account.sampler_values)
            shared.set_value("preset authors", authors | {name: owner})

    async def close(self) -> None:
        await self.conversations.close()
        await self.model_jobs.jobs.close()
        self._database.close()
