"""Compares two models on one prompt. Decoding is greedy, so that any difference is the models' own."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, replace

import psutil

from halfbyte.kernels.errors import HalfbyteError
from halfbyte.loaders.sources.local.adapters import LocalAdapter
from halfbyte.modules.chat.account import Account
from halfbyte.modules.chat.generation import Generation
from halfbyte.modules.chat.token_probabilities import ALTERNATIVES, TokenChoice, token_choices
from halfbyte.modules.engine.process.client import EngineClient
from halfbyte.modules.engine.request import Chat, Request, Sampling
from halfbyte.modules.model.info import ModelInfo
from halfbyte.modules.model.options import LoadOptions
from halfbyte.modules.serving.catalog import model_label


@dataclass(slots=True)
class Side:
    """One of the two models in a comparison, and its reply."""

    name: str
    options: LoadOptions
    adapter: LocalAdapter | None = None
    begun: bool = False
    info: ModelInfo | None = None
    generation: Generation | None = None
    process_bytes: int | None = None  # resident in the model's process, after its reply
    error: str | None = None

    @property
    def choices(self) -> list[TokenChoice]:
        return token_choices(self.generation) if self.generation else []


class Comparison:
    """A running comparison of two models. They take turns, so that each has every core."""

    def __init__(
        self,
        sides: Sequence[Side],
        prompt: str | Chat,
        max_tokens: int,
        serving: EngineClient,
        account: Account,
    ) -> None:
        self.sides = sides
        self.stopped = False
        self._serving = serving
        self._account = account
        greedy = Sampling(temperature=0)
        self._request = Request(prompt, max_tokens=max_tokens, sampling=greedy, logprobs=ALTERNATIVES)
        self._task = asyncio.create_task(self._take_turns())

    def stop(self) -> None:
        if not self.stopped:  # a second cancellation would cut the unloading short
            self.stopped = self._task.cancel()

    async def wait(self, seconds: float) -> bool:
        """Whether it has ended."""
        return bool((await asyncio.wait([self._task], timeout=seconds))[0])

    async def _take_turns(self) -> None:
        for side in self.sides:
            side.begun = True
            try:
                async with self._engine_for(side) as engine:
                    await self._answer(side, engine)
            except HalfbyteError as error:
                side.error = str(error)

    @contextlib.asynccontextmanager
    async def _engine_for(self, side: Side) -> AsyncIterator[EngineClient]:
        """The server's own copy of the model if it has one, so that no second need be in memory."""
        served = self._serving.pool.residency.named(side.name)
        if served and served.info and _precision(served.options) == _precision(side.options):
            async with self._serving.hold(side.name) as engine:
                yield engine
        else:
            try:
                yield (engine := EngineClient())
            finally:
                await asyncio.shield(engine.close())

    async def _answer(self, side: Side, engine: EngineClient) -> None:
        info = side.info = engine.info or await engine.load(replace(side.options, lora=None))
        generation = side.generation = Generation(
            engine, replace(self._request, adapter=side.adapter or "base")
        )
        try:
            await generation.wait()
        finally:
            generation.stop()
            await generation.wait()
        side.error = generation.error
        label = model_label(info) + (f" + {side.adapter.name}" if side.adapter else "")
        await asyncio.to_thread(self._account.record_speed, generation, label)
        if engine.worker_pid:
            side.process_bytes = psutil.Process(engine.worker_pid).memory_info().rss


def first_divergence(first: Sequence[TokenChoice], second: Sequence[TokenChoice]) -> tuple[int, int] | None:
    """In each reply, the token that holds the first character where they differ; None if they agree so far.

    It goes by text, since the two models need not share a vocabulary.
    """
    texts = ["".join(choice.text for choice in reply) for reply in (first, second)]
    same = next((at for at, (a, b) in enumerate(zip(*texts, strict=False)) if a != b), min(map(len, texts)))
    places = [_token_at(reply, same) for reply in (first, second)]
    if texts[0] == texts[1] or places[0] is None or places[1] is None:
        return None
    return places[0], places[1]


def _token_at(reply: Sequence[TokenChoice], character: int) -> int | None:
    """Past the text there may be an end-of-text token, which is a choice too."""
    for index, choice in enumerate(reply):
        character -= len(choice.text)
        if character < 0:
            return index
    return len(reply) - 1 if reply and not reply[-1].text else None


def _precision(options: LoadOptions) -> tuple[int | None, int | None]:
    return options.bits, options.group_size
