"""Choosing an adapter in the top bar, and setting it beside its base in Compare."""

import shutil

import pytest
from playwright.sync_api import expect

from tests.tiny_adapters import build_adapter
from tests.tiny_models import edit_json
from tests.ui.driving import button, open_tab, pick

pytestmark = pytest.mark.slow


@pytest.fixture
def adapters(home, server):
    folder = home / "models/tuned"
    build_adapter(folder / "loud", home / "models/scripted", spread=3, target_modules=["lm_head"])
    edit_json(shutil.copytree(folder / "loud", folder / "odd") / "adapter_config.json", use_dora=True)
    yield
    server.http.post("/ui/adapter", json={"name": ""})
    shutil.rmtree(folder)


def test_an_adapter_is_chosen_and_compared_with_its_base(adapters, page, server):
    def answering():
        return server.http.post("/v1/completions", json={"prompt": "Hello", "max_tokens": 1}).json()["model"]

    choice = page.get_by_label("Adapter", exact=True)
    choice.select_option("tuned/loud")
    expect(page.locator(".notice")).to_contain_text("now uses the adapter tuned/loud")
    assert answering() == "tuned/loud"
    choice.select_option("tuned/odd")
    expect(page.get_by_role("alert")).to_contain_text("use_dora")
    expect(choice).to_have_value("tuned/loud")

    open_tab(page, "Compare")
    expect(page.get_by_label("Model A")).to_have_value("scripted")
    page.get_by_label("Model B").click()
    page.get_by_role("listbox").get_by_role("option", name="tuned/loud").click()
    expect(page.get_by_label("Precision B")).to_have_value("As saved")
    pick(page, "Longest reply", "32 tokens")
    button(page, "Compare").click()
    expect(page.locator(".verdict")).to_contain_text("part at the marked one")
    expect(page.locator(".sides h3")).to_have_text(["A: scripted", "B: tuned/loud on scripted"])
    choice.select_option("")
    expect(page.locator(".notice")).to_contain_text("no adapter")
    assert answering() == "scripted"
