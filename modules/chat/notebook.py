"""Free-form completion of one text for each user."""

import contextlib
from collections.abc import AsyncGenerator

from halfbyte.modules.chat.account import Account
from halfbyte.modules.chat.catalog import model_label
from halfbyte.modules.chat.runs import Run
from halfbyte.modules.chat.tokens import ALTERNATIVES, Choice, choices
from halfbyte.modules.engine.process.client import EngineClient


class Notebooks:
    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine
        self._runs: dict[str, Run] = {}  # by owner

    async def complete(
        self, account: Account, text: str, max_tokens: int, *, stream: bool
    ) -> AsyncGenerator[tuple[list[Choice], Run], None]:
        """Yields the new tokens in batches, the last once the run is done. Closing it stops the run."""
        self.stop(account)
        request = account.request(text, max_tokens=max_tokens, logprobs=ALTERNATIVES, truncate=True)
        account.history.keep("notebook", text)
        owner = account.history.owner
        run = self._runs[owner] = Run(self._engine, request)
        sent = 0
        try:
            if stream:
                async with contextlib.aclosing(run.ticks()) as ticks:
                    async for _ in ticks:
                        fresh = choices(run, sent)
                        sent += len(fresh)
                        yield fresh, run
            await run.wait()
            if self._engine.info:
                account.record_speed(run, model_label(self._engine.info))
            yield choices(run, sent), run
        finally:
            run.stop()
            if self._runs.get(owner) is run:
                del self._runs[owner]

    def stop(self, account: Account) -> None:
        if run := self._runs.get(account.history.owner):
            run.stop()

    async def count(self, text: str) -> int | None:
        """None with no model awake to count them."""
        return len(await self._engine.tokenize(text)) if self._engine.state == "ready" else None
