"""One browser, and one server for the tests that need no flags of their own."""

import json
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.server_process import PATIENCE_SECONDS, ServerProcess
from tests.ui.driving import ROOMY


@pytest.fixture(scope="package")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if chromium is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on PATH")
    expect.set_options(timeout=PATIENCE_SECONDS * 1000 / 2)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="package")
def home(scripted_model, tmp_path_factory):
    """The shared server's folders. The model `plain` has no chat template, and says "night" for "**day**"."""
    home = tmp_path_factory.mktemp("home")
    shutil.copytree(scripted_model, home / "models/scripted")
    plain = shutil.copytree(scripted_model, home / "models/plain")
    config = json.loads((plain / "tokenizer_config.json").read_text())
    del config["chat_template"]
    (plain / "tokenizer_config.json").write_text(json.dumps(config))
    (plain / "tokenizer.json").write_text((plain / "tokenizer.json").read_text().replace("**day**", "night"))
    (home / "gradio").mkdir()
    return home


@pytest.fixture(scope="package")
def server(home):
    folders = "--model-dir", home / "models", "--user-data-dir", home / "data"
    env = {"GRADIO_TEMP_DIR": str(home / "gradio")}
    with ServerProcess("--model", "scripted", *folders, *ROOMY, env=env, cwd=home) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="package")
def shared_context(browser):
    """Its cache spares each test the loading of Gradio's scripts."""
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        context.set_default_timeout(PATIENCE_SECONDS * 1000 / 2)
        yield context


@pytest.fixture
def page(shared_context, server):
    """On a new chat with default settings. No script may fail, and no other host be asked for anything."""
    defaults = "character: ''\npreset: Balanced\ncustom_system_message: ''\ntheme: system\nmode: instruct\n"
    server.http.post(
        "/ui/import/settings?name=s", content=f"{defaults}max_new_tokens: 0\ntruncation_length: 0"
    )
    for name in server.http.get("/ui/drafts").json():
        server.http.post("/ui/drafts", json={"name": name})
    with shared_context.new_page() as page:
        page.asked, faults = [], []
        page.on("request", lambda request: page.asked.append(request.url))
        page.on("pageerror", faults.append)
        page.add_init_script("sessionStorage.chat ??= ''")
        page.goto(server.url)
        expect(page.locator(".welcome")).to_be_visible()
        yield page
        # Or they could reach the server after the next test has cleared them.
        page.evaluate("import('./ui/static/js/drafts.js').then(drafts => drafts.saveDrafts())")
    assert faults == []
    assert [url for url in page.asked if not url.startswith((server.url, "data:", "blob:"))] == []
