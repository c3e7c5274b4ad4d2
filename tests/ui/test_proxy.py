"""The page and the API behind a real nginx with deploy/nginx.conf, on a server that a file configures."""

import json
import os
import shutil
import socket
import subprocess
from urllib.parse import urlsplit

import httpx
import openai
import pytest
from playwright.sync_api import expect

from tests.server_process import CHECKOUT, ServerProcess, free_port, wait_until
from tests.ui.driving import button, open_tab, say

pytestmark = pytest.mark.slow

NGINX = """daemon off; master_process off; pid nginx.pid; events {{}}
http {{
    access_log off;
    {folders}
    server {{ listen 127.0.0.1:{port}; {location} }}
}}"""


@pytest.fixture(scope="module")
def proxied(scripted_model, tmp_path_factory):
    """The server's address at the proxy."""
    nginx = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
    if nginx is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs nginx on PATH")
    folder, port = tmp_path_factory.mktemp("proxy"), free_port()
    settings = {"model": str(scripted_model), "threads": 1, "subpath": "/llm", "allow-host": "llm.localhost"}
    (config := folder / "halfbyte.json").write_text(json.dumps(settings))
    server = ServerProcess("--config", config, env={"HALFBYTE_API_KEY": "key"}, wait=False)
    with server:
        location = (CHECKOUT / "deploy/nginx.conf").read_text().replace("7860", str(server.port))
        kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
        folders = " ".join(f"{kind}_temp_path {kind};" for kind in kinds)
        (folder / "nginx.conf").write_text(NGINX.format(folders=folders, port=port, location=location))
        with subprocess.Popen([nginx, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as proxy:
            try:
                server.wait_for_log(f"{server.url}/llm/v1")
                wait_until(lambda: proxy.poll() is not None or is_open(port))
                yield f"http://127.0.0.1:{port}/llm"
            finally:
                proxy.terminate()
        assert "Traceback" not in server.log


def is_open(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_the_page_signs_in_chats_and_saves_without_leaving_its_path(proxied, browser):
    url = proxied.replace("127.0.0.1", "llm.localhost")
    with browser.new_context() as context:
        page, asked, faults = context.new_page(), [], []
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", faults.append)
        page.goto(url)
        page.get_by_label("API key").fill("key")
        button(page, "Sign in").click()
        expect(page.locator(".welcome")).to_be_visible()
        say(page, "hello")
        expect(page.locator(".reply")).to_have_text("Good day to you.")
        open_tab(page, "Settings")
        expect(page.get_by_label("Your name")).to_have_value("User")
        page.get_by_label("Longest reply").fill("7")
        expect(page.locator(".notice")).to_have_text("Saved")
        page.get_by_role("link", name="Sign out").click()
        expect(page).to_have_url(f"{url}/login")
        page.get_by_label("API key").fill("key")
        button(page, "Sign in").click()
        page.goto(f"{url}/docs")
        expect(page.get_by_text("/v1/chat/completions").first).to_be_visible()
    assert faults == []
    outside = {urlsplit(each).path for each in asked if not each.startswith((url, "data:", "blob:"))}
    assert outside <= {"/favicon.ico", "/manifest.json"}  # which Gradio's own page has the browser ask for


def test_the_api_streams_and_takes_a_body_over_the_default_limit_of_nginx(proxied):
    assert httpx.get(f"{proxied}/v1/models", trust_env=False).status_code == 401
    with openai.OpenAI(base_url=f"{proxied}/v1", api_key="key", max_retries=0) as client:
        messages = [{"role": "user", "content": "hello"}]
        chunks = client.chat.completions.create(model="m", messages=messages, stream=True, user="u" * 2**23)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Good **day** to you."
