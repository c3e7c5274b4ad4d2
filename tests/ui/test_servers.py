"""What needs a server of its own: restarts, accounts, a first run and --multi-user."""

import signal
import sys
import threading

import httpx
import pytest
from playwright.sync_api import expect

from halfbyte.modules.serving.model_jobs import RECOMMENDED
from tests.loaders.mock_hub import Handler, MockHub
from tests.server_process import ServerProcess
from tests.ui.driving import ROOMY, button, new_chat, open_tab, say, start_saying

pytestmark = pytest.mark.slow


@pytest.fixture
def page(shared_context):
    with shared_context.new_page() as page:
        yield page
    shared_context.clear_cookies()


def test_a_killed_server_loses_no_chat_and_the_old_tab_goes_on_with_the_next(scripted_model, page, tmp_path):
    (tmp_path / "settings.yaml").write_text("max_new_tokens: 0")
    flags = "--model", scripted_model, "--user-data-dir", tmp_path, *ROOMY
    with ServerProcess(*flags) as first:
        page.goto(first.url)
        say(page, "hello")
        open_tab(page, "Settings")
        expect(page.get_by_label("Your name")).to_have_value("User")
        open_tab(page, "Chat")
        start_saying(page, "forever")
        expect(page.locator(".reply").last).to_contain_text("forever forever")
        seen = len(page.locator(".reply").last.inner_text().split())
        page.wait_for_timeout(1000)
        first.stop(signal.SIGKILL)
    expect(page.locator("#model")).to_have_text("Offline")
    start_saying(page, "too early")
    expect(page.get_by_role("alert")).to_contain_text("server")
    expect(page.get_by_label("Message")).to_have_value("too early")

    (tmp_path / "settings.yaml").write_bytes(b"")
    with ServerProcess(*flags, "--no-stream", port=first.port) as second:
        expect(page.locator(".last .note")).to_have_text("Interrupted")
        assert len(page.locator(".reply").last.inner_text().split()) >= seen
        button(page.locator(".last"), "Remove the last turn").click()
        expect(page.locator(".said")).to_have_count(1)
        say(page, "again hello")
        expect(page.locator(".reply")).to_have_text(["Good day to you."] * 2)

        open_tab(page, "Settings")
        expect(page.get_by_label("Longest reply")).to_have_value("2048")
        page.get_by_label("Longest reply").fill("0")
        expect(page.locator(".notice")).to_have_text("Saved")
        open_tab(page, "Chat")
        start_saying(page, "forever")
        expect(button(page, "Stop")).to_be_visible()
        page.wait_for_timeout(700)
        expect(page.locator(".reply").last).to_be_empty()
        button(page, "Stop").click()
        expect(page.locator(".reply").last).to_contain_text("forever forever")
        assert second.stop(signal.SIGINT) == 0
        assert "Traceback" not in second.log


class RecommendedRepository(Handler):
    def do_GET(self):
        self.path = self.path.replace(RECOMMENDED, "Org/Name")
        super().do_GET()


@pytest.fixture
def hub(scripted_model):
    with MockHub({path.name: path.read_bytes() for path in scripted_model.iterdir()}) as hub:
        hub.RequestHandlerClass = RecommendedRepository
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        yield hub
        hub.shutdown()


def sign_in(page, **fields):
    for label, text in fields.items():
        page.get_by_label(label).fill(text)
    button(page, "Sign in").click()


def test_accounts_see_their_own_chats_and_the_admin_gets_a_first_model_in_one_click(page, hub):
    flags = "--gradio-auth", "ann:a,bob:b", "--admin-key", "key", *ROOMY
    with ServerProcess(*flags, env={"HF_ENDPOINT": hub.url}) as server:
        page.goto(server.url)
        sign_in(page, User="ann", Password="a")
        expect(page.locator(".welcome")).to_contain_text("needs the admin key")
        for path in ("first-model", "import/character?name=a"):
            assert page.request.post(f"{server.url}/ui/{path}", data={}).status == 403
        open_tab(page, "Models")
        page.get_by_label("Hugging Face id").fill("Org/Name")
        button(page, "Download").click()
        expect(page.get_by_role("alert")).to_contain_text("needs the admin key")
        assert hub.requests == 0

        page.get_by_role("link", name="Enter it").click()
        sign_in(page, Admin="key")
        button(page, "Download SmolLM2-360M-Instruct").click()
        expect(page.locator("#model")).to_contain_text("SmolLM2-360M-Instruct4-bit")
        say(page, "private hello")
        expect(page.locator(".reply")).to_have_text("Good day to you.")
        chat = page.evaluate("sessionStorage.chat")
        new_chat(page)
        page.get_by_label("Message").fill("her draft")
        open_tab(page, "Notebook")
        page.get_by_label("Notebook text").fill("her notes")

        page.get_by_role("link", name="Sign out").click()
        sign_in(page, User="bob", Password="b")
        expect(page.get_by_label("Message")).to_be_editable()
        expect(page.get_by_label("Message")).to_have_value("")
        expect(page.locator(".chats")).to_have_text("Your chats will be here.")
        assert page.request.get(f"{server.url}/ui/chats/{chat}/export.json").status == 404

        # Ann signs in again in another tab, while this one still shows Bob's page.
        open_tab(page, "Notebook")
        expect(page.get_by_label("Notebook text")).to_be_editable()
        expect(page.get_by_label("Notebook text")).to_have_value("")
        page.route(
            "**/ui/notebook", lambda route: route.abort() if route.request.post_data else route.fallback()
        )
        page.get_by_label("Notebook text").fill("his notes")
        with page.expect_event("load"):
            page.request.post(f"{server.url}/login", form={"username": "ann", "password": "a"})
            page.unroute_all(behavior="ignoreErrors")
        expect(page.get_by_label("Message")).to_have_value("her draft")
        open_tab(page, "Notebook")
        expect(page.get_by_label("Notebook text")).to_have_value("her notes")


def test_multi_user_notebook_and_auto_launch(page, tmp_path):
    launched = tmp_path / "launched"
    opener = f"{sys.executable} -c \"import sys; open(r'{launched}', 'w').write(sys.argv[1])\" %s"
    flags = "--multi-user", "--notebook", "--auto-launch", "--user-data-dir", tmp_path / "data"
    with ServerProcess(*flags, env={"BROWSER": opener}) as server:
        server.wait_until(lambda: launched.exists() and launched.read_text() == server.url)
        page.goto(server.url)
        expect(page.get_by_role("tab").first).to_have_text("Notebook")
        expect(page.get_by_label("Notebook text")).to_be_editable()
        open_tab(page, "Chat")
        say(page, "mine")
        expect(page.locator(".last .failure")).to_contain_text("No model is loaded")
        expect(page.locator(".entry")).to_have_text(["mine"])

        with httpx.Client(base_url=server.url, trust_env=False) as stranger:
            stranger.get("/")
            assert stranger.get("/ui/chats").json() == []
            assert stranger.post("/ui/import/preset?name=p", content="top_k: 1").status_code == 403
    assert not (tmp_path / "data").exists()
