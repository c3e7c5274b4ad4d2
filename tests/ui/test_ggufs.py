"""GGUFs in the Models tab: a repository's quantizations, and a model of Ollama's."""

import threading

import pytest
import yaml
from playwright.sync_api import expect

from tests.gguf_writer import from_folder
from tests.loaders.mock_hub import MockHub
from tests.loaders.stores import ollama_pull, put, state_of
from tests.server_process import ServerProcess
from tests.ui.driving import button, open_tab, pick, say

pytestmark = pytest.mark.slow


def test_a_quantization_is_chosen_and_downloaded_and_ollamas_model_chats(
    shared_context, scripted_model, user_home, tmp_path
):
    data = from_folder(scripted_model, "Q8_0").write(tmp_path / "scripted.gguf").read_bytes()
    store = user_home / ".ollama/models"
    ollama_pull(store, "talker/1b", model=data)
    ollama_pull(store, "<i>tuned/latest", model=data, adapter=b"GGUF")
    before = state_of(store)
    flags = "--model-dir", tmp_path / "models", "--user-data-dir", tmp_path, "--gptq-bits", 4, "--threads", 1
    cut = put(tmp_path, "models/Org_Name/x-Q8_0.gguf", data=data[:-100])  # the only model of its own
    with (
        MockHub(dict.fromkeys(["x-Q4_K_M.gguf", "x-Q8_0.gguf", "x-BF16.gguf", "<b>x #1.gguf"], data)) as hub,
        ServerProcess(*flags, "--admin-key", "key", env={"HF_ENDPOINT": hub.url}) as server,
        shared_context.new_page() as page,
    ):
        hub.sizes["x-BF16.gguf"] = 2**50
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        page.request.post(f"{server.url}/login?admin=1", form={"key": "key"})
        page.goto(server.url)
        open_tab(page, "Models")
        expect(button(page, "Delete Org_Name:Q8_0")).to_be_visible()
        expect(button(page, "Delete talker:1b")).to_have_count(0)

        page.get_by_label("Hugging Face id").fill("https://huggingface.co/Org/Name/tree/main?library=gguf")
        button(page, "Download").click()
        offers, models = page.locator("#offers"), page.locator("#models")
        expect(offers.get_by_role("row", name="Q4_K_M")).to_contain_text("fits")
        expect(offers.get_by_role("row", name="BF16")).to_contain_text("too much")
        button(page, "Download Q8_0").click()
        expect(page.locator("#jobs")).to_contain_text("is here already, but cannot load")
        page.once("dialog", lambda dialog: dialog.accept())
        button(page, "Replace").click()
        expect(offers.get_by_role("row", name="Q8_0")).to_contain_text("On disk")
        assert hub.fetches == [("x-Q8_0.gguf", 0)] and cut.read_bytes() == data
        button(page, "Download <b>x #1.gguf").click()
        expect(offers.get_by_role("row", name="<b>x #1.gguf")).to_contain_text("On disk")
        hub.shutdown()

        expect(models.get_by_role("row", name="talker:1b")).to_contain_text("From OllamallamaGGUF Q8_0")
        expect(models.get_by_role("row", name="<i>tuned:latest")).to_contain_text("has a LoRA adapter")
        pick(page, "Model to load", "talker:1b")
        expect(page.get_by_label("Precision", exact=True)).to_be_disabled()
        page.get_by_label("Context size").fill("300")
        button(page, "Load with these options").click()
        expect(page.locator("#model")).to_have_text("talker:1bQ8_0")
        open_tab(page, "Compare")
        expect(page.get_by_label("Precision B")).to_have_value("As stored")
        open_tab(page, "Chat")
        say(page, "hello")
        expect(page.locator(".last .reply")).to_have_text("Good day to you.")
        open_tab(page, "Models")
        button(page, "Load Org_Name/x-Q8_0").click()
        expect(page.locator("#model")).to_have_text("Org_Name/x-Q8_0")

        expect(models.get_by_role("row", name="Org_Name/x-Q8_0")).to_contain_text("Loaded as")
        page.once("dialog", lambda dialog: (shared_context.clear_cookies(), dialog.accept()))
        button(page, "Delete Org_Name/<b>x #1").click()
        expect(page.get_by_role("alert")).to_contain_text("needs the admin key")
        open_tab(page, "Chat")
        open_tab(page, "Models")
        expect(models.get_by_text("Delete", exact=True)).to_have_count(0)
        page.get_by_label("Fit in this much memory").fill("1")
        button(page, "Write a GGUF").click()
        expect(page.get_by_role("alert").last).to_contain_text("needs the admin key")
    assert (cut.parent / "<b>x #1.gguf").exists()
    assert yaml.safe_load((tmp_path / "models.yaml").read_text())["models"] == {
        "talker:1b": {"context_size": 300, "threads": 1}
    }
    assert state_of(store) == before
