"""A conversation whose replies stream to the terminal."""

import asyncio
import contextlib
import signal
import sys
from dataclasses import replace

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.modules.cli.terminal.text import remark, write
from halfbyte.modules.engine.events import Delta, Finished, Started
from halfbyte.modules.engine.process.client import EngineClient
from halfbyte.modules.engine.request import Chat, Message, Request


class Conversation:
    """The turns so far. Replies go to stdout, and reasoning and notes to stderr."""

    def __init__(
        self, engine: EngineClient, settings: Request, system: str | None, is_interactive: bool
    ) -> None:
        self._engine = engine
        self._settings = settings
        self._opening = () if system is None else (Message("system", system),)
        self._is_interactive = is_interactive
        self._turns: tuple[Message, ...] = ()  # whole pairs of a message and its reply

    def clear(self) -> None:
        self._turns = ()

    async def say(self, text: str) -> Finished:
        return await self._answer((*self._turns, Message("user", text)))

    async def retry(self) -> Finished:
        if not self._turns:
            raise HalfbyteError("there is no reply to write again; send a message first")
        return await self._answer(self._turns[:-1])

    async def _answer(self, turns: tuple[Message, ...]) -> Finished:
        """Ctrl-C ends the reply, which stays as far as it came. An error leaves the turns as they were."""
        request = replace(self._settings, prompt=Chat(self._opening + turns, drop_old_turns=True))
        stop, loop = asyncio.Event(), asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, stop.set)
        try:
            reply, finished = await self._stream(request, stop)
        finally:
            loop.remove_signal_handler(signal.SIGINT)
        self._turns = (*turns, reply)
        if finished.reason == "length":
            remark("The reply was cut short by --max-tokens or the end of the context")
        if self._is_interactive:
            timings = finished.timings
            counts = f"{timings.cache_n + timings.prompt_n} tokens in, {timings.predicted_n} out"
            remark(f"{counts}, {timings.predicted_per_second:.1f} tokens/s\n")
        return finished

    async def _stream(self, request: Request, stop: asyncio.Event) -> tuple[Message, Finished]:
        text = reasoning = ""
        try:
            async with contextlib.aclosing(self._engine.generate(request, stop)) as events:
                async for event in events:
                    if isinstance(event, Started):
                        for note in event.notes:
                            remark(note)
                    elif isinstance(event, Delta):
                        ends_thought = bool(event.text and not text and reasoning + event.reasoning)
                        remark(event.reasoning, end="\n" * ends_thought)
                        write(event.text, sys.stdout)
                        text, reasoning = text + event.text, reasoning + event.reasoning
        finally:
            if text or reasoning:
                write("\n", sys.stdout if text else sys.stderr)
        assert isinstance(event, Finished)
        return Message("assistant", text, reasoning=reasoning), event
