"""Free-form completion of one text for each user."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator

from halfbyte.modules.chat.account import Account
from halfbyte.modules.chat.generation import Generation
from halfbyte.modules.chat.token_probabilities import ALTERNATIVES, TokenChoice, token_choices
from halfbyte.modules.engine.events import Progress
from halfbyte.modules.engine.process.client import EngineClient
from halfbyte.modules.serving.catalog import model_label


class Notebooks:
    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine
        self._generations: dict[str, Generation] = {}  # by owner

    async def complete(
        self, account: Account, text: str, max_tokens: int, *, stream: bool
    ) -> AsyncGenerator[tuple[list[TokenChoice], Generation, Progress | None], None]:
        """Yields a slow prompt's progress, then the new tokens in batches, the last once all is done.

        Closing it stops the generation.
        """
        options = {"max_tokens": max_tokens, "logprobs": ALTERNATIVES, "truncate": True}
        request = await asyncio.to_thread(account.request, text, **options)
        self.stop(account)
        owner = account.history.owner
        generation = self._generations[owner] = Generation(self._engine, request)
        sent = 0
        try:
            async with contextlib.aclosing(generation.reading()) as reading:
                async for progress in reading:
                    yield [], generation, progress
            if stream:
                async with contextlib.aclosing(generation.updates()) as updates:
                    async for _ in updates:
                        fresh = token_choices(generation, sent)
                        sent += len(fresh)
                        yield fresh, generation, None
            await generation.wait()
            if self._engine.info:
                await asyncio.to_thread(account.record_speed, generation, model_label(self._engine.info))
            yield token_choices(generation, sent), generation, None
        finally:
            generation.stop()
            if self._generations.get(owner) is generation:
                del self._generations[owner]

    def stop(self, account: Account) -> None:
        if generation := self._generations.get(account.history.owner):
            generation.stop()

    async def count(self, text: str) -> int | None:
        """How many tokens the text has; None with no model awake to count them."""
        return len(await self._engine.tokenize(text)) if self._engine.state == "ready" else None
