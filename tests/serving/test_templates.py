"""A template that comes with a load goes to that load's requests alone, however they overlap a switch."""

import asyncio
import contextlib
from pathlib import Path

import pytest

from halfbyte.modules.engine.errors import LoadFailed
from halfbyte.modules.engine.process import wire
from halfbyte.modules.engine.process.client import EngineClient
from halfbyte.modules.engine.process.handle import Worker
from halfbyte.modules.engine.request import Chat, Message, Request
from halfbyte.modules.model.options import LoadOptions
from halfbyte.modules.serving.models import ModelManager
from tests.chat.conftest import until

pytestmark = pytest.mark.anyio

CHAT = Request(Chat((Message("user", "Hi"),)), max_tokens=1)


@pytest.fixture
def submitted(monkeypatch):
    """The model and the template of each chat that a worker was sent."""
    submitted, send = [], Worker.send

    def recording(worker, command):
        if isinstance(command, wire.Submit) and isinstance(command.request.prompt, Chat):
            submitted.append((Path(worker.options.model).name, command.request.prompt.template))
        send(worker, command)

    monkeypatch.setattr(Worker, "send", recording)
    return submitted


async def test_each_chat_gets_the_template_of_the_load_that_answers_it(scripted_model, tmp_path, submitted):
    def options(name):
        return LoadOptions(model=name, model_dir=tmp_path, threads=1)

    async def chat(model=None):
        return [event async for event in models.generate([CHAT], model=model)]

    for name in "ab":
        (tmp_path / name).symlink_to(scripted_model)
    engine = EngineClient()
    models = ModelManager(engine, options(""), tmp_path)
    async with contextlib.AsyncExitStack() as stack:
        stack.push_async_callback(engine.close)
        # While the first model loads.
        await asyncio.gather(models.load(options("a"), "A"), chat())
        assert submitted == [("a", "A")]

        # While an open request holds up a switch, so that the old model is still the loaded one.
        async with contextlib.aclosing(models.generate([Request("forever")])) as endless:
            await anext(endless)
            switch = asyncio.gather(models.load(options("b"), "B"), chat(), models.render(CHAT))
            await until(lambda: engine.open_requests == 3)
            assert engine.info.name == "a"
        assert (await switch)[2].text == "B" and submitted[1:] == [("b", "B")]

        # While a load fails, and the previous model comes back.
        failure, _ = await asyncio.gather(models.load(options("absent"), "C"), chat(), return_exceptions=True)
        assert isinstance(failure, LoadFailed) and submitted[2:] == [("absent", "C"), ("b", "B")]

        # Behind a request that names another model.
        await asyncio.gather(chat(options("a")), chat())
        assert submitted[4:] == [("a", None)] * 2
