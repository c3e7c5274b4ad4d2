"""A slow prompt's progress, as it reaches a page."""

import asyncio
import contextlib

import pytest

from halfbyte.modules.chat import generation
from halfbyte.modules.engine.events import Progress
from halfbyte.modules.ui.options import UiSettings
from halfbyte.modules.ui.routes.chat_view import ChatView
from halfbyte.modules.ui.visitor import Site

pytestmark = pytest.mark.anyio


@pytest.fixture
def steps(engine, monkeypatch):
    """The engine reads its prompt until None is put here."""
    steps, answer = asyncio.Queue(), engine.generate

    async def generate(request, stop):
        while request.report_progress and (done := await steps.get()):
            yield Progress(done, 300, 0)
        async for event in answer(request, stop):
            yield event

    monkeypatch.setattr(engine, "generate", generate)
    monkeypatch.setattr(generation, "SLOWEST_UPDATE_SECONDS", 0.005)
    return steps


@pytest.mark.parametrize("stream", [True, False])
async def test_every_page_that_follows_a_reply_sees_how_far_its_prompt_is(
    workspace, account, steps, tmp_path, stream
):
    view = ChatView(Site(workspace, UiSettings(user_data=tmp_path, stream=stream)))
    chat = await workspace.conversations.send(account, None, "one")
    _, reply = await workspace.conversations.read(account, chat)
    pages = [view.follow(account, chat, reply) for _ in range(2)]
    for done in (128, 256, None):
        steps.put_nowait(done)
        expected = done and {"done_tokens": done, "prompt_tokens": 300, "reused_tokens": 0}
        assert [await anext(page) for page in pages] == [{"progress": expected}] * 2
    for page in pages:
        assert [change async for change in page][-1]["chat"]["messages"][-1]["text"] == "reply 1"


async def test_the_notebook_sees_it_too(workspace, account, steps):
    steps.put_nowait(128)
    async with contextlib.aclosing(workspace.notebooks.complete(account, "a", 5, stream=True)) as batches:
        assert (await anext(batches))[2] == Progress(128, 300, 0)
        steps.put_nowait(None)
        assert {progress async for _, _, progress in batches} == {None}
