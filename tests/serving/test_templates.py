"""A template that comes with a load goes to that load's requests alone, however they overlap a switch."""

import asyncio
import contextlib

import pytest

from halfbyte.modules.engine.errors import LoadFailed
from halfbyte.modules.engine.process.client import EngineClient
from halfbyte.modules.engine.request import Chat, Message, Request
from halfbyte.modules.model.options import LoadOptions
from tests.chat.conftest import until

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

CHAT = Request(Chat((Message("user", "Hi"),)), max_tokens=1, echo=True)


async def test_each_chat_gets_the_template_of_the_load_that_answers_it(scripted_model, tmp_path):
    def options(name, template=None):
        return LoadOptions(model=name, model_dir=tmp_path, threads=1, chat_template=template)

    async def chat(model=None):
        """The model that answers, and its prompt."""
        started, echo, *_ = [event async for _, event in engine.generate_many(CHAT, model=model)]
        return started.model, echo.text

    for name in "ab":
        (tmp_path / name).symlink_to(scripted_model)
    engine = EngineClient()
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(engine.close)
        # While the first model loads.
        assert (await asyncio.gather(engine.load(options("a", "A")), chat()))[1] == ("a", "A")

        # While an open request holds up a switch, so that the old model is still the loaded one.
        async with contextlib.aclosing(engine.generate(Request("forever"))) as endless:
            await anext(endless)
            switch = asyncio.gather(engine.load(options("b", "B")), chat(), engine.render(CHAT))
            await until(lambda: engine.open_requests == 3)
            assert engine.info.name == "a"
        _, answered, rendered = await switch
        assert (answered, rendered.text) == (("b", "B"), "B")

        # While a load fails, and the previous model comes back.
        failure, answered = await asyncio.gather(
            engine.load(options("absent", "C")), chat(), return_exceptions=True
        )
        assert isinstance(failure, LoadFailed) and answered == ("b", "B")

        # Behind a request that names another model.
        first, second = await asyncio.gather(chat(options("a")), chat())
        assert first == second and first[0] == "a" and "Hi" in first[1]
