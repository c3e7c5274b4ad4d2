"""The page's routes keep the database and the parsing of files and Markdown off the event loop."""

import asyncio
import contextlib
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from halfbyte.modules.chat.database import Database
from halfbyte.modules.chat.tree import Attachment
from halfbyte.modules.library import png
from halfbyte.modules.ui.options import UiSettings
from halfbyte.modules.ui.routes import files
from halfbyte.modules.ui.routes.app import create_routes
from halfbyte.modules.ui.routes.chat_view import ChatView
from halfbyte.modules.ui.routes.markdown import Markdown
from halfbyte.modules.ui.visitor import Site
from tests.chat.conftest import until
from tests.library.samples import TAVERN, card_png

pytestmark = pytest.mark.anyio


@pytest.fixture
def site(workspace, engine, tmp_path):
    engine.status, engine.info.summary, engine.info.context_note = "Ready", "", ""
    workspace.models.pooled = list
    return Site(workspace, UiSettings(user_data=tmp_path))


@pytest.fixture
async def ask(site):
    """Sends an admin's request to a route under /ui/: a GET, or with a body a POST."""
    routes = create_routes(site)

    async def app(scope, receive, send):
        await routes(scope | {"halfbyte.admin": True}, receive, send)

    async def ask(path, body=None):
        content = {"content": body} if isinstance(body, bytes) else {"json": body}
        return (await http.request("GET" if body is None else "POST", path, **content)).raise_for_status()

    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost/ui") as http:
        yield ask


def watch(monkeypatch, owner, name):
    """The places from which a function is called, as they come."""
    places, original = set(), getattr(owner, name)

    def watched(*values):
        places.add("thread" if threading.current_thread() is not loop_thread else "event loop")
        return original(*values)

    loop_thread = threading.current_thread()
    monkeypatch.setattr(owner, name, watched)
    return places


@pytest.mark.slow
async def test_no_route_uses_the_database_or_reads_a_picture_on_the_event_loop(ask, monkeypatch):
    functions = (Database, "read"), (Database, "writing"), (png, "_text"), (Markdown, "_parse")
    places = [watch(monkeypatch, *function) for function in functions]
    await ask("import/character?name=a.png", card_png(chara=TAVERN))
    await ask("import/chat?name=a.txt", b"You: a\nBot: b")
    await ask("import/settings?name=a.yaml", b"seed: 1")
    await ask("draft", {"character": "Zoë"})
    chat = "chats/" + (await ask("send", {"text": "one"})).json()["id"]
    for action in ("regenerate", "continue", "save", "choose", "branch", "remove"):
        last = json.loads((await ask(f"{chat}/reply")).text.splitlines()[-1])["chat"]["messages"][-1]
        await ask(chat, {"action": action, "message": last["id"], "text": "two"})
    for path in ("", "/context", "/prompt", "/export.md"):
        await ask(chat + path)
    for path in ("status", "chats?search=a", "drafts", "notebook", "export/settings"):
        await ask(path)
    body = {"title": "a", "deleted": True, "name": "a", "text": "a", "tokens": 1}
    for path in (f"{chat}/title", f"{chat}/deleted", "drafts", "notebook", "notebook/complete"):
        await ask(path, body)
    assert places == [{"thread"}] * len(functions)


async def test_a_growing_reply_is_rendered_in_a_thread(site, account, engine, monkeypatch):
    view, conversations = ChatView(site), site.workspace.conversations
    places, engine.hold = watch(monkeypatch, Markdown, "_parse"), True
    chat = await conversations.send(account, None, "one")
    _, reply = await conversations.read(account, chat)
    async with contextlib.aclosing(view.follow(account, chat, reply)) as changes:
        change = await anext(changes)
    await conversations.close()
    assert (change["blocks"], places) == (["<p>reply 1</p>\n"], {"thread"})


async def test_slow_files_take_turns_and_leave_the_loops_own_threads_free(ask, monkeypatch):
    begun, release = [], threading.Event()

    def read_slowly(name, data):
        begun.append(name)
        release.wait(60)
        return Attachment(name, "text")

    monkeypatch.setattr(files, "read_attachment", read_slowly)
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(files.FILES_AT_ONCE))
    uploads = asyncio.gather(*(ask(f"attach?name={number}", b"%PDF-") for number in range(6)))
    await until(lambda: len(begun) >= files.FILES_AT_ONCE)
    await ask("status")
    at_once = len(begun)
    release.set()
    assert (at_once, len(await uploads)) == (files.FILES_AT_ONCE, 6)
