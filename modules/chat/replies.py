"""A reply that is being written into a chat, and is saved as it grows."""

import asyncio
import contextlib
import logging
import sqlite3
from collections.abc import Iterator
from typing import Any

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.modules.chat.account import Account
from halfbyte.modules.chat.generation import Generation
from halfbyte.modules.chat.tree import Node
from halfbyte.modules.engine.process.client import EngineClient
from halfbyte.modules.engine.request import Request
from halfbyte.modules.serving.catalog import model_label

logger = logging.getLogger(__name__)

SAVE_SECONDS = 0.5
UNWATCHED_SECONDS = 10.0  # long enough to reload the page; a closed tab then frees the engine
FIGURES = ("tokens", "tokens_per_second", "first_token_ms")


class Reply:
    """A generation that is saved into one message as it grows.

    `earlier` is the message as it stands, which is continued if it has text; `dropped` counts messages
    that `request` lacks.
    """

    def __init__(
        self,
        engine: EngineClient,
        request: Request,
        account: Account,
        *,
        chat: str,
        earlier: Node,
        dropped: int,
    ) -> None:
        self.message = earlier.id
        self.generation = Generation(engine, request)
        self.failure: str | None = None  # it could not be saved
        self._account = account
        self._chat = chat
        self._earlier = earlier
        self._dropped = dropped
        self._watchers = 0
        self.saving = asyncio.create_task(self._save_until_done(engine, request))

    @property
    def text(self) -> str:
        return self._earlier.content + self.generation.text

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        self._watchers += 1
        try:
            yield
        finally:
            self._watchers -= 1

    def _details(self) -> dict[str, Any]:
        """What is stored beside the reply.

        No `ending` on a message that nothing is writing means that the server died.
        """
        details = self.generation.details()
        if self._earlier.content:
            details |= _continued(self._earlier, details)
        return {
            "model": "",
            **details,
            "dropped_messages": self._dropped + details.get("dropped_messages", 0),
        }

    async def _save_until_done(self, engine: EngineClient, request: Request) -> None:
        history, generation = self._account.history, self.generation
        saved, unwatched_seconds = self._earlier.content, 0.0
        saving_prompt = asyncio.create_task(self._save_prompt(engine, request))
        try:
            while True:
                done = await generation.wait(SAVE_SECONDS)
                if done or self.text != saved:
                    saved = self.text
                    await asyncio.to_thread(history.rewrite, self._chat, self.message, saved, self._details())
                if done:
                    break
                unwatched_seconds = 0 if self._watchers else unwatched_seconds + SAVE_SECONDS
                if unwatched_seconds >= UNWATCHED_SECONDS:
                    generation.stop()
            if engine.info:
                await asyncio.to_thread(self._account.record_speed, generation, model_label(engine.info))
            if generation.started:
                await saving_prompt
        except sqlite3.Error as error:
            generation.stop()
            self.failure = f"The reply could not be saved ({error}); copy it, and check the disk"
            logger.error("%s", self.failure)
        finally:
            saving_prompt.cancel()  # it may be waiting for a model to load

    async def _save_prompt(self, engine: EngineClient, request: Request) -> None:
        text = ""  # if it cannot be rendered, since an older prompt would mislead
        with contextlib.suppress(HalfbyteError):
            text = (await engine.render(request)).text or ""
        await asyncio.to_thread(self._account.history.set_prompt, self._chat, self.message, text)


def _continued(earlier: Node, added: dict[str, Any]) -> dict[str, Any]:
    """The figures of a whole reply, from those of its two parts.

    If the first has none, as after an edit, `continued_from` is the character where the figures begin.
    """
    before = {key: earlier.details[key] for key in (*FIGURES, "continued_from") if key in earlier.details}
    if not before.keys() >= {*FIGURES}:
        return {"continued_from": len(earlier.content)}
    if "tokens" not in added:  # once it has begun, the earlier figures no longer hold
        return {} if "model" in added else before
    seconds = sum(
        part["tokens"] / part["tokens_per_second"] for part in (before, added) if part["tokens_per_second"]
    )
    # The token that ended the first part is no longer in the reply.
    tokens = before["tokens"] - (earlier.details.get("ending") == "stop") + added["tokens"]
    return before | {"tokens": tokens, "tokens_per_second": tokens / seconds if seconds else 0.0}
